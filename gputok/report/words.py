"""Counts characters and words, the same for every tokenizer."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from gputok import unicode
from gputok.batch import TextBatch

_BLOCK = 1 << 20  # bytes at a time, since a character takes several times its size here
_SPACE, _LETTER, _ALONE = range(3)
# Hiragana and Katakana, and the blocks of CJK ideographs.
_WORDS_ALONE = (
    (0x3040, 0x30FF),
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x3FFFF),
)


@cache
def _kinds() -> NDArray[np.uint8]:
    kinds = np.full(0x110000, _LETTER, np.uint8)
    for kind, ranges in ((_ALONE, _WORDS_ALONE), (_SPACE, unicode.ranges(unicode.WHITE_SPACE))):
        for first, last in ranges:
            kinds[first : last + 1] = kind
    return kinds


def count(texts: TextBatch) -> tuple[int, int]:
    """The characters and the words of all documents."""
    data, offsets = texts.data, texts.offsets
    characters = words = start = 0
    in_word = False
    while start < len(data):
        stop = min(start + _BLOCK, len(data))
        while stop < len(data) and data[stop] & 0xC0 == 0x80:
            stop += 1
        block = data[start:stop]
        kinds = _kinds()[np.frombuffer(block.tobytes().decode().encode("utf-32-le"), "<u4")]
        letters = kinds == _LETTER
        opens_document = np.zeros(len(block), np.bool_)
        first, last = np.searchsorted(offsets, [start, stop])
        opens_document[offsets[first:last] - start] = True
        continues = np.concatenate([[in_word], letters[:-1]])
        continues &= ~opens_document[block & 0xC0 != 0x80]
        characters += len(kinds)
        words += int(np.count_nonzero((letters & ~continues) | (kinds == _ALONE)))
        start, in_word = stop, bool(letters[-1])
    return characters, words
