"""Parquet, Arrow and Hugging Face datasets."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gputok.corpus import conversations
from gputok.corpus.documents import Documents, Reading, missing_field
from gputok.corpus.sources import Source, is_url
from gputok.corpus.streams import Content
from gputok.corpus.text import without_invalid
from gputok.errors import InputError

_TEXT_TYPES = ("string", "large_string", "string_view", "binary", "large_binary", "binary_view")


@contextlib.contextmanager
def _understood(source: Source, format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {source.name} as {format}: {str(error).strip().rstrip('.')}. "
            "It may be damaged, cut short or of another format."
        ) from error


def _names(fields: Iterable[Any], prefix: str = "") -> Iterator[str]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _names(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def _path(schema: Any, name: str, source: Source) -> list[str]:
    """The column and the struct fields that a dotted name stands for."""
    fields, path, rest = schema, [], name
    while True:
        names = [field.name for field in fields]
        step, _, rest = (rest, "", "") if rest in names else rest.partition(".")
        if names.count(step) > 1:
            raise InputError(f"{source.name} has two columns named {step!r}. Rename one.")
        if step not in names or (rest and not pa.types.is_struct(fields.field(step).type)):
            raise InputError(f"{source.name}: {missing_field(name, _names(schema))}.")
        path.append(step)
        if not rest:
            return path
        fields = fields.field(step).type


def _column(batch: Any, name: str, source: Source) -> Any:
    """A field in its simplest layout."""
    first, *steps = _path(batch.schema, name, source)
    array = batch.column(first)
    for step in steps:
        array = array.flatten()[array.type.get_field_index(step)]  # a null parent gives null
    return _simplified(array)


def _simplified(array: Any) -> Any:
    if isinstance(array, pa.ExtensionArray):
        return _simplified(array.storage)
    if pa.types.is_dictionary(array.type):
        return _simplified(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(array.type):
        rows = np.arange(array.offset, array.offset + len(array))
        return _simplified(array.values).take(np.searchsorted(array.run_ends, rows, "right"))
    if str(array.type) in _TEXT_TYPES or pa.types.is_fixed_size_binary(array.type):
        return array.cast("large_string" if "string" in str(array.type) else "large_binary")
    return array


def _beside(schema: Any, reading: Reading) -> list[str]:
    return [name for name in conversations.BESIDE if reading.options.chat and name in schema.names]


def _documents(batch: Any, reading: Reading) -> Documents:
    options, source = reading.options, reading.source
    array = _column(batch, options.field, source)
    if options.chat:
        beside = {name: batch.column(name) for name in _beside(batch.schema, reading)}
        array = conversations.from_arrow(array, beside)
    if str(array.type) not in (*_TEXT_TYPES, "null"):
        raise InputError(
            f"{source.name}: the field {options.field!r} holds {array.type}, not text. "
            "Choose another with --field."
        )
    array = array.cast("large_binary")
    array.validate(full=True)
    if array.null_count:
        array = pc.fill_null(array, b"")  # a null may still cover bytes
    _, ends, data = array.buffers()
    offsets = np.frombuffer(ends, np.int64, len(array) + 1, 8 * array.offset)
    rows = np.arange(reading.records, reading.records + len(array))
    reading.records += len(array)
    texts = without_invalid(np.frombuffer(data or b"", np.uint8), offsets, rows, reading)
    kept = {name: _column(batch, name, source) for name in options.keep}
    return reading.documents(*texts, rows, pa.table(kept) if kept else None)


def _read(batches: Iterable[Any], reading: Reading) -> Iterator[Documents]:
    reading.word = "row"
    for batch in batches:
        rows = max(1, len(batch) * reading.batch_size // max(1, batch.nbytes))
        for start in range(0, len(batch), rows):
            yield _documents(batch.slice(start, rows), reading)


@contextlib.contextmanager
def _seekable(content: Content, source: Source) -> Iterator[Any]:
    if not content.plain:
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(content.stream, copy, 1 << 20)
            copy.seek(0)
            yield copy
    elif is_url(source.path):
        content.file.seek(0)
        yield content.file
    else:
        with pa.OSFile(source.path) as file:
            yield file


def _open_arrow(file: Any) -> Any:
    indexed = file.read(6) == b"ARROW1"
    file.seek(0)
    return pa.ipc.open_file(file) if indexed else pa.ipc.open_stream(file)


@contextlib.contextmanager
def _arrow_batches(source: Source, start: int, stop: int | None) -> Iterator[Iterator[Any]]:
    """A local file is mapped, so that passing over a batch costs no reading."""
    with source.open() if is_url(source.path) else pa.memory_map(source.path) as file:
        reader = _open_arrow(file)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            yield map(reader.get_batch, range(reader.num_record_batches)[start:stop])
        else:
            yield itertools.islice(reader, start, stop)


def stretch_sizes(content: Content, source: Source) -> list[int]:
    """The bytes of each row group or record batch. Empty if they cannot be read apart."""
    with _understood(source, content.format), _seekable(content, source) as file:
        if content.format == "parquet":
            metadata = pq.ParquetFile(file).metadata
            weights = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        elif isinstance(reader := _open_arrow(file), pa.ipc.RecordBatchFileReader):
            weights = [1] * reader.num_record_batches
        elif is_url(source.path):
            return []
        else:
            with _arrow_batches(source, 0, None) as batches:
                weights = [batch.nbytes for batch in batches]
    total = max(1, sum(weights))
    return [source.size * weight // total for weight in weights]


def read_parquet(content: Content, reading: Reading) -> Iterator[Documents]:
    source, unit, options = reading.source, reading.unit, reading.options
    with _understood(source, "Parquet"), _seekable(content, source) as file:
        parquet = pq.ParquetFile(
            file, buffer_size=1 << 22, pre_buffer=False, page_checksum_verification=True
        )
        paths = [_path(parquet.schema_arrow, n, source) for n in (options.field, *options.keep)]
        paths += [[name] for name in _beside(parquet.schema_arrow, reading)]
        columns = list(dict.fromkeys(".".join(path) for path in paths))
        metadata = parquet.metadata
        reading.count_before = lambda: sum(
            metadata.row_group(number).num_rows for number in range(unit.start)
        )
        for number in range(metadata.num_row_groups)[unit.start : unit.stop]:
            group = metadata.row_group(number)
            # Dictionary encoding makes the stored size a poor guide, hence the cap on rows.
            rows = group.num_rows * reading.batch_size // max(1, group.total_byte_size)
            rows = min(max(rows, 1), 4096)
            yield from _read(parquet.iter_batches(rows, [number], columns, False), reading)


def read_arrow(content: Content, reading: Reading) -> Iterator[Documents]:
    source, unit = reading.source, reading.unit

    def count_before() -> int:
        with _arrow_batches(source, 0, unit.start) as batches:
            return sum(map(len, batches))

    with _understood(source, "Arrow"):
        if unit.stop is not None:
            reading.count_before = count_before
            with _arrow_batches(source, unit.start, unit.stop) as batches:
                yield from _read(batches, reading)
            return
        with _seekable(content, source) as file:
            reader = _open_arrow(file)
            if isinstance(reader, pa.ipc.RecordBatchFileReader):
                reader = map(reader.get_batch, range(reader.num_record_batches))
            yield from _read(reader, reading)


def read_dataset(reading: Reading) -> Iterator[Documents]:
    source, unit = reading.source, reading.unit
    dataset = source.dataset.with_format("arrow")
    if source.stamp is None:
        tables = dataset.iter(256)
    else:
        stop = len(dataset) if unit.stop is None else unit.stop
        rows = max(1, len(dataset) * reading.batch_size // max(1, source.size))
        tables = (dataset[at : min(at + rows, stop)] for at in range(unit.start, stop, rows))
        reading.count_before = lambda: unit.start
    for table in tables:
        yield from _read(table.combine_chunks().to_batches(), reading)
