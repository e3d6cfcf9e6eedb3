"""Trains 32,768 tokens with GPT-2's pattern on one text file, in which a line is a document."""

import hashlib
import importlib
import importlib.metadata
import json
import tempfile
from pathlib import Path
from typing import Any

from measure import memory, timed

VOCAB_SIZE = 32768
PACKAGES = {"gputok": "gputok", "gputok cuda": "gputok", "tokenizers 0.23": "tokenizers"}


def _merges_of(tokenizer: Any) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tokenizer.json")
        tokenizer.save(str(path))
        return json.loads(path.read_bytes())["model"]["merges"]


def train(job: dict[str, Any]) -> dict[str, Any]:
    package = PACKAGES.get(job["engine"], job["engine"])
    library, file, threads = importlib.import_module(package), job["texts"], job["threads"]
    if package == "gputok":
        corpus, run = library.Corpus(file, split="line"), library.train
        device = "cuda" if job["engine"].endswith("cuda") else "cpu"
        options = {
            "vocab_size": VOCAB_SIZE,
            "pattern": "gpt2",
            "device": device,
            "threads": threads,
        }
        if device == "cuda":  # compiling and the probe are paid once a process
            run(["warm up"], **options | {"vocab_size": 258})
        seconds, result = timed(lambda: run(corpus, **options))
    elif package == "gigabpe":
        seconds, result = timed(
            lambda: library.train_bpe([file], VOCAB_SIZE, pretokenizer="bytelevel", threads=threads)
        )
    else:
        result = library.Tokenizer(library.models.BPE())
        result.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = library.pre_tokenizers.ByteLevel.alphabet()
        trainer = library.trainers.BpeTrainer(
            vocab_size=VOCAB_SIZE, initial_alphabet=alphabet, show_progress=False
        )
        seconds, _ = timed(lambda: result.train([file], trainer))
    peak = memory("VmHWM")
    # gigabpe gives no id to a byte that the text lacks, which leaves it room for a few more merges.
    merges = result[1][: VOCAB_SIZE - 256] if package == "gigabpe" else _merges_of(result)
    return {
        "seconds": seconds,
        "process_mb": peak,
        "digest": hashlib.sha256(json.dumps(merges).encode()).hexdigest()[:32],
        "version": importlib.metadata.version(package),
    }
