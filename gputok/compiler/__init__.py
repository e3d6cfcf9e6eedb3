"""Compiles a Definition to the Tables that the CPU and GPU backends read."""

from gputok.compiler.pipeline import compile_definition

__all__ = ["compile_definition"]
