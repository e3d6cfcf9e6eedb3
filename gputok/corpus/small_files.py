"""A short way through small text files, where the general reader would mostly be setting up."""

import codecs
import os

import numpy as np

from gputok.batch import TextBatch
from gputok.corpus.documents import Documents, Reading, lay_out
from gputok.corpus.options import ReadOptions
from gputok.corpus.sources import Source, format_by_name, is_url
from gputok.corpus.streams import JSON_START

_SMALL = 1 << 20


def read(source: Source, options: ReadOptions) -> bytes | None:
    """The file's one document, or None for anything that the general reader should look at."""
    if options.split != "file" or options.separator or options.encoding or options.keep:
        return None
    if source.dataset is not None or source.stamp is None or is_url(source.path):
        return None
    format = options.format or format_by_name(source.path)
    if format not in ("text", None) or not 0 < source.size <= min(_SMALL, options.max_record_size):
        return None
    try:
        with open(source.path, "rb", buffering=0) as file:
            data = file.read(source.size + 1)
            stamp = str(os.fstat(file.fileno()).st_mtime_ns)
        data.decode()
    except (OSError, UnicodeDecodeError):
        return None
    # No compressed file, archive or table is both valid UTF-8 and free of zero bytes.
    odd = (
        b"\0" in data or data.startswith(codecs.BOM_UTF8) or (not format and JSON_START.match(data))
    )
    return None if odd or (len(data), stamp) != (source.size, source.stamp) else data


def documents(readings: list[Reading], texts: list[bytes]) -> Documents:
    batch = TextBatch(*lay_out(texts))
    lines = np.zeros(len(texts), np.int64)
    return Documents(batch, None, lines, list(enumerate(readings)), consumed=len(batch.data))
