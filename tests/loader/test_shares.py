"""Shuffling, mixing, and sharing among ranks."""

import gzip
import json
import os
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gputok
from gputok import InputError
from gputok.loader import shares, sources
from support.loading import (
    EOS,
    byte_tokenizer,
    documents,
    everything,
    loader,
    segments,
    whole_texts,
    write,
)


@pytest.fixture
def three_files(tmp_path):
    """Of three sizes and three kinds. The compressed one cannot be cut."""
    texts = documents("a", 300), documents("b", 500), documents("c", 90)
    folder = tmp_path / "data"
    folder.mkdir()
    write(folder / "a.jsonl", texts[0])
    lines = write(tmp_path / "b.jsonl", texts[1]).read_bytes()
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(lines))
    pq.write_table(pa.table({"text": texts[2]}), folder / "c.parquet", row_group_size=20)
    return folder, [text for part in texts for text in part]


def test_each_epoch_has_every_document_in_a_new_seeded_order(three_files):
    folder, texts = three_files
    found = whole_texts(loader(folder, epochs=2, shuffle_size=6000))
    first, second = found[: len(texts)], found[len(texts) :]
    assert sorted(first) == sorted(second) == sorted(texts)
    assert texts != first != second
    assert found == whole_texts(loader(folder, epochs=2, shuffle_size=6000))
    assert first != whole_texts(loader(folder, epochs=1, shuffle_size=6000, seed=1))
    assert whole_texts(loader(folder, epochs=1, shuffle=False, shuffle_size=6000)) == texts


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_how_much_is_read_or_encoded_at_once_changes_nothing(three_files, monkeypatch, packing):
    def run():
        mix = [three_files[0] / "a.jsonl", three_files[0] / "b.jsonl.gz"]
        return everything(loader(mix, weights=[1, 2], packing=packing, epochs=2, shuffle_size=9000))

    expected = run()
    monkeypatch.setattr(shares, "CHUNK_BYTES", 300)
    monkeypatch.setattr(sources, "_READ_BYTES", 500)
    assert run() == expected


@pytest.mark.parametrize("shuffle_size", [4000, "32MB"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_four_ranks_share_three_files(three_files, shuffle_size, drop_last):
    folder, texts = three_files
    options = {"packing": "pad", "seq_len": 64, "world_size": 4, "shuffle_size": shuffle_size}
    ranks = [loader(folder, rank=n, epochs=1, drop_last=drop_last, **options) for n in range(4)]
    batches = [list(rank) for rank in ranks]
    assert len({len(some) for some in batches}) == 1
    seen = Counter(text for some in batches for text in whole_texts(some))
    assert set(seen.values()) == {1}
    unseen = sum(len(text) + 1 for text in texts if text not in seen)
    assert unseen == sum(rank.stats.remainder for rank in ranks)
    assert unseen == sum(rank.stats.dropped for rank in ranks)
    assert min(rank.stats.remainder for rank in ranks) < 3 * 64

    # Ranks that cycle leave nothing out, and never meet.
    cycled = [set(whole_texts(loader(folder, rank=n, steps=200, **options))) for n in range(4)]
    assert sorted(text for share in cycled for text in share) == sorted(texts)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_ranks_take_the_same_steps_through_mixed_epochs(three_files, packing):
    mix = [three_files[0] / "a.jsonl", three_files[0] / "b.jsonl.gz"]
    options = {"packing": packing, "style": "shifted", "epochs": 2, "world_size": 3}
    ranks = [loader(mix, weights=[1, 1], rank=n, shuffle_size=5000, **options) for n in range(3)]
    (steps,) = {len(list(rank)) for rank in ranks}
    assert steps > 100
    assert min(rank.stats.remainder for rank in ranks) < 3 * 32


def test_one_compressed_file_is_shared_evenly(three_files):
    options = {"epochs": 1, "world_size": 5, "packing": "pad", "seq_len": 64, "batch_size": 1}
    assert len(list(loader(three_files[0] / "b.jsonl.gz", rank=3, **options))) >= 98


def test_a_rank_reads_only_its_stretch():
    dealt = shares.deal([100] * 1000, 64, key=7)
    assert max(map(len, dealt)) <= 1000 // 64 + 2
    covered = Counter()
    for unit, low, high in (claim for claims in dealt for claim in claims):
        covered[unit] += high - low
    assert covered == dict.fromkeys(range(1000), 1 << 32)


def test_a_rank_with_no_documents_is_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", ["only one"])
    with pytest.raises(InputError, match=r"share of .*a\.jsonl has no token to predict"):
        list(loader(path, rank=1, world_size=2))
    with pytest.raises(InputError, match="too small to give each of 2 ranks a batch"):
        list(loader(path, rank=0, world_size=2, epochs=1))


@pytest.mark.parametrize(
    "options", [{}, {"packing": "best_fit"}, {"packing": "pad", "overlong": "truncate"}]
)
def test_weights_count_delivered_tokens(tmp_path, options):
    short = write(tmp_path / "short.jsonl", ["s" * 5] * 50)
    long = write(tmp_path / "long.jsonl", ["l" * 95] * 900)
    made = loader([short, long, "unread"], weights=[3, 1, 0], steps=60, batch_size=16, **options)
    ids = torch.cat([batch["input_ids"] for batch in made])
    short_tokens = (ids == ord("s")).sum() * 6 / 5
    assert short_tokens / made.stats.tokens == pytest.approx(0.75, abs=0.01)


def test_epochs_of_a_mixture(tmp_path):
    texts = documents("a", 40), documents("b", 400)
    mix = [gputok.Corpus(write(tmp_path / f"{n}.jsonl", part)) for n, part in enumerate(texts)]
    found = whole_texts(loader(mix, epochs=2))
    assert sorted(found[:440]) == sorted(found[440:]) == sorted(texts[0] + texts[1])
    assert {text[0] for text in found[:110]} == {text[0] for text in found[330:440]} == {"a", "b"}
    # With weights, the first source to run out ends it.
    weighted = Counter(whole_texts(loader(mix, weights=[1, 1], epochs=2)))
    assert {weighted[text] for text in texts[0]} == {2}
    assert 60 < sum(weighted[text] for text in texts[1]) < 100


@pytest.mark.parametrize("format", ["megatron", "llmc", "parquet"])
def test_stored_ids_give_the_batches_of_their_text(three_files, tmp_path, format):
    folder, texts = three_files
    frame = {"bos": EOS, "eos": None} if format == "llmc" else {"eos": EOS}
    gputok.pretokenize(folder, byte_tokenizer(), tmp_path / "out", format=format, **frame)
    stored = gputok.TokenDataset(tmp_path / "out")
    options = {"epochs": 2, "shuffle": False, "shuffle_size": 9000}
    expected = everything(loader(folder, **options | frame))
    assert everything(loader(stored, eos=None, **options)) == expected
    mixed = loader([stored, folder], eos=None, epochs=1, packing="pad", seq_len=64)
    assert Counter(Counter(map(tuple, segments(mixed))).values()) == {2: len(texts)}
    with pytest.raises(InputError, match="Leave out bos and eos"):
        loader(stored, eos="<bos>")
    with pytest.raises(InputError, match="another tokenizer"):
        loader(stored, byte_tokenizer().with_tokens(["new"]))


RANK_SCRIPT = """
import json, sys
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
import gputok

folder, tokenizer, out = sys.argv[1:]
dist.init_process_group("gloo")
tok = gputok.load(tokenizer)
options = dict(seq_len=64, batch_size=8, packing="pad", eos=256, epochs=1, device="cpu")
rows = []

def train(loader, stop=None):
    for batch in loader:
        dist.all_reduce(torch.ones(1))  # a rank with a step more would hang here
        rows.extend(bytes(row[: row.index(256)]).decode() for row in batch["input_ids"].tolist())
        if loader.stats.steps == stop:
            break

first = gputok.TokenLoader(folder, tok, **options)
train(first, stop=5)
dcp.save({"loader": first}, checkpoint_id=f"{out}/checkpoint")
second = gputok.TokenLoader(folder, tok, **options)
dcp.load({"loader": second}, checkpoint_id=f"{out}/checkpoint")
train(second)
with open(f"{out}/{dist.get_rank()}.json", "w") as file:
    json.dump([rows, second.stats.steps, second.stats.remainder], file)
dist.destroy_process_group()
"""


def test_two_torchrun_processes_train_in_step_and_resume(three_files, tmp_path):
    folder, texts = three_files
    byte_tokenizer().save(tmp_path / "bytes.json")
    (script := tmp_path / "rank.py").write_text(RANK_SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, "--local-addr=127.0.0.1",
         script, folder, tmp_path / "bytes.json", tmp_path],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        cwd=tmp_path, capture_output=True, text=True, timeout=240,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    results = [json.loads(Path(tmp_path, f"{rank}.json").read_text()) for rank in range(2)]
    rows, steps, remainders = zip(*results, strict=True)
    assert steps[0] == steps[1] > 5
    assert not set(rows[0]) & set(rows[1])
    assert sum(len(text) + 1 for text in set(texts) - {*rows[0], *rows[1]}) == sum(remainders)
    options = {"seq_len": 64, "batch_size": 8, "packing": "pad", "epochs": 1, "world_size": 2}
    assert list(rows) == [whole_texts(loader(folder, rank=rank, **options)) for rank in range(2)]
