"""The files that benchmarks/fetch_data.py fetches. A test that needs a missing one skips."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(os.environ.get("GPUTOK_TEST_DATA") or "~/.cache/gputok-testdata").expanduser()
CORPORA = ("prose", "code", "multilingual", "cjk")


def _fetched(path: Path) -> Path:
    if not path.exists():
        pytest.skip(f"{path} is missing: run benchmarks/fetch_data.py, which needs a network")
    return path


def vocabulary(name: str) -> Path:
    """A file such as "cl100k_base.tiktoken", or a model's folder such as "hub/gpt2"."""
    return _fetched(ROOT / "vocab" / name)


def published_pattern(name: str) -> str:
    """The pattern that goes with the rank file NAME.tiktoken, as its authors wrote it."""
    return json.loads(vocabulary("patterns.json").read_text())[name]


def corpus(name: str) -> Path:
    return _fetched(ROOT / "corpora" / f"{name}.jsonl")


@cache
def sample(name: str, size: int) -> tuple[str, ...]:
    """Documents of `size` bytes in all, or the whole corpus if it is smaller.

    They come from up to 64 places spread over the corpus, since languages lie in it one after
    another. A document is cut short where its place's share ends.
    """
    path = corpus(name)
    length = path.stat().st_size
    places = 1 if size * 2 > length else max(1, min(64, size // 1000))
    documents = []
    taken = 0
    with path.open("rb") as file:
        for place in range(places):
            if (start := length * place // places) > file.tell():
                file.seek(start)
                file.readline()
            goal = size * (place + 1) // places
            while taken < goal and (line := file.readline()):
                text = json.loads(line)["text"].encode()[: goal - taken]
                documents.append(text.decode(errors="ignore"))
                taken += len(text)
    return tuple(documents)


def mixed_sample(size: int) -> list[str]:
    """`size` bytes from all four corpora. The others make up for one that is too small."""
    documents: list[str] = []
    smallest_first = sorted(CORPORA, key=lambda name: corpus(name).stat().st_size)
    for done, name in enumerate(smallest_first):
        part = sample(name, size // (len(CORPORA) - done))
        documents += part
        size -= sum(len(text.encode()) for text in part)
    return documents
