"""Encodes a batch on the device, a sub-batch at a time.

    host     stage 0 | queue 0, stage 1, wait | write 0, queue 1, stage 2, wait | write 1, ...
    copies           | text 0     | text 1                | text 2
    kernels                       | count 0   | write 0 | count 1 | write 1

The host waits once for each sub-batch, to learn how many ids to make room for, and once at the end.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gputok.backends.base import DeviceMemoryError, Host
from gputok.backends.gpu.added_tokens import Search
from gputok.backends.gpu.byte_pairs import BytePairSolver
from gputok.backends.gpu.geometry import ID_BITS, SLOT_BITS
from gputok.backends.gpu.output import Counted, ResidentIds, Writer
from gputok.backends.gpu.pieces import PieceFinder, Summary, Tallies
from gputok.backends.gpu.planning import Limits, SubBatch, plan
from gputok.backends.gpu.runtime import DeviceArray, PinnedArray, Runtime
from gputok.backends.gpu.splitting import Splitter
from gputok.backends.gpu.staging import DeviceText, Stager
from gputok.backends.gpu.workbench import Workbench
from gputok.batch import TextBatch, TokenBatch
from gputok.compiler.tables import Tables
from gputok.definition import EncodeOptions
from gputok.errors import DeviceError


@dataclass
class Work:
    """Where the work of one call went."""

    sub_batches: int = 0
    thread_pieces: int = 0  # distinct misses that one thread solved
    warp_pieces: int = 0
    host_pieces: int = 0
    host_stretches: int = 0

    def add(self, summary: Summary) -> None:
        self.sub_batches += 1
        self.thread_pieces += summary.thread_pieces
        self.warp_pieces += summary.warp_pieces
        self.host_pieces += len(summary.host_spans)


class _Result:
    """The ids of a batch's sub-batches, and its documents' lengths, as they come in."""

    def __init__(self, documents: int) -> None:
        self.ids: dict[int, DeviceArray] = {}  # by the sub-batch's place in the plan
        self.lengths = np.zeros(documents + 1, np.int64)  # after a leading 0
        self.work = Work()
        self.in_flight: tuple[SubBatch, PinnedArray] | None = None

    def add_lengths(self, source: SubBatch, lengths: NDArray[np.uint32] | int) -> None:
        self.lengths[source.document + 1 :][: source.count] += lengths

    def collect(self) -> None:
        """Read the offsets that were on their way. The host must have waited for them."""
        if self.in_flight:
            source, offsets = self.in_flight
            self.add_lengths(source, np.diff(offsets.numpy()))
            self.in_flight = None


class GpuBackend:
    """Threads that share a backend take turns, since one sub-batch already fills the device."""

    def __init__(
        self, runtime: Runtime, tables: Tables, host: Host, limits: Limits | None = None
    ) -> None:
        vocabulary = tables.vocabulary
        tokens, slots = len(vocabulary.token_offsets) - 1, len(vocabulary.pieces)
        if tokens > 1 << ID_BITS or slots > 1 << SLOT_BITS:
            raise DeviceError(
                f"The kernels take at most {1 << ID_BITS:,} tokens, and this vocabulary has "
                f'{tokens:,}. Use device="cpu".'
            )
        self.runtime = runtime
        self.limits = limits or Limits()
        self.last_work = Work()
        self._tables = tables
        self._host = host
        self._lock = threading.Lock()
        self._bench = bench = Workbench(runtime)
        self._reader = runtime.new_stream()
        self._stager = Stager(runtime, bench.module)
        self._splitter = Splitter(bench, tables)
        self._finder = PieceFinder(bench, vocabulary.pieces)
        self._solver = BytePairSolver(bench, vocabulary)
        self._writer = Writer(bench, self._finder.slots, tables.added.ids, host)

    def encode(
        self, texts: TextBatch, options: EncodeOptions, meanwhile: Callable[[], None] | None = None
    ) -> TokenBatch:
        """`meanwhile` is called once, when the device has work and before the host first waits."""
        result = _Result(len(texts))
        with self._lock:
            try:
                self._run(texts, options, meanwhile, result)
                ids = self._join(result)
                ready = self._bench.stream.record()
                ready.synchronize()
            except BaseException as error:
                self._recover(error)
                raise
            result.collect()
            self.last_work = result.work
        return TokenBatch(
            ResidentIds(self.runtime, self._reader, ids, ready),
            np.cumsum(result.lengths),
            self.runtime.name,
            opening=len(options.prefix),
            closing=len(options.suffix),
        )

    def _run(
        self,
        texts: TextBatch,
        options: EncodeOptions,
        meanwhile: Callable[[], None] | None,
        result: _Result,
    ) -> None:
        search = self._splitter.added.search(options.allowed_special)
        staged = self._stage(texts, options, search, result)
        current = next(staged, None)
        while current:
            place, text = current
            counted = self._queue(text, search)
            current = next(staged, None)
            if meanwhile:
                meanwhile()
                meanwhile = None
            counted.done.synchronize()
            result.collect()
            summary = counted.summary()
            result.work.add(summary)
            result.ids[place], offsets = self._writer.write(counted, summary, options)
            result.in_flight = text.source, offsets
            self._stager.finished(self._bench.stream.record())
        if meanwhile:
            meanwhile()

    def _stage(
        self, texts: TextBatch, options: EncodeOptions, search: Search, result: _Result
    ) -> Iterator[tuple[int, DeviceText]]:
        """Starts each sub-batch's copy when it is asked for. The host does those too long."""
        self._stager.restart()
        for place, source in enumerate(plan(texts, options, self._tables, self._host, self.limits)):
            if source.size <= self.limits.stretch_bytes:
                yield place, self._stager.stage(source, search.modes, options)
                continue
            body = self._host.encode_prepared(source.texts.data, bool(source.rewritten[0]), options)
            prefix = np.array(options.prefix if source.opens else (), np.int32)
            suffix = np.array(options.suffix if source.closes else (), np.int32)
            result.ids[place] = self._bench.stream.to_device(np.concatenate([prefix, body, suffix]))
            result.add_lengths(source, len(result.ids[place]))
            result.work.host_stretches += 1

    def _queue(self, text: DeviceText, search: Search) -> Counted:
        tallies = Tallies(self._bench, text, self.limits.bytes_per_claim)
        split = self._splitter.split(text, search, clear=tallies.whole)
        pieces = self._finder.find(text, split, tallies)
        self._solver.solve(text, pieces)
        return self._writer.count(text, pieces, tallies)

    def _join(self, result: _Result) -> DeviceArray:
        arrays = [result.ids[place] for place in sorted(result.ids)]
        if len(arrays) == 1:
            return arrays[0]
        stream = self._bench.stream
        joined, start = stream.allocate(sum(map(len, arrays)), np.int32), 0
        for array in arrays:
            stream.copy(joined[start : start + len(array)], array)
            start += len(array)
        return joined

    def _recover(self, error: BaseException) -> None:
        """Let queued work finish, or the next call would overwrite buffers that it still reads."""
        self._stager.stream.synchronize()
        self._bench.stream.synchronize()
        if isinstance(error, DeviceMemoryError):  # whatever shares the device needs it more
            self._stager.release()
            self._bench.scratch.release()
