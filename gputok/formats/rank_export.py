"""Writing a rank file, for the tokenizers that tiktoken can run with the same ids."""

import binascii
from itertools import pairwise
from typing import Any

from gputok import patterns
from gputok.definition import ByteLevel, BytePairModel, Definition, Pattern, Split
from gputok.errors import UnsupportedError
from gputok.formats.ranks import UTF8_BYTES, merges_of_ranks

ARGUMENTS_VERSION = 1


def write_rank_file(definition: Definition) -> tuple[bytes, dict[str, Any]]:
    """The file, and the arguments of `tiktoken.Encoding` that it has no room for."""
    if not isinstance(definition.model, BytePairModel):
        raise _unfaithful("tiktoken has only byte-level BPE")
    if definition.normalizers:
        raise _unfaithful("tiktoken does not normalize text")
    for token in definition.added_tokens:
        if not token.special or token.single_word or token.lstrip or token.rstrip:
            raise _unfaithful(
                f"tiktoken has only plain special tokens, and {token.content!r} is not one"
            )
    pattern = _only_pattern(definition)
    special_tokens = {token.content: token.id for token in definition.added_tokens}
    tokens = _ranked_tokens(definition.model, frozenset(special_tokens.values()))
    lines = [
        b"%s %d\n" % (binascii.b2a_base64(token, newline=False), rank)
        for rank, token in enumerate(tokens)
        if token
    ]
    return b"".join(lines), {
        "version": ARGUMENTS_VERSION,
        "pat_str": pattern.source,
        "special_tokens": special_tokens,
    }


def _unfaithful(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"a rank file would not give this tokenizer's ids: {reason}; save it as X.json instead"
    )


def _only_pattern(definition: Definition) -> Pattern:
    splits = []
    after_byte_level = False
    for stage in definition.stages:
        if split := patterns.as_split(stage):
            if after_byte_level:
                raise _unfaithful("tiktoken cannot split after ByteLevel")
            splits.append(split)
        if isinstance(stage, ByteLevel):
            if stage.add_prefix_space:
                raise _unfaithful("tiktoken adds no prefix space")
            after_byte_level = True
    if not splits:
        return Pattern(r"[\s\S]+", "tiktoken")
    if len(splits) > 1:
        raise _unfaithful(f"tiktoken splits with one pattern, not {len(splits)}")
    (split,) = splits
    keeps_matches = split.behavior == "removed" and split.invert
    if not keeps_matches and split.behavior != "isolated":
        raise _unfaithful(f"tiktoken cannot split with the behavior {split.behavior!r}")
    if not keeps_matches and _can_leave_gaps(split.pattern):
        raise _unfaithful("tiktoken would drop the text that the pattern does not match")
    return patterns.translate(split.pattern, "tiktoken")


def _can_leave_gaps(pattern: Pattern) -> bool:
    """Follows every run of the pattern's two automata, to see if one of them drops a character."""
    from gputok.compiler.stages import TooComplexError, compile_stage
    from gputok.compiler.tables import DROP

    try:
        stage = compile_stage(Split(pattern, "removed", invert=True), bytewise=False)
    except TooComplexError:
        return True
    backward, forward = stage.backward.tolist(), stage.forward.tolist()
    # For each right-to-left state, the steps that lead to it: (state before, symbol).
    arrivals: dict[int, set[tuple[int, int]]] = {}
    starts = set()
    for before, row in enumerate(backward):
        for column, entry in enumerate(row[2:], 2):  # columns 0 and 1 are not characters
            state, symbol = divmod(entry, 256)
            arrivals.setdefault(state, set()).add((before, symbol))
            if column % 2:
                starts.add((0, before, symbol))
    pending, seen = list(starts), set(starts)
    while pending:
        state, rest, symbol = pending.pop()
        state, marks = divmod(forward[state][symbol], 256)
        if marks & DROP:
            return True
        fresh = {(state, *arrival) for arrival in arrivals.get(rest, ())} - seen
        seen |= fresh
        pending += fresh
    return False


def _ranked_tokens(model: BytePairModel, special_ids: frozenset[int]) -> list[bytes]:
    tokens = [
        b"" if id_ in special_ids and len(token) > 1 else token
        for id_, token in enumerate(model.tokens)
    ]
    for id_ in model.literal_ids:
        if tokens[id_]:
            raise _unfaithful(f"token {id_} only decodes, but tiktoken would also give it")
    present = set(tokens)
    for byte in UTF8_BYTES:
        if bytes([byte]) not in present:
            raise _unfaithful(f"tiktoken needs a token for the byte 0x{byte:02X}")
    if model.merges is None:
        return tokens

    # Under tiktoken's rule no other pair of neighbours ever spells a token, so these decide.
    needed = merges_of_ranks(tokens)
    ranks = {(left, right): rank for rank, (left, right, _) in enumerate(model.merges)}
    for left, right, merged in needed:
        if (left, right) not in ranks:
            raise _unfaithful(f"tiktoken would merge {left} and {right} into {merged}")
    for first, second in pairwise(needed):
        if ranks[first[:2]] > ranks[second[:2]]:
            raise _unfaithful(
                f"tiktoken merges in the order of ids, but {second[2]} merges before {first[2]}"
            )
    if not model.ignore_merges:
        reached = {merged for _, _, merged in needed}
        for id_, token in enumerate(tokens):
            if len(token) > 1 and id_ not in reached:
                raise _unfaithful(f"merging never gives token {id_}, but tiktoken would")
    return tokens
