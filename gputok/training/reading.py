"""Reads several streams at once, for a consumer to whom their order means nothing."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

# A reader that waits on a pipe may never return, and Ctrl-C must not wait for it.
_PARTING_SECONDS = 0.5


@contextlib.contextmanager
def read_together(streams: Sequence[Iterator[T]]) -> Iterator[Iterator[T]]:
    """The items and errors of all streams. Each has a thread, which is at most one item ahead."""
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    turns = threading.Semaphore(len(streams))
    stopped = threading.Event()

    def read(stream: Iterator[T]) -> None:
        try:
            while turns.acquire() and not stopped.is_set():
                ready.put((next(stream),))
        except BaseException as end:
            ready.put(end)

    def items() -> Iterator[T]:
        running = len(streams)
        while running:
            message = ready.get()
            turns.release()
            if isinstance(message, StopIteration):
                running -= 1
            elif isinstance(message, BaseException):
                raise message
            else:
                yield message[0]

    threads = [threading.Thread(target=read, args=(stream,), daemon=True) for stream in streams]
    for thread in threads:
        thread.start()
    try:
        yield items()
    finally:
        stopped.set()
        turns.release(len(streams) + 1)
        deadline = time.monotonic() + _PARTING_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
