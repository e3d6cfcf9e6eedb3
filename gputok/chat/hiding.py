"""Keeps a special token's text in a message from becoming that token.

A template mixes its own special tokens with the messages' text, and its output does not say which
is which. So before it runs, the first character of each one in a message is swapped for a stand-in
that occurs nowhere else. Afterwards the stand-ins are swapped back, and their places are known.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gputok.batch.text import utf8
from gputok.definition import Definition
from gputok.errors import InputError
from gputok.reference.normalizers import normalize, normalize_aligned

# Rare ideographs: they have no case, and Python and JSON both print them as they are.
_STAND_INS = range(0x20000, 0x2A6D7)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON-like data with every string changed. A template gets nothing else to hold."""
    if isinstance(value, str):
        return change(str(value))
    if isinstance(value, Mapping):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if hasattr(value, "tolist"):
        return map_strings(value.tolist(), change)
    raise InputError(f"it holds a {type(value).__name__}, where only JSON's types can be")


def without_surrogates(text: str) -> str:
    return text if text.isascii() else utf8(text).decode()


def any_of(strings: list[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


class Hider:
    def __init__(self, definition: Definition, allowed: frozenset[int]) -> None:
        tokens = [t for t in definition.added_tokens if t.special and t.id not in allowed]
        self._spelled = re.compile(any_of([token.content for token in tokens]))
        self._beginnings = {t.content[:end] for t in tokens for end in range(1, len(t.content))}
        self._longest = max(map(len, self._beginnings), default=0)
        self._firsts = re.compile(any_of([*{token.content[0] for token in tokens}]))
        self._normalizers = definition.normalizers
        sought = [normalize(self._normalizers, t.content) for t in tokens if t.normalized]
        sought = list(filter(None, sought)) if self._normalizers else []
        self._normalized = re.compile(any_of(sought)) if sought else None

    def places(self, text: str) -> set[int]:
        """Where a special token starts, or could if the template went on with another string."""
        places = set(_starts(self._spelled, text))
        end = len(text.rstrip())
        for first in self._firsts.finditer(text, max(end - self._longest, 0)):
            if text[first.start() : end] in self._beginnings:
                places.add(first.start())
        if self._normalized:
            normal, spans = normalize_aligned(self._normalizers, text)
            for start in _starts(self._normalized, normal):
                places.add(min(spans[start][0], len(text) - 1))
        return places


def _starts(pattern: re.Pattern[str], text: str) -> Iterator[int]:
    """Of every match, also of those that overlap."""
    match = pattern.search(text)
    while match:
        yield match.start()
        match = pattern.search(text, match.start() + 1)


class Disguise:
    """The stand-ins of one conversation. `taken` has the characters that cannot be one."""

    def __init__(self, hider: Hider, taken: str) -> None:
        self._hider = hider
        used = set(taken)
        self._free = (chr(point) for point in _STAND_INS if chr(point) not in used)
        self._stand_ins: dict[str, str] = {}

    def put_on(self, text: str) -> str:
        characters = list(text)
        for place in self._hider.places(text):
            if text[place] not in self._stand_ins:
                self._stand_ins[text[place]] = next(self._free, text[place])
            characters[place] = self._stand_ins[text[place]]
        return "".join(characters)

    def take_off(self, text: str) -> tuple[str, frozenset[int]]:
        """The real text, and the places of the characters that were swapped."""
        real = {stand_in: character for character, stand_in in self._stand_ins.items()}
        places = frozenset(match.start() for match in re.finditer(any_of([*real]), text))
        return text.translate(str.maketrans(real)), places
