"""Three independent ways to split text with one stage: its automata, the reference, the oracle."""

from collections.abc import Collection

import tiktoken
from tokenizers import Regex, pre_tokenizers

from gputok.compiler.tables import DROP, START, Stage
from gputok.definition import Split
from gputok.patterns import find_spans


def column_of(stage: Stage, character: str) -> int:
    point, table = ord(character), stage.point_columns
    return int(table.values[int(table.blocks[point >> 6]) * 64 + (point & 63)])


def run_columns(stage: Stage, columns: list[int]) -> list[int]:
    """The marks of each byte, by the two loops in Stage's docstring."""
    symbols, marks = list(columns), list(columns)
    state = 0
    for i in reversed(range(len(columns))):
        state, symbols[i] = divmod(stage.backward.item(state, columns[i]), 256)
    state = 0
    for i, symbol in enumerate(symbols):
        state, marks[i] = divmod(stage.forward.item(state, symbol), 256)
    return marks


def stage_marks(stage: Stage, text: str, boundaries: Collection[int] = ()) -> list[int]:
    """The marks of each byte of `text`, with hard boundaries before the bytes named."""
    columns = []
    for character in text:
        data = character.encode()
        if stage.bytewise or len(data) == 1:
            columns += [stage.byte_columns.item(byte) for byte in data]
        else:
            columns += [column_of(stage, character)] + [0] * (len(data) - 1)
    hard = {0, *boundaries}
    return run_columns(stage, [column + (i in hard) for i, column in enumerate(columns)])


def stage_pieces(stage: Stage, text: str) -> list[bytes]:
    data, marks = text.encode(), stage_marks(stage, text)
    starts = [i for i, mark in enumerate(marks) if mark & START]
    pieces = []
    for start, stop in zip(starts, [*starts[1:], len(data)], strict=False):
        assert len({mark & DROP for mark in marks[start:stop]}) == 1
        if not marks[start] & DROP:
            pieces.append(data[start:stop])
    return pieces


def engine_pieces(split: Split, text: str) -> list[bytes]:
    """The pieces by the reference's engine."""
    pieces: list[str] = []
    before = None
    for start, stop, is_match in find_spans(split.pattern, text):
        this = is_match != split.invert
        joins = {
            "merged_with_previous": this and not before,
            "merged_with_next": before and not this,
            "contiguous": before == this,
        }
        if before is not None and joins.get(split.behavior):
            pieces[-1] += text[start:stop]
        elif not (this and split.behavior == "removed"):
            pieces.append(text[start:stop])
        before = this
    return [piece.encode() for piece in pieces if piece]


def oracle_pieces(split: Split, texts: list[str]) -> list[list[bytes]]:
    """Each text's pieces by the library of the pattern's dialect. Keep tiktoken's texts short."""
    source, dialect = split.pattern.source, split.pattern.dialect
    if dialect != "tiktoken":
        pattern = source if dialect == "literal" else Regex(source)
        oracle = pre_tokenizers.Split(pattern, split.behavior, split.invert)
        return [[piece.encode() for piece, _ in oracle.pre_tokenize_str(text)] for text in texts]

    assert (split.behavior, split.invert) == ("removed", True), "tiktoken keeps only the matches"
    # When every substring is a token, each piece is one token.
    strings = {
        text[start:stop].encode()
        for text in texts
        for stop in range(len(text) + 1)
        for start in range(stop)
    }
    tokens = [b"\xff", *strings]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    encoding = tiktoken.Encoding("pieces", pat_str=source, mergeable_ranks=ranks, special_tokens={})
    return [[tokens[rank] for rank in encoding.encode_ordinary(text)] for text in texts]
