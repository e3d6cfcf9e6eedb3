"""The threads of one loop over a loader, which all stop together."""

import atexit
import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class StoppedError(Exception):
    """The loop is over."""


class Crew:
    """`prepare` runs first in every thread."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._stopped = False
        self._process = os.getpid()
        _crews.add(self)

    def check(self) -> None:
        """Long work calls this between its steps."""
        if self._stopped or self._process != os.getpid():
            raise StoppedError

    def ahead(self, items: Generator[T, None, None], depth: int, name: str) -> Iterator[T]:
        """The same items and errors, made by a thread that works up to `depth` items ahead."""
        ready: deque[Any] = deque()
        # A daemon, because Python waits for other threads before it runs `_stop_all`.
        thread = threading.Thread(
            target=self._produce, args=(items, ready, depth), name=f"gputok-{name}", daemon=True
        )
        with self._changed:
            self.check()
            thread.start()
            self._threads.append(thread)
        return self._consume(ready)

    def _produce(self, items: Generator[Any, None, None], ready: deque[Any], depth: int) -> None:
        ending = None
        try:
            self._prepare()
            with contextlib.closing(items):
                for item in items:
                    with self._changed:
                        ready.append((item,))
                        del item
                        self._changed.notify_all()
                        self._changed.wait_for(lambda: self._stopped or len(ready) < depth)
                    self.check()
        except StoppedError:
            return
        except BaseException as error:
            ending = error
        with self._changed:
            ready.append(ending)
            self._changed.notify_all()

    def _consume(self, ready: deque[Any]) -> Iterator[Any]:
        while True:
            self.check()
            with self._changed:
                self._changed.wait_for(lambda: self._stopped or ready)
                self.check()
                message = ready.popleft()
                self._changed.notify_all()
            if message is None:
                return
            if isinstance(message, BaseException):
                raise message
            yield message[0]

    def stop(self) -> None:
        """Returns once every thread has ended."""
        if self._process != os.getpid():  # a forked child has no threads, and maybe a held lock
            return
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        # The garbage collector can end a loop from one of its own threads, which cannot wait.
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join()


_crews: "weakref.WeakSet[Crew]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is still in native code when Python shuts down can abort the process."""
    for crew in list(_crews):
        crew.stop()
