from random import Random

import pytest
from tiktoken_ext import openai_public
from tokenizers import pre_tokenizers

from gputok.definition import ByteLevel, Digits, Pattern, Punctuation, Split
from gputok.patterns import BYTE_STAND_INS, NAMED_PATTERNS, as_split
from support.random_patterns import BEHAVIORS, random_text
from support.stages import engine_pieces, oracle_pieces

TEXTS = [random_text(Random(seed), 16) for seed in range(300)]


@pytest.mark.parametrize("name", ["cl100k", "o200k"])
def test_a_named_pattern_is_tiktokens_own(name, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: {})
    assert NAMED_PATTERNS[name] == getattr(openai_public, f"{name}_base")()["pat_str"]


def test_gpt2s_pattern_splits_as_tiktokens_spelling_of_it_does():
    ours = Split(Pattern(NAMED_PATTERNS["gpt2"], "tiktoken"), "removed", invert=True)
    theirs = Split(Pattern(openai_public.r50k_pat_str, "tiktoken"), "removed", invert=True)
    assert [engine_pieces(ours, text) for text in TEXTS] == oracle_pieces(theirs, TEXTS)


@pytest.mark.parametrize(
    ("stage", "oracle"),
    [
        *((Digits(each), pre_tokenizers.Digits(each)) for each in (False, True)),
        *((Punctuation(behavior), pre_tokenizers.Punctuation(behavior)) for behavior in BEHAVIORS),
    ],
)
def test_a_fixed_stage_cuts_as_its_split_does(stage, oracle):
    for text in [*TEXTS, "..a--'1.2²٣_"]:
        expected = [piece.encode() for piece, _ in oracle.pre_tokenize_str(text)]
        assert engine_pieces(as_split(stage), text) == expected


def test_byte_level_is_a_pattern_and_then_stand_ins():
    assert as_split(ByteLevel(use_regex=False)) is None
    oracle = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert sorted(BYTE_STAND_INS) == sorted(oracle.alphabet())
    every_byte = "".join(map(chr, [*range(0x800), *range(0x800, 0xD800, 0x800)]))
    every_byte += "".join(map(chr, range(0xE000, 0x110000, 0x1000)))
    for text in [*TEXTS, every_byte]:
        pieces = engine_pieces(as_split(ByteLevel()), text)
        mapped = ["".join(BYTE_STAND_INS[byte] for byte in piece) for piece in pieces]
        assert mapped == [piece for piece, _ in oracle.pre_tokenize_str(text)]
