"""Runs the `gputok` command in this process."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from unittest import mock

from gputok.cli import main

COMMAND = [sys.executable, "-m", "gputok.cli"]  # for tests that need a process of their own


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


class _Output(io.TextIOWrapper):
    def __init__(self, terminal):
        super().__init__(io.BytesIO(), "utf-8", newline="", write_through=True)
        self._terminal = terminal

    def isatty(self):
        return self._terminal


def run(*arguments, stdin: bytes = b"", terminal: bool = False) -> Outcome:
    out, err = _Output(terminal), _Output(terminal)
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin))),
    ):
        status = main([str(argument) for argument in arguments])
    return Outcome(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
