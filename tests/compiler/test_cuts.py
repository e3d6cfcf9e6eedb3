"""A model that gets whole texts must still be given short pieces."""

import numpy as np
import pytest

from gputok.compiler import compile_definition
from gputok.compiler.cuts import Neighbours
from gputok.compiler.tables import START
from support import families


def pieces(stage, text: str) -> list[str]:
    table, state, found = stage.point_columns, 0, []
    for sign in text:
        column = table.values[int(table.blocks[ord(sign) >> 6]) * 64 + (ord(sign) & 63)]
        state, marks = divmod(int(stage.forward[state, stage.backward[0, column]]), 256)
        found += [sign] if marks & START else [found.pop() + sign]
    return found


def neighbours(pairs: list[str], known: str, **flags) -> Neighbours:
    points = np.array([[ord(sign) for sign in pair] for pair in pairs], np.int64).reshape(-1, 2)
    return Neighbours(points, np.array([ord(sign) for sign in known], np.int64), **flags)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, "▁▁ab|.>▁a|1|1|?|!|b"),
        ({"unknown_runs": True}, "▁▁ab|.>▁a|1|1|?!|b"),
        ({"unknown_joins": True}, "▁▁ab|.>▁a|1|1?!b"),
    ],
)
def test_cuts_fall_where_no_token_spans(flags, expected):
    stage = neighbours(["▁▁", "▁a", "ab", ".>", ">▁"], "▁ab.>1", **flags).stage()
    assert "|".join(pieces(stage, expected.replace("|", ""))) == expected


def test_a_model_without_merges_is_cut_everywhere():
    assert pieces(neighbours([], "ab").stage(), "abc") == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["mistral", "t5-sp"])
def test_published_models_get_words(name):
    (stage,) = compile_definition(families.case(name).definition).stages
    assert pieces(stage, "▁the▁quick▁fox") == ["▁the", "▁quick", "▁fox"]
