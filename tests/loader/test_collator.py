"""Keeping one's own DataLoader, or `datasets.map`."""

import os

import pytest
import torch

import gputok
from gputok import Collator, InputError
from support.loading import (
    BOS,
    EOS,
    PAD,
    byte_definition,
    byte_tokenizer,
    documents,
    everything,
    plain,
)

A, B, C = b"abc"


def test_a_batch():
    collate = Collator(
        byte_tokenizer(), bos=BOS, eos=EOS, pad=PAD, max_length=4, labels=True, padding_side="left"
    )
    batch = collate([{"text": "abc", "n": 5, "url": None}, {"text": b"c", "n": 6, "url": "x"}])
    assert batch["input_ids"].tolist() == [[BOS, A, B, EOS], [PAD, BOS, C, EOS]]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 1], [0, 1, 1, 1]]
    assert batch["labels"].tolist() == [[-100, A, B, EOS], [-100, -100, C, EOS]]
    assert (batch["n"].tolist(), batch["url"]) == ([5, 6], [None, "x"])
    assert list(Collator(byte_tokenizer())(["a", ""])) == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("texts", [["é", "", "ab"], ["", ""]])
def test_raw_bytes_give_the_same_batch(texts):
    collate = Collator(byte_tokenizer(), multiple_of=4)
    assert plain(collate.encode(collate.raw(texts), "cpu")) == plain(collate(texts))


def test_bad_input():
    collate = Collator(byte_tokenizer())
    with pytest.raises(
        InputError, match=r"Example 1: there is no field 'text'. The fields are 'x'"
    ):
        collate([{"text": "a"}, {"x": "b"}])
    with pytest.raises(InputError, match="Document 1 is null"):
        collate(["a", None])
    with pytest.raises(InputError, match="one string"):
        collate("abc")
    past_the_end = {"text": (torch.zeros(2, dtype=torch.uint8), torch.tensor([0, 9]))}
    for raw in ["a"], {"text": ["a", "b"]}, collate(["a"]), past_the_end:
        with pytest.raises(InputError, match=r"collate_fn=collator\.raw"):
            collate.encode(raw, "cpu")
    with pytest.raises(InputError, match="max_length must be"):
        Collator(byte_tokenizer(), max_length=0)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_need_no_environment_variables(start, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("GPUTOK_", "TOKENIZERS_"))]:
        monkeypatch.delenv(name)
    texts = documents("a", 40)
    collate = Collator(gputok.load(byte_definition()), eos=EOS)
    collate(texts * 500)  # large enough to start the parent's threads
    batches = torch.utils.data.DataLoader(
        texts, 10, collate_fn=collate, num_workers=1 + (start == "fork"),
        multiprocessing_context=start, timeout=120,
    )  # fmt: skip
    assert everything(batches) == everything(collate(texts[n : n + 10]) for n in range(0, 40, 10))


def test_datasets_map_runs_in_processes_and_finds_its_cache(tmp_path):
    datasets = pytest.importorskip("datasets")
    texts = documents("a", 40)
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path)
    dataset = datasets.load_from_disk(str(tmp_path))

    def mapped(tok):
        def encode(batch):
            return {"ids": tok.encode_batch(batch["text"]).tolist(), "by": [os.getpid()] * 20}

        return dataset.map(encode, batched=True, num_proc=2)

    tok = gputok.load(byte_definition())
    first = mapped(tok)
    assert list(first["ids"]) == [[*text.encode()] for text in texts]
    assert os.getpid() not in list(first["by"])
    assert tok.decode(tok.encode("use changes nothing")) == "use changes nothing"
    for again in mapped(tok), mapped(gputok.load(byte_definition())):
        assert (again._fingerprint, list(again["by"])) == (first._fingerprint, list(first["by"]))
    assert mapped(tok.with_tokens(["a1"]))._fingerprint != first._fingerprint
