"""Decoding, which is the same code on every device."""

import random

import pytest

import gputok
from support import oracles, texts
from support.oracles import TokenizersCase, added_token, tokenizer_json


def load_for_decoding(case):
    return gputok.load(case.definition, device="reference")


@pytest.mark.parametrize("name", oracles.PUBLISHED)
def test_random_ids_decode_as_in_the_oracle(name):
    case = oracles.case(name)
    tok = load_for_decoding(case)
    added = [token.id for token in case.definition.added_tokens]
    ids = [id_ for id_, token in enumerate(case.definition.model.tokens) if token] + added
    rng = random.Random(0)
    # Short runs cut characters in two, and the last run has every id.
    for run in [*(rng.choices(ids, k=rng.randint(0, 6)) for _ in range(200)), added, ids]:
        same = tok.decode(run) == case.decode(run)
        assert same, run[:10]


@pytest.mark.parametrize("name", ["tiny-gpt2", "tiny-o200k", "tiny-falcon"])
def test_text_comes_back(name, load):
    subject = load(name)
    documents = texts.nasty_texts(8, 50, subject.case.added)
    encoded = subject.encode(documents, allowed_special="all")
    assert [subject.tok.decode(ids) for ids in encoded] == documents


def test_added_token_decodes_to_its_own_text_where_tokenizers_damages_it():
    case = TokenizersCase(tokenizer_json(added=map(added_token, ["<café>", "<中é>"]), merges=[]))
    assert case.decode([256, 257]) == "<caf\ufffd><中é>"
    assert load_for_decoding(case).decode([256, 257]) == "<café><中é>"


def test_special_tokens_can_be_left_out():
    added = [added_token("<s>", special=True), added_token("<plain>")]
    tok = load_for_decoding(TokenizersCase(tokenizer_json(added=added, merges=[])))
    assert tok.decode([256, 97, 257], skip_special_tokens=True) == "a<plain>"


def test_id_without_a_token_is_refused():
    case = oracles.case("tiny-cl100k")
    for id_ in (case.definition.vocab_size - 2, case.definition.vocab_size, -1):
        with pytest.raises(gputok.InputError, match=str(id_)):
            load_for_decoding(case).decode([97, id_])
