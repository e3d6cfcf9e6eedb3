import pytest

from gputok.definition import Pattern, Split
from gputok.errors import InputError, UnsupportedError
from gputok.patterns import check, find_spans
from support.stages import engine_pieces, oracle_pieces

# The pattern, a text, and the matches of tiktoken and of tokenizers. None: not in that dialect.
CASES = [
    (r"\p{N}{1,3}+", "7654321", ["765", "432", "1"], ["7654321"]),
    (r"a++a|a", "aa", ["a", "a"], ["a", "a"]),
    (r"(?>a|ab)c|b", "abc", ["b"], ["b"]),
    (r"a{2}?b", "aab b", ["aab"], ["aab", "b"]),
    (r"a{2,2}?b", "aab b", ["aab"], ["aab"]),
    (r"a+?+", "aaa", ["a", "a", "a"], ["aaa"]),
    (r"a{2}{2}", "aaaaa", None, ["aaaa"]),
    (r"ba{,2}", "baaab", ["baa", "b"], ["baa", "b"]),
    (r"(?U)a+|b+?", "aabb", ["a", "a", "bb"], None),
    (r"a{x|a{ 2}|]}", "a{xa{ 2}]}", ["a{x", "a{ 2}", "]}"], ["a{x", "a{ 2}", "]}"]),
    (r".$", "a\nb\n", [], ["a", "b"]),
    (r"^.", "a\nb", ["a"], ["a", "b"]),
    (r"(?m:.\n^)", "a\nb\n", ["a\n", "b\n"], ["a\n"]),
    (r"a\Z", "a\n\n", ["a"], []),
    (r"\A.|.\z", "ab\ncd", ["a", "d"], ["a", "d"]),
    (r"(?m:.)", "\n", [], ["\n"]),
    (r"(?s:.)", "\n", ["\n"], None),
    (r"\R|\N", "\r\n\x85a", ["\r\n", "\x85", "a"], ["\r\n", "\x85", "a"]),
    (r"\b.", "a² b\u200d", ["a", "²", "b"], ["a", " ", "b", "\u200d"]),
    (r"\<.|.\>", "abc <d", ["a", "c", "d"], ["<d"]),
    (r"(?i:'s)", "'ſ'S", ["'ſ", "'S"], ["'ſ", "'S"]),
    (r"(?i:'s|'t)", "'ﬆ", [], []),
    (r"(?i:st|ss)", "ﬆß", [], ["ﬆ", "ß"]),
    (r"(?i)sss", "ßs sß", [], ["ßs"]),
    (r"(?i)ß", "SSẞ", ["ẞ"], ["SS", "ẞ"]),
    (r"(?i)[ß]x", "ſSx", [], ["ſSx"]),
    (r"(?i)\p{Lu}", "aA", ["a", "A"], ["A"]),
    (r"(?i)[[^a]]", "aA1", ["1"], ["a", "A", "1"]),
    (r"(?i)[a&&A]", "aA", ["a", "A"], []),
    (r"a(?i)b|c", "aB C aC", ["aB", "C", "C"], ["aB", "aC"]),
    (r"(a(?i)b)c", "aBc aBC", ["aBc", "aBC"], ["aBc"]),
    ("(?x) a + b [ ] #c\n d", "aab d", ["aab d"], ["aab d"]),
    (r"a(?#c)+", "aa", ["aa"], ["aa"]),
    (r"[\p{L}&&[^\p{Han}]]+", "a中b", ["a", "b"], ["a", "b"]),
    (r"[[:alpha:]]", "éa", ["a"], ["é", "a"]),
    (r"[a-c--b]", "abc", ["a", "c"], ["a", "b", "c"]),
    (r"[a~~b]", "a~", ["a"], ["a", "~"]),
    (r"[]a-]|[^]a-z]", "]-b1", ["]", "-", "1"], ["]", "-", "1"]),
    (r"\pL\p{sc=Han}\p{IsL}\P{^N}", "a中b1", ["a中b1"], None),
    (r"\xe9\u{e9}\U000000e9", "ééé", ["ééé"], None),
    (r"\x9\011\0", "\t\t\0", None, ["\t\t\0"]),
    (r"\u00e9\x{1F600}\e[\b]\ \é", "é😀\x1b\b é", ["é😀\x1b\b é"], ["é😀\x1b\b é"]),
    (r"(.)\1+", "abbbc", ["bbb"], ["bbb"]),
    (r"(?<x>.)\k<x>", "abbc", ["bb"], ["bb"]),
    (r"(?<=a|bc)d.", "ad1cd2bcd3", ["d1", "d3"], ["d1", "d3"]),
]


@pytest.mark.parametrize(("source", "text", "in_tiktoken", "in_tokenizers"), CASES)
def test_each_dialect_keeps_its_quirks(source, text, in_tiktoken, in_tokenizers):
    for dialect, matches in (("tiktoken", in_tiktoken), ("tokenizers", in_tokenizers)):
        split = Split(Pattern(source, dialect), "removed", invert=True)
        if matches is None:
            with pytest.raises(UnsupportedError):
                check(split.pattern)
        else:
            expected = [match.encode() for match in matches]
            assert oracle_pieces(split, [text]) == [expected]
            assert engine_pieces(split, text) == expected


def test_a_literal_has_no_syntax():
    assert find_spans(Pattern("a.(", "literal"), "ab(a.(") == [(0, 3, False), (3, 6, True)]


def test_an_empty_match_cuts_a_gap_but_never_follows_a_match():
    spans = find_spans(Pattern("a*", "tokenizers"), "bac")
    assert spans == [(0, 0, True), (0, 1, False), (1, 2, True), (2, 3, False), (3, 3, True)]
    assert find_spans(Pattern("a*", "tokenizers"), "") == []


@pytest.mark.parametrize("dialect", ["tiktoken", "tokenizers"])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("ab(c", "group is not closed, at character 4"),
        ("ab)c", "closes no group, at character 2"),
        ("[ab", "not closed"),
        ("[]", "not closed"),
        ("a|*", "nothing to repeat, at character 2"),
        ("a\\", "ends in a backslash"),
        ("[z-a]", "range"),
        (r"[a-\d]", "range"),
        (r"\x{d800}", r"U\+D800 is not a character"),
        (r"\x{110000}", "not a character"),
        ("a\ud800", "Character 1 .* surrogate"),
    ],
)
def test_a_broken_pattern_is_an_input_error(source, message, dialect):
    with pytest.raises(InputError, match=message):
        check(Pattern(source, dialect))


@pytest.mark.parametrize("dialect", ["tiktoken", "tokenizers"])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (r"\p{Klingon}", "property 'Klingon'"),
        (r"\p{tiktoken:word}", "property"),
        (r"a\Kb", r"escape \\K"),
        (r"\X", r"escape \\X"),
        (r"(a)(?(1)b|c)", "kind of group"),
        (r"(?W)a", "flag W"),
        (r"(?:a*|b)+c", "empty text"),
        (r"(?:a|$)?b", "empty text"),
        (r"a{3,2}", "least count"),
        (r"a{1,100001}", "count over"),
        ("a{" + "9" * 5000 + "}", "count over"),
        (r"(?:(?:a{1000}){1000}){1000}", "unrolls"),
        ("(?:" * 30 + "a" + "b)+" * 30, "unrolls"),
        ("(" * 5000 + "a" + ")" * 5000, "deep"),
        ("[" * 5000 + "a" + "]" * 5000, "deep"),
        (r"\1(a)", "back-reference"),
        (r"(?<=a++)b", "look-behind"),
    ],
    ids=lambda value: value[:30],
)
def test_syntax_that_we_lack_is_refused_by_name(source, message, dialect):
    with pytest.raises(UnsupportedError, match=message):
        check(Pattern(source, dialect))


@pytest.mark.parametrize(
    ("source", "text", "matches"),
    [
        (r"\B\B.+(?=[ab])", "abaa", []),
        (r"(?=b)(?m:.*)", "ab", []),
        (r"(?i)s(?:s)", "ß", ["ß"]),
        (r"(?i)ss{1}", "ß", ["ß"]),
        (r"\xc3\xa9", "é", ["é"]),
    ],
)
def test_what_oniguruma_matches_otherwise_than_written_is_refused(source, text, matches):
    split = Split(Pattern(source, "tokenizers"), "removed", invert=True)
    assert oracle_pieces(split, [text]) == [[match.encode() for match in matches]]
    with pytest.raises(UnsupportedError):
        check(split.pattern)


def test_an_error_shows_control_characters_as_text():
    with pytest.raises(InputError) as error:
        check(Pattern("\x1b[2J(", "tiktoken"))
    assert "\x1b" not in str(error.value)
