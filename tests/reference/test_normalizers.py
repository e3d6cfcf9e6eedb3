"""The reference's normalizers against tokenizers and sentencepiece."""

from functools import partial

import pytest
import tokenizers

from gputok.definition import Pattern, Replace, SentencePieceNormalizer, UnicodeForm
from gputok.reference.normalizers import normalize, normalize_aligned
from support import data, texts
from support import normalizers as cases


def assert_same_text(name, documents):
    cases.assert_same_text(name, partial(normalize, cases.chain(name).ours), documents)


@pytest.mark.parametrize("name", cases.CHAINS)
def test_random_text(name):
    assert_same_text(name, cases.hard_texts(6, 1000))


@pytest.mark.parametrize("name", cases.TABLE_CHAINS)
def test_notable_code_points(name):
    step = 7 if name == "odd-map" else 2  # its contexts are longer
    assert_same_text(name, cases.in_contexts(name, cases.notable_points()[::step]))


@pytest.mark.full
@pytest.mark.parametrize("name", cases.TABLE_CHAINS)
def test_every_code_point(name):
    # All of them in every context would take a minute or more for each chain.
    characters = "".join(map(chr, texts.code_points()))
    assert_same_text(name, [characters[at : at + 256] for at in range(0, len(characters), 256)])
    assert_same_text(name, cases.in_contexts(name, cases.notable_points()))


@pytest.mark.full
@pytest.mark.parametrize("name", [*cases.TABLE_CHAINS, "albert", "clip", "mistral.model"])
def test_corpora(name):
    assert_same_text(name, data.mixed_sample(1_000_000))


@pytest.mark.parametrize("name", cases.TOKENIZERS_CHAINS)
def test_spans_are_the_offsets_of_tokenizers(name):
    # With no vocabulary, every character of the normalized text is one unknown token.
    oracle = tokenizers.Tokenizer(tokenizers.models.BPE({"<unk>": 0}, [], unk_token="<unk>"))
    chain = cases.chain(name)
    oracle.normalizer = chain.in_tokenizers
    for text in cases.hard_texts(7, 600):
        expected = (chain.oracle(text), oracle.encode(text).offsets)
        assert normalize_aligned(chain.ours, text) == expected, ascii(text)


def test_a_sentencepiece_rule_spans_all_that_it_matched():
    spec = SentencePieceNormalizer(cases.charsmap(rule_name="nmt_nfkc"))
    spans = [(1, 1), (1, 3), (3, 4), (5, 6), (5, 6)]
    assert normalize_aligned([spec], " Ａ\u0301  ﬁ ") == ("▁Á▁fi", spans)


@pytest.mark.parametrize("source", ["a*", r"(a)\1", r"\b", "$"])
def test_patterns_that_only_the_reference_replaces(source):
    oracle = tokenizers.normalizers.Replace(tokenizers.Regex(source), "<>")
    for text in texts.over_alphabet(8, 200, "ab \n", longest=8):
        replaced = normalize([Replace(Pattern(source, "tokenizers"), "<>")], text)
        assert replaced == oracle.normalize_str(text), ascii(text)


def test_the_forms_know_only_unicode_9():
    assert normalize([UnicodeForm("NFC")], "q\u0301\u08d3") == "q\u0301\u08d3"
    assert normalize([UnicodeForm("NFKC")], "\u32ff\u32fe") == "\u32ff\u30f2"
