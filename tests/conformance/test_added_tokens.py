"""Added tokens and odd input: each rule as a worked case, and then random mixtures of them."""

import random

import pytest

from support import oracles, texts
from support.oracles import TiktokenCase, TokenizersCase, added_token, byte_level, tokenizer_json


def bytes_and(*added, prefix_space=False, normalizer=None):
    """Each byte is its own id, and the added tokens count from 256."""
    stages = [byte_level(prefix_space=prefix_space)]
    return TokenizersCase(tokenizer_json(stages, added, merges=[], normalizer=normalizer))


def ids(*parts):
    return [id_ for part in parts for id_ in (part.encode() if isinstance(part, str) else [part])]


T = added_token
RULES = {
    "leftmost, then longest": (
        bytes_and(T("ab"), T("abc"), T("bcde")),
        {"abcde": ids(257, "de"), "abd": ids(256, "d"), "xbcde": ids("x", 258)},
    ),
    "tokens that are not normalized go first": (
        bytes_and(T("abc", normalized=True), T("cd")),
        {"abcd": ids("ab", 257), "abc": ids(256)},
    ),
    "a special token hides tokens of its pass": (
        bytes_and(T("<qz>", special=True), T("qz")),
        {"<qz>": ids("<qz>"), "qz>": ids(257, ">")},
    ),
    "a normalized special token does too": (
        bytes_and(T("<qz>", special=True, normalized=True), T("qz", normalized=True)),
        {"<qz>": ids("<qz>")},
    ),
    "but not those of the other pass": (
        bytes_and(T("<qz>", special=True), T("qz", normalized=True)),
        {"<qz>": ids("<", 257, ">")},
    ),
    "strips take whole runs of white space": (
        bytes_and(T("<T>", lstrip=True, rstrip=True)),
        {
            "a \x85\xa0<T>\n\u3000 b": ids("a", 256, "b"),
            " \x1c<T>\u200b ": ids(" \x1c", 256, "\u200b "),
            " <T> <T> ": ids(256, 256),
        },
    ),
    "a token inside stripped space is still given": (
        bytes_and(T("<T>", rstrip=True), T(" x"), T("\t")),
        {"<T> x": ids(256, 257), "<T> \t k": ids(256, 258, " k")},
    ),
    "single_word": (
        bytes_and(T("qz", single_word=True)),
        {
            **{f"{c}qz": ids(f"{c}qz") for c in "1_中\u0301\u200d"},
            **{f"qz{c}": ids(f"qz{c}") for c in "1_中\u0301\u200d"},
            **{f"{c}qz{c}": ids(c, 256, c) for c in ("-", "²", "")},
        },
    ),
    "a blocked match still hides": (
        bytes_and(T("qz", single_word=True), T("zj")),
        {"qzj": ids("qzj")},
    ),
    "a raw token ends the word for a normalized one": (
        bytes_and(T("xx"), T("qz", single_word=True, normalized=True)),
        {"xxqzxx": ids(256, 257, 256)},
    ),
    "a prefix space for each segment": (
        bytes_and(T("<T>"), prefix_space=True),
        {"a<T>b": ids(" a", 256, " b"), "<T> b<T>": ids(256, " b", 256), "": []},
    ),
    "raw tokens are found before normalizing": (
        bytes_and(T("<T>"), T("e\u0301", normalized=True), normalizer="NFC"),
        {"<T>\u0338": ids(256, "\u0338"), "é": ids(257), "e\u0301": ids(257)},
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_rule(rule, load):
    case, expected = RULES[rule]
    documents = list(expected)
    assert case.encode(documents) == list(expected.values())
    load(case).check_both_ways(documents)


def test_token_that_was_stripped_away_is_skipped_where_tokenizers_panics(load):
    case = bytes_and(T("<T>", rstrip=True), T(" ", lstrip=True))
    assert load(case).encode(["<T>  k"]) == [ids(256, "k")]


def test_only_the_allowed_special_tokens_match(load):
    subject = load(bytes_and(T("<a>", special=True), T("<b>", special=True)))
    assert subject.encode(["<a><b>"], allowed_special={"<b>"}) == [ids("<a>", 257)]


def test_tiktoken_special_tokens_match_longest_and_hide_nothing(load):
    subject = load(TiktokenCase(oracles.ranks_of([]), ".", {"<a>": 256, "<a>b": 257}))
    assert subject.encode(["<a>b<a>"], allowed_special="all") == [[257, 256]]
    assert subject.encode(["<a>b"], allowed_special={"<a>"}) == [ids(256, "b")]


def test_surrogates_are_treated_as_in_tiktoken(load):
    load("tiny-cl100k").check(["a\ud83d\ude00b", "\ud83d", "\ude00\ud83d x", "\ud83d\ud83d\ude00"])


ALPHABET = [*"aab  <>\n_", "é", "e\u0301", "\u0338", "\xa0", "中"]


def random_case(rng):
    contents = {"".join(rng.choices(ALPHABET, k=rng.randint(1, 4))) for _ in range(6)}
    # Of two tokens with one normal form, tokenizers picks either.
    distinct = {text.replace("e\u0301", "é"): text for text in sorted(contents)}.values()
    flags = ("special", "single_word", "lstrip", "rstrip", "normalized")
    added = [T(text, **{flag: rng.random() < 0.35 for flag in flags}) for text in distinct]
    stages = [byte_level(prefix_space=rng.random() < 0.3, use_regex=rng.random() < 0.7)]
    merges = [(b" ", b" "), (b" ", b"a"), (b"\n", b" ")]
    normalizer = rng.choice([None, "NFC"])
    return TokenizersCase(tokenizer_json(stages, added, merges=merges, normalizer=normalizer))


def oracle_survives(case, text):
    try:
        case.encode([text]), case.encode([text], special=True)
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        return False
    return True


def check_random_flags(load, seeds):
    for seed in seeds:
        case = random_case(random.Random(seed))
        documents = texts.over_alphabet(seed, 50, ALPHABET + case.added * 2, longest=12)
        documents = [text for text in documents if oracle_survives(case, text)]
        assert documents
        try:
            load(case).check_both_ways(documents)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}, {case.definition.added_tokens}: {error}") from None


def test_random_flags(load, device):
    check_random_flags(load, range(12 if device == "emulator" else 100))


@pytest.mark.full
def test_many_random_flags(load, device):
    check_random_flags(load, range(1000, 1300 if device == "emulator" else 4000))
