import random

import pytest

from gputok.compiler import compile_definition
from gputok.compiler.composition import fuse
from gputok.compiler.stages import TooComplexError, compile_stage
from gputok.compiler.tables import SEAM_CUT, SEAM_UNSAFE, START
from support import oracles
from support.random_patterns import random_split, random_text
from support.stages import column_of, stage_marks


def marks_in_turn(stages, text, boundaries):
    marks = [0] * len(text.encode())
    for stage in stages:
        marks = [a | b for a, b in zip(marks, stage_marks(stage, text, boundaries), strict=True)]
        boundaries = [i for i, mark in enumerate(marks) if mark & START]
    return marks


@pytest.mark.parametrize("bytewise", [False, True])
def test_fused_stages_mark_as_the_stages_do_in_turn(bytewise):
    rng, joined = random.Random(bytewise), 0
    for _ in range(30):
        splits = [random_split(rng, "tokenizers") for _ in range(rng.choice([2, 2, 3]))]
        try:
            stages = tuple(compile_stage(split, bytewise=bytewise) for split in splits)
        except TooComplexError:
            continue
        fused = fuse(stages)
        joined += len(fused) < len(stages)
        for _ in range(30):
            left, right = random_text(rng, 12), random_text(rng, 12)
            text, middle = left + right, len(left.encode())
            whole, parted = (marks_in_turn(stages, text, hard) for hard in ([], [middle]))
            assert marks_in_turn(fused, text, []) == whole, (splits, text)
            assert marks_in_turn(fused, text, [middle]) == parted, (splits, left, right)
            if len(fused) == 1 and left and right and not bytewise:
                before, after = (column_of(fused[0], sign) // 2 for sign in (left[-1], right[0]))
                seam = fused[0].seams[before, after]
                whole[middle] |= START * (seam != SEAM_CUT)
                assert seam == SEAM_UNSAFE or whole == parted, (splits, left, right)
    assert joined > 20


@pytest.mark.parametrize(("name", "count"), [("deepseek", 1), ("smollm2", 1), ("tiny-falcon", 2)])
def test_published_pipelines_take_few_passes(name, count):
    assert len(compile_definition(oracles.case(name).definition).stages) == count
