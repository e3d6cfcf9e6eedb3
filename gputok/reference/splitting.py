"""Cutting text into pieces, one stage after another."""

from collections.abc import Sequence

from gputok import patterns
from gputok.definition import ByteLevel, Split, SplitStage

_TO_STAND_INS = dict(enumerate(patterns.BYTE_STAND_INS))
_FROM_STAND_INS = {ord(stand_in): byte for byte, stand_in in _TO_STAND_INS.items()}


def split(text: str, stage: Split) -> list[str]:
    """Cuts one piece. With the pattern `-`, each behavior makes this of `a--b`:

    isolated              a  -  -  b
    removed               a  b
    merged_with_previous  a-  -  b
    merged_with_next      a  -  -b
    contiguous            a  --  b
    """
    kept: list[list[int]] = []
    previous = False
    for start, stop, is_match in patterns.find_spans(stage.pattern, text):
        current = is_match != stage.invert
        match stage.behavior:
            case "merged_with_previous":
                joins = current and not previous
            case "merged_with_next":
                joins = previous and not current
            case "contiguous":
                joins = current == previous
            case _:
                joins = False
        if joins and kept:
            kept[-1][1] = stop
        elif not (current and stage.behavior == "removed"):
            kept.append([start, stop])
        previous = current
    return [text[start:stop] for start, stop in kept if start < stop]


def split_into_pieces(text: str, stages: Sequence[SplitStage]) -> list[bytes]:
    """Runs every stage on a text that is not empty, and gives the real bytes of each piece."""
    pieces = [text]
    in_stand_ins = False
    for stage in stages:
        if isinstance(stage, ByteLevel) and stage.add_prefix_space:
            pieces = [piece if piece.startswith(" ") else " " + piece for piece in pieces]
        if cuts := patterns.as_split(stage):
            pieces = [smaller for piece in pieces for smaller in split(piece, cuts)]
        if isinstance(stage, ByteLevel):
            pieces = [piece.encode().decode("latin-1").translate(_TO_STAND_INS) for piece in pieces]
            in_stand_ins = True
    if in_stand_ins:
        return [piece.translate(_FROM_STAND_INS).encode("latin-1") for piece in pieces]
    return [piece.encode() for piece in pieces]
