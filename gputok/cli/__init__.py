"""The `gputok` command. Each subcommand is a module with one function, registered in app.py."""

from gputok.cli.app import main

__all__ = ["main"]
