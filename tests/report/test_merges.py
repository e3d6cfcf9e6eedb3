"""Merge steps, and vocabularies that are cut after their earliest merges."""

import json

import pytest

import gputok
from support import families, oracles, texts

DOCUMENTS = [text for text in texts.nasty_texts(5, 60) if text]
MERGES = [(b"l", b"o"), (b"e", b"r"), (b"lo", b"w"), (b"low", b"er")]
QUICK = (
    *("tiny-o200k", "tiny-added", "tiny-llama", "tiny-fused", "tiny-clip", "tiny-affixes"),
    *("tiny-bert", "tiny-words", "tiny-t5", "tiny-sp-pairs", "tiny-sp-unigram"),
)


def inspected(case, **arguments):
    return gputok.inspect(gputok.load(case.definition, device="cpu"), **arguments).tokenizers[0]


def steps(piece):
    return [(merge.rank, merge.position, merge.token.text) for merge in piece.merges]


def count(case):
    return sum(map(len, case.encode(DOCUMENTS)))


def test_steps_of_a_merge_list():
    case = oracles.TokenizersCase(oracles.tokenizer_json(merges=MERGES))
    first, second = inspected(case, text="lower erlolo").pieces
    assert [symbol.text for symbol in first.symbols] == list("lower")
    assert steps(first) == [(0, 0, "lo"), (1, 2, "er"), (2, 0, "low"), (3, 0, "lower")]
    assert steps(second) == [(0, 3, "lo"), (0, 4, "lo"), (1, 1, "er")]


def test_steps_of_a_rank_file_and_a_piece_taken_whole():
    ranks = oracles.ranks_of(MERGES) | {b"xyz": 260}
    case = oracles.TiktokenCase(ranks, oracles.CL100K, {})
    merged, _, whole = inspected(case, text="low\nxyz").pieces
    assert steps(merged) == [(256, 0, "lo"), (258, 0, "low")]
    assert ([token.id for token in whole.tokens], whole.symbols, whole.merges) == ([260], [], [])


def test_steps_over_characters():
    vocab = {token: id_ for id_, token in enumerate(["<unk>", "▁", "é", "t", "ét", "▁ét"])}
    model = {"type": "BPE", "vocab": vocab, "merges": [["é", "t"], ["▁", "ét"]]}
    content = families.tokenizer_json(model, [families.metaspace()], (), families.metaspace())
    (piece,) = inspected(families.FamilyCase(content), text="été").pieces
    assert [symbol.text for symbol in piece.symbols] == [" ", "é", "t", "é"]
    assert steps(piece) == [(0, 1, "ét"), (1, 0, " ét")]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
        for name in (*oracles.SYNTHETIC, *families.SYNTHETIC)
    ],
)
def test_every_tokenizer_gives_a_report_that_agrees_with_its_oracle(name):
    case = (oracles if name in oracles.SYNTHETIC else families).case(name)
    text = "the quick <T> tokenizers of 2024: é東京 aaaaaaa"
    report = gputok.inspect(
        gputok.load(case.definition, device="cpu"), text=text, corpora={"c": [text]}, sizes=()
    )
    found = report.tokenizers[0]
    assert [token.id for piece in found.pieces for token in piece.tokens] == case.encode([text])[0]
    assert any(piece.symbols for piece in found.pieces) == ("BPE" in found.family)
    for piece in filter(lambda piece: piece.symbols, found.pieces):
        symbols = list(piece.symbols)
        for merge in piece.merges:
            symbols[merge.position : merge.position + 2] = [merge.token]
        assert symbols == piece.tokens
    assert found.family in str(report) and found.family in report.to_html()

    # No token that the oracle gives may be called unreachable.
    unreachable = {id_ for tokens in inspected(case).unreachable.values() for id_ in tokens.ids}
    given = {id_ for row in case.encode(texts.nasty_texts(0, 200)) for id_ in row}
    assert unreachable & given == set()


@pytest.mark.parametrize("kept", [0, 44, 300])
def test_the_curve_equals_oracles_with_fewer_merges(kept):
    merges = oracles.small_merges()

    def listed(merges):
        return oracles.TokenizersCase(oracles.tokenizer_json(merges=merges))

    def ranked(merges):
        return oracles.TiktokenCase(oracles.ranks_of(merges), oracles.CL100K, {})

    size = len(oracles.ranks_of(merges[:kept]))
    for make in (listed, ranked):
        curve = inspected(make(merges), corpora={"c": DOCUMENTS}, sizes=[size]).corpora[0].curve
        assert [(point.size, point.tokens) for point in curve] == [
            (size, count(make(merges[:kept]))),
            (len(oracles.ranks_of(merges)), count(make(merges))),
        ]
        assert curve[0].bytes_per_token == len("".join(DOCUMENTS).encode()) / curve[0].tokens


def test_the_curve_of_listed_character_merges():
    case = families.case("tiny-gemma")
    content = json.loads(case.json)
    made = list(dict.fromkeys(left + right for left, right in content["model"]["merges"]))
    gone = set(made[-150:])
    content["model"]["merges"] = [
        [a, b] for a, b in content["model"]["merges"] if gone.isdisjoint([a, b, a + b])
    ]
    size = case.oracle.get_vocab_size() - 150
    point = inspected(case, corpora={"c": DOCUMENTS}, sizes=[size]).corpora[0].curve[0]
    assert (point.size, point.tokens) == (size, count(families.FamilyCase(content)))
    assert point.tokens > count(case)


def test_the_curve_of_sentencepiece_equals_a_shorter_training():
    large, small = (
        families.trained_sentencepiece(model_type="bpe", vocab_size=size, byte_fallback=True)
        for size in (700, 560)
    )
    point = inspected(large, corpora={"c": DOCUMENTS}, sizes=[560]).corpora[0].curve[0]
    assert (point.size, point.tokens) == (len(small.oracle), count(small))
    assert point.tokens > count(large)


def test_which_sizes_a_curve_has():
    def sizes(case, **arguments):
        return [p.size for p in inspected(case, corpora={"c": ["a"]}, **arguments).corpora[0].curve]

    pairs = oracles.case("tiny-gpt2")
    whole = pairs.oracle.get_vocab_size()
    assert sizes(pairs) == [512, whole]
    assert sizes(pairs, sizes=[400, whole, 300, 400]) == [300, 400, whole]
    assert sizes(pairs, sizes=()) == sizes(families.case("tiny-t5")) == []
    with pytest.warns(gputok.GputokWarning, match="between 257 and .* leaves out 256, 5000"):
        assert sizes(pairs, sizes=[256, 257, 5000]) == [257, whole]
