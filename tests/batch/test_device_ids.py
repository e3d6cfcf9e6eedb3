"""Whatever takes a batch gives the same result when the ids are on a device."""

import pickle

import pytest

from support import chats
from support.devices import DEVICES
from support.loading import plain

TEXTS = ["the token", "", "naïve 東京 🙂 <|im_end|>", "a b " * 20]

pytestmark = pytest.mark.parametrize("device", DEVICES)


def on_both(device, function):
    """`function` takes a tokenizer, and the torch device for its tensors."""
    found = function(chats.tokenizer(device=device), "cuda" if device == "cuda" else "cpu")
    assert found == function(chats.tokenizer(), "cpu")


@pytest.mark.parametrize("texts", [TEXTS, [""], []], ids=["texts", "no ids", "no documents"])
def test_every_form_of_a_batch(device, texts):
    def forms(tok, target):
        def fresh():
            batch = tok.encode_batch(texts)
            assert (batch._host_ids is None) == (tok.device != "cpu")
            return batch

        sides = {"padding_side": "left", "truncation_side": "left"}
        return [
            [ids.tolist() for ids in fresh()],
            fresh().arrow().to_pylist(),
            pickle.loads(pickle.dumps(fresh())).tolist(),
            plain(fresh().torch(target)),
            plain(fresh().torch("cpu")),
            fresh().padded(0)["input_ids"].tolist(),
            plain(fresh().padded(0, device=target, max_length=9, multiple_of=4, **sides)),
            tok.decode(fresh().torch()[0]),
        ]

    on_both(device, forms)


def test_spans_and_pairs(device):
    def results(tok, target):
        pairs = tok.encode_batch(TEXTS, pairs=TEXTS[::-1], offsets="bytes")
        return [
            tok.encode_batch(TEXTS, offsets=True, eos="<|im_end|>").spans(2).tolist(),
            pairs.spans().tolist(),
            plain(pairs.padded(0, device=target, max_length=12)),
        ]

    on_both(device, results)


def test_conversations(device):
    conversations = [*chats.conversations(2, 3), chats.conversation("a <|im_end|>", "b")]
    on_both(device, lambda tok, to: plain(tok.encode_chat(conversations).padded(0, device=to)))


def test_the_tiktoken_adapter(device):
    def results(tok, _):
        encoding = tok.as_tiktoken()
        return encoding.encode_ordinary_batch(TEXTS), encoding.encode_to_numpy(TEXTS[0]).tolist()

    on_both(device, results)
