"""The plain Python tokenizer that every other backend is checked against."""

from gputok.reference.encoder import Reference

__all__ = ["Reference"]
