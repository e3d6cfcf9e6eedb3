"""Cuts a stream into blocks of whole records, and a file into ranges of them."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputok import native
from gputok.corpus.documents import Reading
from gputok.corpus.sources import Source, explained
from gputok.corpus.streams import Content, Stream

Bytes = NDArray[np.uint8]
Places = NDArray[np.int64]


def line_ends(data: Bytes) -> Places:
    """The places just after each line feed."""
    if not native.available():
        return np.flatnonzero(data == 10) + 1
    ends: Places = native.extension().line_ends(data)
    return ends


class Block(NamedTuple):
    """Record i is `data[starts[i]:stops[i]]`, with its ending. The next block reuses `data`."""

    data: Bytes
    starts: Places
    stops: Places
    lines: Places  # where each record starts, counted from the start of the unit


def blocks(
    stream: Stream, reading: Reading, find_ends: Callable[[Bytes], Places]
) -> Iterator[Block]:
    """Whatever follows the last end is one more record."""
    limit = reading.options.max_record_size
    expected = reading.unit.size + 4096 if reading.unit.size else reading.batch_size
    buffer = np.empty(min(reading.batch_size, expected), np.uint8)
    filled, ended = 0, False
    while not ended:
        filled += stream.readinto(buffer[filled:])
        ended = filled < len(buffer)
        stops = find_ends(buffer[:filled])
        if ended and filled > (stops[-1] if len(stops) else 0):
            stops = np.append(stops, filled)
        used = int(stops[-1]) if len(stops) else 0
        if used:
            data, starts = buffer[:used], np.append(0, stops[:-1])
            if find_ends is line_ends:
                lines, passed = np.arange(len(stops)), len(stops)
            else:
                ends = line_ends(data)
                lines, passed = np.searchsorted(ends, starts, "right"), len(ends)
            lines += reading.records
            if used > limit and (large := stops - starts > limit).any():
                raise reading.too_large(int(lines[large.argmax()]))
            reading.records += passed
            yield Block(data, starts, stops, lines)
        rest, filled = buffer[used:filled], filled - used
        if filled > limit:
            raise reading.too_large(reading.records)
        size = max(reading.batch_size, min(2 * filled, limit + 1))
        if not ended and size != len(buffer):
            buffer = np.empty(size, np.uint8)
        buffer[:filled] = rest


class Separator:
    """What ends a record. A line feed in it also matches a carriage return and a line feed."""

    def __init__(self, text: str) -> None:
        steps = text.replace("\r\n", "\n").encode(errors="surrogateescape").split(b"\n")
        self.pattern = re.compile(rb"\r?\n".join(map(re.escape, steps)))
        self.longest = sum(map(len, steps)) + 2 * (len(steps) - 1)

    def ends(self, data: Bytes) -> Places:
        return np.fromiter((match.end() for match in self.pattern.finditer(data.data)), np.int64)

    def next_cut(self, file: Any, position: int, stop: int) -> int | None:
        """The first place from `position` up to `stop` where a record is sure to start.

        A scan from the file's start takes every match that no earlier match overlaps. Of "\\n\\n"
        in three line feeds, the second match is overlapped and so is no place to cut.
        """
        window = 1 << 16
        while position < stop:
            first = max(0, position - 3 * self.longest)
            file.seek(first)
            data = file.read(position + window - first)
            for match in self.pattern.finditer(data):
                start, cut = match.start(), first + match.end()
                earlier = (
                    self.pattern.match(data, at)
                    for at in range(max(0, start - self.longest), start)
                )
                if cut >= position and not any(m and m.end() > start for m in earlier):
                    return cut if cut < stop else None
            position += window
            window = min(2 * window, 1 << 23)
        return None


def _count_lines(source: Source, stop: int) -> int:
    lines = 0
    with explained("read", source.path), source.open() as file:
        while stop > 0 and (data := file.read(min(stop, 1 << 23))):
            lines += data.count(b"\n")
            stop -= len(data)
    return lines


def select_records(content: Content, reading: Reading, separator: Separator) -> None:
    """Narrows the content to a unit's records. Neighbouring units agree on the cut between them."""
    unit, source = reading.unit, reading.source
    if unit.stop is None:
        return
    start = content.stream.position
    if unit.start:
        cut = separator.next_cut(content.file, unit.start, unit.stop)
        if cut is None:
            content.select(0, 0)
            return
        start = cut
    # With no cut this near, reading on to the file's end reports the record that is too large.
    near = min(source.size, unit.stop + reading.options.max_record_size + 1)
    stop = separator.next_cut(content.file, unit.stop, near)
    if stop is None and near < source.size and separator.longest > 2:
        stop = separator.next_cut(content.file, near, source.size)
    content.select(start, source.size if stop is None else stop)
    reading.count_before = lambda: _count_lines(source, start)
