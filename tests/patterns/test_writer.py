from random import Random

import pytest

from gputok.definition import Pattern, Split
from gputok.errors import UnsupportedError
from gputok.patterns import NAMED_PATTERNS, translate
from support.random_patterns import random_pattern, random_text
from support.stages import oracle_pieces

OTHER = {"tiktoken": "tokenizers", "tokenizers": "tiktoken", "literal": "tiktoken"}


def matches(pattern, texts):
    return oracle_pieces(Split(pattern, "removed", invert=True), texts)


@pytest.mark.parametrize("dialect", ["tiktoken", "tokenizers"])
@pytest.mark.parametrize("name", ["gpt2", "o200k", "llama3", "qwen2"])
def test_most_published_patterns_do_not_change(name, dialect):
    source = NAMED_PATTERNS[name]
    assert translate(Pattern(source, dialect), OTHER[dialect]) == Pattern(source, OTHER[dialect])


def test_cl100k_changes_only_where_it_must():
    source = NAMED_PATTERNS["cl100k"]
    expected = source.replace("{1,3}+", "{1,3}").replace("$", r"\z")
    assert translate(Pattern(source, "tiktoken"), "tokenizers").source == expected


@pytest.mark.parametrize(
    ("source", "dialect", "expected"),
    [
        (r"\p{N}{1,3}+1", "tiktoken", r"(?>\p{N}{1,3})1"),
        (r"\p{N}{1,3}+", "tokenizers", r"(?:\p{N}{1,3})+"),
        (r"^\s+", "tiktoken", r"\A\s+"),
        (r"\s+$", "tokenizers", r"\s+(?![^\n])"),
        (r"[[:alpha:]]+", "tiktoken", "[A-Za-z]+"),
        (r"(?i:st)", "tiktoken", r"[Ss\x{17f}][Tt]"),
        (r"\w+", "tokenizers", r"[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}²³¹¼½¾]+"),
        (r"[^\w\s]", "tokenizers", r"[^\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\s]"),
        (r"(?P<n>a)b", "tiktoken", "ab"),
        (r"(a|b)\1$", "tiktoken", r"(?<g1>(?:a|b))\k<g1>\z"),
        ("a.b\n[", "literal", r"a\.b\n\["),
    ],
)
def test_the_parts_that_differ_are_respelled(source, dialect, expected):
    pattern = Pattern(source, dialect)
    translated = translate(pattern, OTHER[dialect])
    assert translated.source == expected
    texts = ["12341 1234", " a \n b ", "éab²\u200d", "STſtﬆ", "aa\nbb", "a.b\n[", "ab"]
    assert matches(translated, texts) == matches(pattern, texts)
    assert any(matches(pattern, texts))


def test_a_regex_becomes_a_literal_only_if_it_is_one():
    assert translate(Pattern(r"a\.\n", "tiktoken"), "literal") == Pattern("a.\n", "literal")
    with pytest.raises(UnsupportedError, match="not a literal"):
        translate(Pattern("a.", "tiktoken"), "literal")


@pytest.mark.parametrize(
    ("source", "dialect", "message"),
    [
        ("a*", "tokenizers", "empty text"),
        ("(?<=^|a)b", "tokenizers", "look-behind"),
        (r"(?=b).+", "tiktoken", r"test and then \.\*"),
    ],
)
def test_what_the_other_library_would_get_wrong_is_refused(source, dialect, message):
    with pytest.raises(UnsupportedError, match=message):
        translate(Pattern(source, dialect), OTHER[dialect])


@pytest.mark.parametrize("dialect", ["tiktoken", "tokenizers"])
@pytest.mark.parametrize("count", [60, pytest.param(500, marks=pytest.mark.full)])
def test_the_real_engines_agree_on_a_random_pattern_and_its_translation(dialect, count):
    random = Random(count)
    refused = 0
    for _ in range(count):
        pattern = random_pattern(random, dialect)
        texts = [random_text(random) for _ in range(30)]
        try:
            translated = translate(pattern, OTHER[dialect])
        except UnsupportedError:
            refused += 1
            continue
        assert matches(translated, texts) == matches(pattern, texts), pattern
    assert refused < count / 20
