"""Decoding, pairs and token look-up for the models over characters."""

import random

import numpy as np
import pytest

import gputok
from gputok.reference import Reference
from support import families, oracles, texts

NAMES = (*families.SYNTHETIC, "bert", "t5", "mistral")


def load(name, device="cpu"):
    return gputok.load(families.case(name).definition, device=device)


@pytest.mark.parametrize("name", NAMES)
def test_encoded_text_decodes_as_in_the_oracle(name):
    case, tok = families.case(name), load(name)
    unknown_id = case.definition.model.unknown_id
    compared = 0
    for ids in case.encode(["a" + text + "a" for text in texts.nasty_texts(5, 200, longest=8)]):
        expected = case.decode(ids)
        if isinstance(case, families.SentencePieceCase):
            if unknown_id in ids:  # which sentencepiece shows as a sign of its own
                continue
            # It leaves the dummy space on the text if that comes last.
            expected = expected.removesuffix(" ") if name == "tiny-sp-suffix" else expected
        assert tok.decode(ids) == expected
        compared += 1
    assert compared > 40


@pytest.mark.parametrize("name", NAMES)
def test_any_ids_decode_as_in_the_reference(name):
    definition, tok = families.case(name).definition, load(name)
    reference = Reference(definition)
    special = list(tok.special_tokens.values())
    chance = random.Random(0)
    for _ in range(200):
        ids = [
            chance.choice(special) if chance.random() < 0.3 else chance.randrange(tok.vocab_size)
            for _ in range(chance.randrange(6))
        ]
        assert tok.decode_bytes(ids) == reference.decode_bytes(ids)
        plain = reference.decode_bytes([id_ for id_ in ids if id_ not in special])
        assert tok.decode_bytes(np.array(ids, np.int32), skip_special_tokens=True) == plain
    with pytest.raises(gputok.InputError, match="position 1"):
        tok.decode([0, tok.vocab_size])


def test_decoding_loses_nothing_where_tokenizers_does():
    case, tok = families.case("tiny-llama"), load("tiny-llama")
    ids = tok.encode("€€")[:-1]
    assert case.decode(ids) == "\ufffd" * 5
    assert tok.decode(ids) == "€\ufffd"
    assert tok.decode(tok.encode("  two\tspaces 😀")) == "  two\tspaces 😀"


def test_tokens_are_real_text():
    tok, oracle = load("mistral"), families.case("mistral").oracle
    assert tok.token_to_id(" the") == tok.token_to_id("▁the") == oracle.piece_to_id("▁the")
    assert tok.token_to_id("a") == oracle.piece_to_id("a")
    assert tok.token_to_id("\n") == oracle.piece_to_id("<0x0A>")
    assert tok.id_to_bytes(oracle.piece_to_id("▁the")) == b" the"
    assert (tok.bos_id, tok.eos_id, tok.pad_id) == (1, 2, None)
    bert = load("bert")
    assert bert.id_to_bytes(bert.token_to_id("##ing")) == b"##ing"


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", ["tiny-bert", "tiny-llama", "bert", "t5", "roberta"])
def test_pairs_and_type_ids(name, special, device):
    case = oracles.case(name) if name == "roberta" else families.case(name)
    tok = gputok.load(case.definition, device="cpu" if name == "roberta" else device)
    first, second = texts.nasty_texts(6, 30), texts.nasty_texts(7, 30)
    batch = tok.encode_batch(first, pairs=second, add_special_tokens=special)
    assert batch.backend == tok.device
    pairs = list(zip(first, second, strict=True))
    expected = case.oracle.encode_batch(pairs, add_special_tokens=special)
    assert batch.tolist() == [encoding.ids for encoding in expected]
    assert batch.type_ids.tolist() == [encoding.type_ids for encoding in expected]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("most", [8, 33, 34, 1000])
def test_padded_pairs_are_truncated_as_in_tokenizers(most, side):
    import tokenizers

    oracle = tokenizers.Tokenizer.from_str(families.case("tiny-bert").json)
    oracle.enable_truncation(most, direction=side)
    oracle.enable_padding(direction=side, pad_id=7)
    first, second = texts.nasty_texts(8, 200), texts.nasty_texts(9, 200)
    batch = load("tiny-bert").encode_batch(first, pairs=second, add_special_tokens=True)
    rows = batch.padded(7, max_length=most, padding_side=side, truncation_side=side)
    expected = oracle.encode_batch(list(zip(first, second, strict=True)))
    assert rows["input_ids"].tolist() == [encoding.ids for encoding in expected]
    assert rows["token_type_ids"].tolist() == [encoding.type_ids for encoding in expected]
    assert rows["attention_mask"].tolist() == [encoding.attention_mask for encoding in expected]


def test_pairs_take_markers_and_need_equal_counts():
    tok = load("tiny-bert")
    batch = tok.encode_batch(["the"], pairs=[""], bos=1, eos=2)
    assert batch.tolist() == [[1, *tok.encode("the"), 2]]
    assert batch.type_ids.tolist() == [[0, 0, 1]]
    assert tok.encode_batch([], pairs=[]).tolist() == []
    with pytest.raises(gputok.InputError, match="pairs needs 2 texts"):
        tok.encode_batch(["a", "b"], pairs=["c"])
