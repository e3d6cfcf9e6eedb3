"""TokenLoader on the CPU, against a DataLoader whose workers encode with tokenizers and pack.

Both make "hf" batches from the prose corpus, on the same cores, each in a fresh process. The clock
runs from making the loader to its last batch; loading the tokenizer is outside it. TokenLoader goes
through one epoch, and the DataLoader stops after --peer-batches, of which an epoch has about 930.
Run benchmarks/fetch_data.py first.
"""

import argparse
import importlib.metadata
import itertools
import json
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch

import gputok
from gputok import TokenLoader

DATA = Path(os.environ.get("GPUTOK_TEST_DATA", "~/.cache/gputok-testdata")).expanduser()
CORPUS, VOCABULARY = DATA / "corpora" / "prose.jsonl", DATA / "vocab" / "hub" / "gpt2"
SEQ_LEN, BATCH_SIZE, EOS = 2048, 8, 50256
CORES = len(os.sched_getaffinity(0))

Row = dict[str, Any]


class PackedText(torch.utils.data.IterableDataset):
    """The usual recipe at its best: a process a core, batched calls with no offsets, NumPy."""

    def __init__(self) -> None:
        self.tokenizer = tokenizers.Tokenizer.from_file(str(VOCABULARY / "tokenizer.json"))

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        worker = torch.utils.data.get_worker_info()
        size = SEQ_LEN * BATCH_SIZE
        ids = positions = np.empty(0, np.int64)
        with CORPUS.open("rb") as file:
            lines = itertools.islice(file, worker.id, None, worker.num_workers) if worker else file
            while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 64)]:
                encoded = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
                documents = [np.array([*encoding.ids, EOS]) for encoding in encoded]
                ids = np.concatenate([ids, *documents])
                positions = np.concatenate([positions, *(np.arange(len(d)) for d in documents)])
                while len(ids) >= size:
                    rows = torch.tensor(ids[:size]).view(-1, SEQ_LEN)
                    places = torch.tensor(positions[:size]).view(-1, SEQ_LEN)
                    places = torch.minimum(places, torch.arange(SEQ_LEN))
                    labels = rows.masked_fill(places == 0, -100)
                    yield {"input_ids": rows, "labels": labels, "position_ids": places}
                    ids, positions = ids[size:], positions[size:]


def ours(tok: gputok.Tokenizer, **options: Any) -> TokenLoader:
    return TokenLoader(CORPUS, tok, seq_len=SEQ_LEN, batch_size=BATCH_SIZE, device="cpu", **options)


def check() -> Row:
    """A wrong answer is never timed."""
    mine = ours(gputok.load(VOCABULARY, device="cpu"), shuffle=False, steps=10)
    for batch, expected in zip(mine, PackedText(), strict=False):
        if not all(torch.equal(batch[name], expected[name]) for name in expected):
            raise SystemExit("The two loaders give different batches.")
    return {"batches_compared": mine.stats.steps}


def time_peer(count: int) -> Row:
    dataset = PackedText()
    start = time.perf_counter()
    batches = iter(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=CORES))
    tokens = sum(batch["input_ids"].numel() for batch in itertools.islice(batches, count))
    seconds = time.perf_counter() - start
    return {"loader": "DataLoader", "packing": "concat", "tokens": tokens, "seconds": seconds}


def time_ours(packing: str) -> Row:
    tok = gputok.load(VOCABULARY, device="cpu")
    start = time.perf_counter()
    loader = ours(tok, packing=packing, epochs=1)
    for _ in loader:
        pass
    seconds, stats = time.perf_counter() - start, loader.stats
    row = {"loader": "TokenLoader", "packing": packing, "tokens": stats.tokens, "seconds": seconds}
    return row | {"padded": stats.padded}


def watch_memory(epochs: int) -> Row:
    """The most resident memory in each tenth of a long run, above what there was before it."""

    def resident() -> float:
        return (
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
        )

    loader = ours(gputok.load(VOCABULARY, device="cpu"), epochs=epochs)
    before = resident()
    samples = [resident() - before for _ in loader]
    peaks = [round(part.max()) for part in np.array_split(np.array(samples), 10)]
    return {"tokens": loader.stats.tokens, "peak_mb_each_tenth": peaks}


def alone(work: Callable[..., Row], *arguments: Any) -> Row:
    """In a process of its own, so that no cache is warm."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(work, *arguments).result()


def machine() -> Row:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    packages = ("gputok", "numpy", "pyarrow", "tokenizers", "torch")
    versions = {name: importlib.metadata.version(name) for name in packages}
    cpu = names[0] if names else platform.machine()
    return {"cpu": cpu, "cores": CORES, "python": platform.python_version(), "versions": versions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parent / "results/loader.json"
    )
    parser.add_argument("--repeats", type=int, default=3, help="of TokenLoader's runs")
    parser.add_argument("--peer-batches", type=int, default=200)
    parser.add_argument("--memory-epochs", type=int, default=6)
    arguments = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers already take every core

    checked = alone(check)
    rows = [alone(time_peer, arguments.peer_batches)]
    peer = rows[0]["tokens"] / rows[0]["seconds"]
    print(f"DataLoader with tokenizers: {peer / 1e6:.2f} M tokens/s")
    for packing in ("concat", "best_fit"):
        runs = [alone(time_ours, packing) for _ in range(arguments.repeats)]
        rate = statistics.median(run["tokens"] / run["seconds"] for run in runs)
        print(f"TokenLoader, {packing}: {rate / 1e6:.1f} M tokens/s, {rate / peer:.1f} times")
        rows += runs
    memory = alone(watch_memory, arguments.memory_epochs)
    print(f"Peak MB in each tenth of {memory['tokens']:,} tokens: {memory['peak_mb_each_tenth']}")

    task = {"corpus": "prose", "vocabulary": "gpt2", "seq_len": SEQ_LEN, "batch_size": BATCH_SIZE}
    results = {"machine": machine(), "task": task | checked, "rows": rows, "memory": memory}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
