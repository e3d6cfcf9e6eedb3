"""The model: random merge tables, and the cases in which a shortcut would give other ids."""

import random

import pytest

from support import oracles, texts
from support.oracles import TiktokenCase, TokenizersCase, added_token, byte_level, tokenizer_json

ONE_PIECE = [byte_level(use_regex=False)]
A, B = ord("a"), ord("b")


def random_merges(rng, alphabet):
    """Merges in any order: before their own parts, twice, or as several ways to one token."""
    tokens = [bytes([byte]) for byte in sorted(set(alphabet.encode()))]
    merges = []
    for _ in range(rng.randint(1, 60)):
        left, right = (rng.choice(tokens[: rng.randint(1, len(tokens))]) for _ in range(2))
        if len(left + right) <= 40:
            merges.append((left, right))
            tokens.append(left + right)
    if rng.random() < 0.6:
        rng.shuffle(merges)
    return merges, tokens


def check_random_tables(load, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        alphabet = rng.choice(["a", "ab", "abc", "aé", "a中"])
        merges, tokens = random_merges(rng, alphabet)
        documents = [
            *(token.decode(errors="ignore") for token in tokens),
            *texts.token_joins(seed, 30, tokens),
            *texts.over_alphabet(seed, 10, [*alphabet, *alphabet, "x", "y"]),
            *texts.over_alphabet(seed, 2, alphabet, longest=rng.choice([100, 1500])),
        ]
        if seed % 2:
            ranks = list(oracles.ranks_of(merges))
            if rng.random() < 0.5:
                rng.shuffle(ranks)
            case = TiktokenCase({token: rank for rank, token in enumerate(ranks)}, r"[\s\S]+")
        else:
            content = tokenizer_json(
                ONE_PIECE,
                merges=merges,
                without=b"xy",
                extra_tokens=["<unk>"],
                ignore_merges=rng.random() < 0.5,
                unk_token=rng.choice([None, "<unk>", "a"]),
                fuse_unk=rng.random() < 0.5,
            )
            case = TokenizersCase(content)
        try:
            load(case).check(documents)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from None


def test_random_merge_tables(load, device):
    check_random_tables(load, range(12 if device == "emulator" else 60))


@pytest.mark.full
def test_many_random_merge_tables(load, device):
    check_random_tables(load, range(1000, 1300 if device == "emulator" else 4000))


def test_one_occurrence_merges_at_a_time(load):
    case = TiktokenCase(oracles.ranks_of([(b"ab", b"a"), (b"a", b"b")]), ".+")
    assert load(case).encode(["abab"]) == case.encode(["abab"]) == [[256, B]]


def test_whole_piece_is_looked_up_only_with_ignore_merges(load):
    for ignore_merges, expected in ((True, [256]), (False, [A, B])):
        content = tokenizer_json(merges=[], extra_tokens=["ab"], ignore_merges=ignore_merges)
        assert load(TokenizersCase(content)).encode(["ab", "abb"]) == [expected, [A, B, B]]


def test_token_spelled_as_plain_text_is_never_given(load):
    case = TokenizersCase(tokenizer_json(merges=[], extra_tokens=["中"], ignore_merges=True))
    assert load(case).encode(["中"]) == case.encode(["中"]) == [list("中".encode())]


def test_missing_bytes_are_dropped_before_merging(load):
    case = TokenizersCase(tokenizer_json(merges=[(b"!", b"!")], without=b"\x04"))
    assert load(case).encode(["!\x04!", "\x04"]) == case.encode(["!\x04!", "\x04"]) == [[255], []]


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_text_cannot_merge_its_way_to_a_special_id(ignore_merges, load):
    content = tokenizer_json(
        ONE_PIECE,
        [added_token("ab", special=True)],
        merges=[(b"a", b"b"), (b"b", b"b")],
        ignore_merges=ignore_merges,
    )
    subject = load(TokenizersCase(content))
    assert subject.encode(["ab", "abb"]) == [[A, B], [A, 257]]
    assert subject.encode(["abb"], allowed_special="all") == [[256, B]]


def test_text_cannot_spell_a_special_rank(load):
    case = TiktokenCase(oracles.ranks_of([(b"a", b"b")]), ".+", {"ab": 256})
    assert load(case).encode(["ab", "aab"]) == [[A, B], [A, A, B]]


def test_unknown_token_and_single_byte_may_be_special(load):
    added = [added_token("<unk>", special=True), added_token("a", special=True)]
    content = tokenizer_json(
        ONE_PIECE, added, merges=[], without=b"x", extra_tokens=["<unk>"], unk_token="<unk>"
    )
    case = TokenizersCase(content)
    assert load(case).encode(["ax"]) == case.encode(["ax"]) == [[A, 255]]
