"""The reference's way to match: a backtracking engine, which shares nothing with the automata.

The `regex` module gets every set as explicit ranges, so its own Unicode version never counts.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import regex

from gputok.definition import Pattern
from gputok.patterns import tree
from gputok.patterns.dialects import parse
from gputok.unicode.intervals import Ranges

Span = tuple[int, int, bool]


def find_spans(pattern: Pattern, text: str) -> list[Span]:
    """The matches and the gaps between them, as (start, stop, is_match), covering `text`.

    A gap is never empty. A match can be: it holds no piece, but it cuts the gap around it, and
    it counts as a match for a stage's behavior.
    """
    spans: list[Span] = []
    end = 0
    for start, stop in _matches(pattern, text) if text else ():
        if start > end:
            spans.append((end, start, False))
        spans.append((start, stop, True))
        end = stop
    if end < len(text):
        spans.append((end, len(text), False))
    return spans


def _matches(pattern: Pattern, text: str) -> Iterator[tuple[int, int]]:
    """In both dialects, an empty match where the last match ended is skipped with its place."""
    search = _compiled(pattern).search
    at, last_end = 0, -1
    while at <= len(text) and (found := search(text, at)):
        start, stop = found.span()
        if stop != last_end:
            yield start, stop
        at, last_end = stop + (start == stop), stop


@lru_cache(maxsize=64)
def _compiled(pattern: Pattern) -> Any:
    return regex.compile(_written(parse(pattern)), regex.VERSION0, cache_pattern=False)


def _written(node: tree.Node) -> str:
    match node:
        case tree.Chars(members):
            return _written_set(members)
        case tree.Sequence(items):
            return "".join(map(_written, items))
        case tree.Choice(items):
            return f"(?:{'|'.join(map(_written, items))})"
        case tree.Repeat(item, least, most, lazy):
            return f"(?:{_written(item)}){{{least},{'' if most is None else most}}}{'?' * lazy}"
        case tree.Atomic(item):
            return f"(?>{_written(item)})"
        case tree.Look(item, behind, negated):
            return f"(?{'<' * behind}{'!' if negated else '='}{_written(item)})"
        case tree.Capture(item, number):
            return f"(?P<g{number}>{_written(item)})"
        case tree.Backreference(number):
            return f"(?P=g{number})"


def _written_set(members: Ranges) -> str:
    if not members:
        return r"[\ud800-\udfff]"  # in no text
    return f"[{''.join(f'{_character(first)}-{_character(last)}' for first, last in members)}]"


def _character(point: int) -> str:
    return chr(point) if point >= 0x80 else f"\\x{point:02x}"
