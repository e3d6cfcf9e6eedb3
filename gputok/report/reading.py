"""A corpus or an iterable of documents, a batch at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputok.batch import TextBatch
from gputok.corpus import Corpus
from gputok.errors import InputError
from gputok.training.sources import Source

BATCH_BYTES = 8 << 20


class Batch(NamedTuple):
    texts: TextBatch  # none of them empty
    place: Callable[[int], str]  # names a document
    skipped: int
    consumed: int


def checked(name: str, given: Any) -> Corpus | Iterable[Any]:
    if isinstance(given, Corpus):
        return given
    if isinstance(given, str) and ("\n" in given or len(given) > 4096):
        raise InputError(f"Corpus {name!r} is one string, which is taken for a path. Pass [text].")
    paths = isinstance(given, list | tuple) and any(isinstance(p, os.PathLike) for p in given)
    is_dataset = type(given).__module__.startswith("datasets.") and hasattr(given, "column_names")
    if isinstance(given, str | os.PathLike) or paths or is_dataset:
        return Corpus(given)
    is_table = getattr(given, "ndim", 1) != 1 or hasattr(given, "column_names")
    if is_table or isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise InputError(
            f"Corpus {name!r} is a {type(given).__name__}. Give a gputok.Corpus, a path, or an "
            "iterable of documents, such as a table's text column."
        )
    return given


def batches(name: str, corpus: Corpus | Iterable[Any]) -> Iterator[Batch]:
    if isinstance(corpus, Corpus):
        for read in corpus._batches(size=BATCH_BYTES):
            yield Batch(read.texts, read.place, len(read.skipped), read.consumed)
        return
    first = 0
    try:
        for texts, consumed in Source(corpus, 1, "strict").batches(BATCH_BYTES, 1):
            numbers = first + np.flatnonzero(np.diff(texts.offsets))
            first += len(texts)
            filled = TextBatch(texts.data, np.unique(texts.offsets))
            yield Batch(filled, partial(_numbered, numbers), 0, consumed)
    except InputError as error:
        raise InputError(f"Corpus {name!r}: {error}") from None


def _numbered(numbers: NDArray[np.int64], index: int) -> str:
    return f"document {numbers[index]}"
