"""Progress on standard error: a bar on a terminal, and a line a minute in a log."""

import sys
import threading
import time
from typing import Any

_LOG_SECONDS = 60


class Progress:
    """Counts stored bytes and tokens. Safe to advance from several threads."""

    def __init__(self, verb: str, total: int | None, *, done: int = 0, shown: bool = True) -> None:
        self._verb, self._total, self._done, self._shown = verb, total, done, shown
        self._tokens = 0
        self._lock = threading.Lock()
        self._logged = time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        if self._shown and sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}"),
                progress.BarColumn(),
                progress.DownloadColumn(),
                progress.TransferSpeedColumn(),
                progress.TextColumn("{task.fields[tokens]:,} tokens"),
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,
            )
            self._task = self._bar.add_task(
                self._verb, total=self._total, completed=self._done, tokens=0
            )
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def advance(self, size: int, tokens: int) -> None:
        with self._lock:
            self._done += size
            self._tokens += tokens
            if self._bar is not None:
                self._bar.update(self._task, completed=self._done, tokens=self._tokens)
            elif self._shown and time.monotonic() - self._logged >= _LOG_SECONDS:
                self._logged = time.monotonic()
                total = f" of {self._total / 1e6:,.0f}" if self._total else ""
                line = f"{self._done / 1e6:,.0f}{total} MB, {self._tokens:,} tokens"
                print(f"{self._verb}: {line}", file=sys.stderr, flush=True)
