"""Figures as Markdown."""

import statistics
from collections.abc import Iterable, Sequence


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 10 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def spread(values: Sequence[float]) -> str:
    """The median, then the least and the most."""
    if len(values) < 2:
        return number(values[0] if values else None)
    return f"{number(statistics.median(values))} ({number(min(values))}–{number(max(values))})"


def times(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"**{ratio:.2f}× (slower)**" if ratio < 1 else f"{ratio:.{2 if ratio < 10 else 0}f}×"
