"""Rows as transformers lays them out: a template around one text or two, cut and padded.

Nothing here reads an id. A row is planned as runs of positions in the encoded batch, so the same
plan gathers ids and offsets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gputok.definition import TemplateItem
from gputok.errors import InputError

Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class Truncation:
    room: int  # for the texts, without the template's ids
    strategy: str  # "longest_first", "only_first" or "only_second"
    side: str
    stride: int


def kept_lengths(lengths: Numbers, truncation: Truncation | None) -> Numbers:
    """`lengths` has a row for each example, and a column for each of its texts."""
    if truncation is None:
        return lengths
    room = truncation.room
    excess = np.maximum(lengths.sum(axis=1) - room, 0)
    if room == 0 or not excess.any():
        return np.minimum(lengths, room)
    if truncation.strategy == "longest_first":
        return _share_out(lengths, room)
    column = int(truncation.strategy == "only_second")
    if column == lengths.shape[1]:
        raise InputError('truncation="only_second" needs a second text: pass text_pair.')
    if (too_short := (excess > 0) & (lengths[:, column] <= excess)).any():
        raise InputError(
            f"Example {too_short.argmax()} does not fit max_length even with nothing left of the "
            f'text that truncation="{truncation.strategy}" cuts. Use "longest_first".'
        )
    kept = lengths.copy()
    kept[:, column] -= excess
    return kept


def _share_out(lengths: Numbers, room: int) -> Numbers:
    """The shorter text gets up to half, and the other the rest. Of equals the first is shorter."""
    if lengths.shape[1] == 1:
        return np.minimum(lengths, room)
    shorter = np.minimum(lengths.min(axis=1), room // 2)
    first = np.where(lengths[:, 0] <= lengths[:, 1], shorter, room - shorter)
    shares: Numbers = np.minimum(lengths, np.stack([first, room - first], axis=1))
    return shares


def windows(length: int, kept: int, truncation: Truncation) -> list[tuple[int, int]]:
    """The start and length of each stretch of one text, the one that is not overflow first."""
    if kept >= length:
        return [(0, length)]
    if kept == 0:
        return [(0, 0), (0, length)]
    starts = range(0, length - truncation.stride, kept - truncation.stride)
    stretches = [(start, min(kept, length - start)) for start in starts]
    if truncation.side == "left":
        return [(length - start - size, size) for start, size in stretches]
    return stretches


@dataclass(frozen=True)
class Stretches:
    """For each row, which example it shows, and what it takes of each of that example's texts."""

    examples: Numbers
    starts: Numbers
    lengths: Numbers

    @classmethod
    def cut(
        cls, starts: Numbers, lengths: Numbers, truncation: Truncation | None, overflow: bool
    ) -> "Stretches":
        kept = kept_lengths(lengths, truncation)
        if truncation is None:
            return cls(np.arange(len(kept)), starts, kept)
        if ((kept < lengths) & (kept > 0) & (kept <= truncation.stride)).any():
            raise InputError(
                f"stride ({truncation.stride}) must be less than what max_length leaves of each "
                "text that is cut. Lower stride, or raise max_length."
            )
        if not overflow:
            skipped = lengths - kept if truncation.side == "left" else 0
            return cls(np.arange(len(kept)), starts + skipped, kept)
        examples, rows = [], []
        for example, sizes in enumerate(zip(lengths.tolist(), kept.tolist(), strict=True)):
            found = _combined([windows(*size, truncation) for size in zip(*sizes, strict=True)])
            examples += [example] * len(found)
            rows += found
        table = np.array(rows, np.int64)
        return cls(np.array(examples, np.int64), starts[examples] + table[..., 0], table[..., 1])


def _combined(texts: list[list[tuple[int, int]]]) -> list[list[tuple[int, int]]]:
    """Every stretch of one text with every stretch of the other, in tokenizers' order."""
    if len(texts) == 1:
        return [[stretch] for stretch in texts[0]]
    (head, *firsts), seconds = texts
    later = [[first, second] for first in firsts for second in seconds]
    return [[head, seconds[0]], *later, *([head, second] for second in seconds[1:])]


class Rows:
    """Every row's cells end to end, and how to make lists or a padded array of them."""

    def __init__(self, stretches: Stretches, items: Sequence[TemplateItem], tokens: int) -> None:
        """The template's ids get the positions after the `tokens` of the texts."""
        self.fixed_ids: list[int] = []
        self._examples = stretches.examples
        shape = len(stretches.examples), len(items)
        starts, self._runs = np.empty(shape, np.int64), np.empty(shape, np.int64)
        for column, item in enumerate(items):
            if isinstance(item.content, tuple):
                starts[:, column] = tokens + len(self.fixed_ids)
                self._runs[:, column] = len(item.content)
                self.fixed_ids += item.content
            else:
                text = "AB".index(item.content)
                starts[:, column] = stretches.starts[:, text]
                self._runs[:, column] = stretches.lengths[:, text]
        runs = self._runs.ravel()
        self.positions = np.repeat(starts.ravel() - (np.cumsum(runs) - runs), runs)
        self.positions += np.arange(len(self.positions))
        self.lengths: Numbers = self._runs.sum(axis=1)
        self.widths = self.lengths
        self._filled: NDArray[np.bool_] | None = None

    def pad(self, length: int | None, multiple_of: int | None, side: str) -> None:
        """Pads to `length`, or to the longest row that is not overflow. A longer row is kept."""
        is_first = np.diff(self._examples, prepend=-1) != 0
        width = int(self.lengths[is_first].max()) if length is None else length
        width += -width % multiple_of if multiple_of else 0
        self.widths = np.maximum(self.lengths, width)
        padding = self.widths - self.lengths
        runs = np.stack([padding, self.lengths] if side == "left" else [self.lengths, padding], 1)
        self._filled = np.repeat(np.tile([side != "left", side == "left"], len(runs)), runs.ravel())

    def by_item(self, values: Sequence[int]) -> Numbers:
        """For each cell, the value of the template's item that it comes from."""
        return np.repeat(np.tile(np.array(values, np.int64), len(self._runs)), self._runs.ravel())

    def column(self, cells: NDArray[Any], padding: int, as_array: bool) -> Any:
        """An int64 array if that is asked for and the rows are equally wide, or else lists."""
        if self._filled is not None:
            padded = np.full((len(self._filled), *cells.shape[1:]), padding, np.int64)
            padded[self._filled] = cells
            cells = padded
        widths = self.widths.tolist()
        if as_array and min(widths) == max(widths) > 0:
            shape = len(widths), widths[0], *cells.shape[1:]
            return cells.astype(np.int64, copy=False).reshape(shape)
        flat = cells.tolist() if cells.ndim == 1 else list(zip(*cells.T.tolist(), strict=True))
        ends = np.cumsum(self.widths).tolist()
        return [flat[end - width : end] for end, width in zip(ends, widths, strict=True)]
