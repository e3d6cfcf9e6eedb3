"""The progress of one phase of training, on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_BAR_SECONDS = 0.1
_LOG_SECONDS = 60

Report = Callable[[int], None]


@contextlib.contextmanager
def phase(title: str, unit: str, total: int | None, shown: bool) -> Iterator[Report]:
    """Gives a function to call with how much is done: a bar on a terminal, else a line a minute."""

    def words(done: int) -> str:
        return f"{done:,} of {total:,} {unit}" if total else f"{done:,} {unit}"

    if not shown or sys.stderr is None:
        yield lambda done: None
    elif not sys.stderr.isatty():
        yield _at_most_every(
            _LOG_SECONDS, lambda done: print(f"{title}: {words(done)}", file=sys.stderr, flush=True)
        )
    else:
        from rich import console, progress

        with progress.Progress(
            progress.TextColumn(title),
            progress.BarColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeElapsedColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        ) as bar:
            task = bar.add_task("", total=total)
            yield _at_most_every(
                _BAR_SECONDS, lambda done: bar.update(task, completed=done, description=words(done))
            )


def _at_most_every(seconds: float, report: Report) -> Report:
    due = time.monotonic() + seconds

    def limited(done: int) -> None:
        nonlocal due
        if (now := time.monotonic()) >= due:
            due = now + seconds
            report(done)

    return limited
