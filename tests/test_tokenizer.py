import copy
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch

import gputok
from support import oracles

END = "<|endoftext|>"
RANKED = oracles.case("tiny-cl100k")
TEMPLATED = oracles.case("tiny-added")


@pytest.fixture(params=["cpu", "reference"])
def tok(request):
    return gputok.load(RANKED.definition, device=request.param)


def test_special_text_is_plain_unless_allowed(tok):
    text = f"a{END}b<|x|>"
    oracle = RANKED.oracle
    assert tok.encode(text) == oracle.encode_ordinary(text)
    assert tok.encode(text, allowed_special="all") == oracle.encode(text, allowed_special="all")
    some = oracle.encode(text, allowed_special={END}, disallowed_special=())
    for allowed in ({END}, [END], (END,), frozenset([END]), {END: 1}.keys()):
        assert tok.encode(text, allowed_special=allowed) == some
    assert tok.encode(text.encode(), allowed_special={END}) == some


def test_surrogates_are_treated_as_in_tiktoken(tok):
    for text in ("a\ud83d\ude00b", "\ud83d", "\ude00\ud83d x", "😀\ud83d😀"):
        assert tok.encode(text) == RANKED.oracle.encode_ordinary(text)


def test_bos_and_eos_go_outside_the_template():
    tok = gputok.load(TEMPLATED.definition)
    end = tok.token_to_id(END)
    expected = [[5, *ids, end] for ids in TEMPLATED.encode(["hi", ""], special=True)]
    options = {"add_special_tokens": True, "bos": np.int64(5), "eos": END}
    assert tok.encode_batch(["hi", ""], **options).tolist() == expected
    assert tok.count(["hi", ""], **options).tolist() == [len(ids) for ids in expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allowed_special": END}, 'must be "all" or a set'),
        ({"allowed_special": [1]}, 'must be "all" or a set'),
        ({"allowed_special": {"<eot>"}}, r"'<eot>', which is not a special token.*endoftext"),
        ({"eos": "<eot>"}, r"eos='<eot>' names no token.*endoftext"),
        ({"bos": 10**6}, "bos=1000000 names no token"),
        ({"bos": -1}, "bos=-1 names no token"),
        ({"eos": 1.5}, "a token or an id, not float"),
        ({"errors": "ignore"}, "errors must be"),
    ],
)
def test_bad_options_are_named(tok, options, message):
    with pytest.raises(gputok.InputError, match=message):
        tok.encode_batch(["a"], **options)


@pytest.mark.parametrize("options", [{"device": "tpu"}, {"verify": True}, {"threads": 0}])
def test_bad_settings_are_named(options):
    with pytest.raises(gputok.InputError, match=f"{next(iter(options))} must be"):
        gputok.load(RANKED.definition, **options)


def test_encode_refuses_a_batch(tok):
    with pytest.raises(gputok.InputError, match="encode_batch"):
        tok.encode(["a"])


def test_ids_decode_from_any_container(tok):
    ids = tok.encode(f"héllo {END}", allowed_special="all")
    arrays = [np.array(ids, kind) for kind in (np.int32, np.uint16, np.uint64)]
    strided = np.repeat(np.array(ids, np.int32), 2)[::2]
    containers = [ids, tuple(ids), iter(ids), list(strided), torch.tensor(ids), pa.array(ids)]
    assert {tok.decode(held) for held in [*arrays, strided, *containers]} == {f"héllo {END}"}
    assert tok.decode(ids, skip_special_tokens=True) == "héllo "
    assert tok.decode_batch(torch.tensor([ids, ids])) == [f"héllo {END}"] * 2
    assert tok.decode_batch(tok.encode_batch(["a", "", "中"])) == ["a", "", "中"]
    assert (tok.decode([]), tok.decode([0xE4]), tok.decode_bytes([0xE4])) == ("", "�", b"\xe4")


def test_an_id_without_a_token_is_named_with_its_place(tok):
    hole = tok.special_tokens[END] + 1
    for bad in (-1, hole, tok.vocab_size, 2**40, 2**70):
        with pytest.raises(gputok.InputError, match=f"Document 1: id {bad} at position 2"):
            tok.decode_batch([[1], [1, 2, bad]])
        with pytest.raises(gputok.InputError, match=f"id {bad} is not in"):
            tok.id_to_bytes(bad)
    for bad, message in ((5, "flat"), ("abc", "flat"), ([[1]], "position 0"), ([1, 2.0], "float")):
        with pytest.raises(gputok.InputError, match=message):
            tok.decode(bad)


def test_the_vocabulary_is_in_real_text(tok):
    assert tok.token_to_id(" the") == tok.token_to_id(b" the") == RANKED.ranks[b" the"]
    assert tok.id_to_bytes(RANKED.ranks[b" the"]) == b" the"
    assert tok.token_to_id("Ġthe") is None
    assert tok.special_tokens == RANKED.special_tokens
    assert tok.vocab_size == max(RANKED.special_tokens.values()) + 1


def test_with_tokens_appends(tok):
    more = tok.with_tokens(["<new>"])
    assert more.encode("a<new>") == [*tok.encode("a"), tok.vocab_size]
    assert tok.token_to_id("<new>") is None
    assert more.fingerprint != tok.fingerprint == tok.to("auto").fingerprint


def test_it_always_pickles_to_the_same_bytes(tok):
    before = pickle.dumps(tok)
    ids = tok.encode("some text")
    assert tok.decode(ids) == "some text"
    again = pickle.loads(before)
    assert pickle.dumps(tok) == pickle.dumps(again) == pickle.dumps(copy.copy(tok)) == before
    assert again.encode_batch(["some text"]).backend == tok.device
    assert again.encode("some text") == ids


def test_loading_and_encoding_import_nothing_heavy(tok, tmp_path):
    tok.save(tmp_path / "t.json")
    script = (
        "import sys, gputok; tok = gputok.load(sys.argv[1]); tok.decode(tok.encode('a'));"
        "print(tok.encode_batch(['a']).backend, {'torch', 'pyarrow', 'cupy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "t.json"], capture_output=True)
    assert done.stdout == b"cpu set()\n", done.stderr


def test_every_exported_name_exists():
    assert [name for name in gputok.__all__ if not hasattr(gputok, name)] == []
