"""How JSON files spell a byte-level token: each byte as GPT-2's printable stand-in for it."""

import codecs

from gputok.patterns import BYTE_STAND_INS

_BYTE_OF = {ord(stand_in): byte for byte, stand_in in enumerate(BYTE_STAND_INS)}


def spell(token: bytes) -> str:
    """b" a" is spelled "Ġa"."""
    return token.decode("latin-1").translate(BYTE_STAND_INS)


def unspell(spelling: str) -> bytes | None:
    """The bytes spelled, or None if some character stands for no byte."""
    try:
        return codecs.charmap_encode(spelling, "strict", _BYTE_OF)[0]
    except UnicodeEncodeError:
        return None
