"""Unigram training against sentencepiece: the seconds, and the tokens that held-out text needs.

    python benchmarks/unigram.py [--output FILE] [--runs N]

Both read one file of lines that are normalized already, split only at spaces, and get the same
size, character coverage, longest token and threads. Each encodes with its own library.
"""

import argparse
import importlib.metadata
import io
import json
import os
import platform
import tempfile
import time
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import inputs
import sentencepiece

import gputok

# The corpus, about how many of its bytes are used, and the size of the vocabulary.
CASES = (("prose", 6_000_000, 16_000), ("cjk", 3_000_000, 16_000))
COVERAGE = 0.9995
HELD_OUT = 10  # one document in so many
THREADS = len(os.sched_getaffinity(0))

# Gives the vocabulary's size, its unknown id and the ids of some lines.
Encode = Callable[[list[str]], tuple[int, int, list[list[int]]]]


def split(corpus: str, size: int) -> tuple[list[str], list[str]]:
    """Lines to train on and lines to test with. No line is in both, or in either twice."""
    path = inputs.DATA / "corpora" / f"{corpus}.jsonl"
    with path.open(encoding="utf-8") as file:
        records = file.readlines()[:: max(1, path.stat().st_size // size)]
    is_held_out: dict[str, bool] = {}
    for number, record in enumerate(records):
        for line in unicodedata.normalize("NFKC", json.loads(record)["text"]).splitlines():
            words = "".join(c if c.isprintable() and c not in "\u2581\u2585" else " " for c in line)
            is_held_out.setdefault(" ".join(words.split()), number % HELD_OUT == 0)
    is_held_out.pop("", None)
    training = [line for line, held_out in is_held_out.items() if not held_out]
    return training, [line for line, held_out in is_held_out.items() if held_out]


def train_gputok(path: Path, size: int) -> Encode:
    tok = gputok.train(
        path.read_text("utf-8").splitlines(),
        model="unigram",
        vocab_size=size,
        normalizer="none",
        character_coverage=COVERAGE,
        device="cpu",
        threads=THREADS,
    )
    unknown = tok.special_tokens["<unk>"]
    return lambda lines: (tok.vocab_size, unknown, tok.encode_batch(lines).tolist())


def train_sentencepiece(path: Path, size: int) -> Encode:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=str(path),
        model_writer=model,
        model_type="unigram",
        vocab_size=size,
        normalization_rule_name="identity",
        character_coverage=COVERAGE,
        split_by_unicode_script=False,
        split_by_number=False,
        max_sentence_length=1 << 20,
        num_threads=THREADS,
        minloglevel=2,
    )
    peer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return lambda lines: (peer.get_piece_size(), peer.unk_id(), peer.encode(lines))


TRAINERS = {"gputok": train_gputok, "sentencepiece": train_sentencepiece}


def measure(engine: str, path: Path, size: int, held_out: list[str]) -> dict[str, Any]:
    started = time.perf_counter()
    encode = TRAINERS[engine](path, size)
    seconds = time.perf_counter() - started
    reached, unknown, ids = encode(held_out)
    if reached != size:
        raise RuntimeError(f"{engine} learned {reached} tokens and not {size}")
    return {
        "engine": engine,
        "vocab_size": size,
        "threads": THREADS,
        "seconds": seconds,
        "training_bytes": path.stat().st_size,
        "held_out_bytes": sum(len(line.encode()) for line in held_out),
        "held_out_tokens": sum(map(len, ids)),
        "unknown_tokens": sum(row.count(unknown) for row in ids),
    }


def hardware() -> dict[str, Any]:
    facts = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in facts if line.startswith("model name"))
    return {"cpu": next(names, platform.machine()), "cores": THREADS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parent / "results/unigram.json"
    )
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()

    rows = []
    for corpus, corpus_bytes, size in CASES:
        training, held_out = split(corpus, corpus_bytes)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "training.txt")
            path.write_text("\n".join(training) + "\n", "utf-8")
            for run in range(arguments.runs):
                ours, theirs = (measure(engine, path, size, held_out) for engine in TRAINERS)
                rows += [{"text": corpus, "run": run, **row} for row in (ours, theirs)]
                print(
                    f"{corpus}: {ours['held_out_tokens'] / theirs['held_out_tokens']:.4f} times "
                    f"the tokens, trained {theirs['seconds'] / ours['seconds']:.1f} times as fast"
                )
    versions = {name: importlib.metadata.version(name) for name in (*TRAINERS, "numpy")}
    versions["python"] = platform.python_version()
    results = {"hardware": hardware(), "versions": versions, "rows": rows}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
