"""Puts stretches of tokens into as few rows as it can."""

import bisect
import math
from collections import defaultdict

Placed = tuple[int, int, int]  # a stretch's number, and the start and length of a part of it


def fit(lengths: list[int], width: int, max_padding: float, overlap: int) -> list[list[Placed]]:
    """Rows for stretches of 1 to `width` tokens, in the order of each row's longest stretch.

    Stretches are cut only to keep padding within `max_padding`. Their parts share `overlap` tokens.
    """
    rows, gaps = _fit_whole(lengths, width)
    if max_padding < 1:
        full_rows = sum(lengths) / width
        allowed = max(math.ceil(full_rows), math.floor(full_rows / (1 - max_padding)))
        if len(rows) > allowed:
            rows = _pour(rows, gaps, len(rows) - allowed, width, overlap)
    return sorted(rows)


def _fit_whole(lengths: list[int], width: int) -> tuple[list[list[Placed]], list[int]]:
    """Each row takes the longest stretch that still fits, until none does."""
    waiting: defaultdict[int, list[int]] = defaultdict(list)
    for number in reversed(range(len(lengths))):
        waiting[lengths[number]].append(number)
    available = sorted(waiting)
    rows, gaps = [], []
    while available:
        row, gap = [], width
        while (at := bisect.bisect_right(available, gap) - 1) >= 0:
            length = available[at]
            row.append((waiting[length].pop(), 0, length))
            gap -= length
            if not waiting[length]:
                del available[at]
        rows.append(row)
        gaps.append(gap)
    return rows, gaps


def _pour(
    rows: list[list[Placed]], gaps: list[int], surplus: int, width: int, overlap: int
) -> list[list[Placed]]:
    """Empties the emptiest rows into the largest gaps, which cuts the fewest tokens' documents."""
    order = sorted(range(len(rows)), key=lambda number: -gaps[number])
    kept = [rows[number] for number in order[surplus:]]
    rooms = iter([(rows[n], gaps[n]) for n in order[surplus:]])
    row: list[Placed] = []
    gap = 0
    for number, start, left in (part for n in order[:surplus] for part in rows[n]):
        while True:
            while gap < min(left, 2):  # a lone token would teach nothing
                row, gap = next(rooms, None) or ([], width)
                if not row:
                    kept.append(row)
            length = min(left, gap)
            row.append((number, start, length))
            gap -= length
            if length == left:
                break
            start, left = start + length - overlap, left - length + overlap
    return kept
