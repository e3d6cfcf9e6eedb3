"""What commands print. Users' text and file names cannot steer the terminal."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any, TextIO

# Control characters other than tab and line feed, overrides of direction, and undecodable bytes.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def _print(text: str, file: TextIO) -> None:
    encoding = file.encoding or "utf-8"
    print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=file)


def note(text: str) -> None:
    """A line on standard error."""
    _print(text, sys.stderr)


def result(text: str, data: Mapping[str, Any], as_json: bool) -> None:
    """A command's result on standard output: `text` for people, or `data` for scripts."""
    _print(json.dumps(data) if as_json else text, sys.stdout)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Mapping[str, object]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())


def left_out(empty: int, skipped: int, log: str | None = None) -> None:
    if empty:
        note(f"Left out {counted(empty, 'empty or null text')}.")
    if skipped:
        note(f"Skipped {counted(skipped, 'bad record')}{f', listed in {log}' if log else ''}.")
