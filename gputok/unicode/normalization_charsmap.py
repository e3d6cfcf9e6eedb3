"""The container of SentencePiece's character maps.

It is the trie's size in bytes, the trie, and the replacements, each of which ends in NUL. The trie
is a double array of little-endian 32-bit units, which is walked a byte at a time:

    bits 0-7 and 31   the byte that leads to this unit
    bit 8             a rule ends here
    bits 10-31        the offset, shifted left by 8 if bit 9 is set

A unit's index XOR its offset is its base. The child for a byte is at base XOR byte, and the unit at
the base itself holds, in 31 bits, where the rule's replacement starts.

A damaged trie can point anywhere. A step that leaves it finds no rule, and a rule whose replacement
does not start at a character does not exist.
"""

from gputok.errors import InputError


def split_charsmap(charsmap: bytes) -> tuple[bytes, bytes]:
    """The trie and the replacements."""
    size = int.from_bytes(charsmap[:4], "little")
    trie, replacements = charsmap[4 : 4 + size], charsmap[4 + size :]
    if size == 0 or size % 4 or len(trie) < size:
        raise _damaged(f"it has {len(charsmap)} bytes, and its header gives a trie of {size}")
    try:
        replacements.decode()
    except UnicodeDecodeError as error:
        raise _damaged(f"byte {4 + size + error.start} is not UTF-8") from None
    if not replacements.endswith(b"\0"):
        raise _damaged("its last replacement is cut short")
    return trie, replacements


def _damaged(problem: str) -> InputError:
    return InputError(f"the character map is damaged: {problem}; get a fresh copy of the file")
