"""How JSON files spell a byte-level token: each byte as GPT-2's printable stand-in for it."""

from gputok.patterns import spell, unspell

__all__ = ["spell", "unspell"]
