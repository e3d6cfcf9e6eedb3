"""Small corpora for the loader, with a tokenizer whose ids are the text's bytes."""

import functools
import hashlib
import json
import threading
from pathlib import Path

import torch

import gputok
from gputok.definition import Definition
from support import oracles

EOS, BOS, PAD, MASK = 256, 257, 258, 259


@functools.cache
def byte_definition() -> Definition:
    ranks = {bytes([byte]): byte for byte in range(256)}
    specials = {"<eos>": EOS, "<bos>": BOS, "<pad>": PAD, "<mask>": MASK}
    return oracles.TiktokenCase(ranks, r"\S+|\s+", specials).definition


@functools.cache
def byte_tokenizer(device: str = "cpu") -> gputok.Tokenizer:
    return gputok.load(byte_definition(), device=device)


def documents(name: str, count: int, longest: int = 60, shortest: int = 8) -> list[str]:
    """Distinct texts that start with their name and number, the same under every Python."""
    texts = []
    for number in range(count):
        noise = hashlib.shake_128(f"{name}{number}".encode()).digest(longest + 2)
        length = shortest + int.from_bytes(noise[:2], "big") % (longest - shortest + 1)
        words = "".join("abcdefg "[byte % 8] for byte in noise[2:])
        texts.append(f"{name}{number}:{words}"[:length])
    return texts


def write(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def loader(sources, tok=None, **options) -> gputok.TokenLoader:
    usual = {"seq_len": 32, "batch_size": 3, "eos": EOS, "pad": PAD, "device": "cpu"}
    return gputok.TokenLoader(sources, tok or byte_tokenizer(), **usual | options)


def plain(batch):
    """A batch as lists and numbers, with each tensor's type."""
    items = batch.items() if isinstance(batch, dict) else enumerate(batch)
    return {k: (str(v.dtype), v.tolist()) if torch.is_tensor(v) else v for k, v in items}


def everything(batches) -> list:
    return [plain(batch) for batch in batches]


def segments(batches) -> list[list[int]]:
    """The runs of "hf" batches within which positions count up, less the padding."""
    found = []
    for batch in batches:
        ids, positions = (batch[name].flatten().tolist() for name in ("input_ids", "position_ids"))
        for id_, position in zip(ids, positions, strict=True):
            if position == 0:
                found.append([])
            found[-1].append(id_)
    return [segment for segment in found if segment[0] != PAD]


def whole_texts(batches) -> list[str]:
    """The documents of "hf" batches that were packed with "concat", or not cut."""
    ids = [id_ for segment in segments(batches) for id_ in segment]
    return "".join(map(chr, ids)).split(chr(EOS))[:-1]


def our_threads() -> list[str]:
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("gputok-")]
