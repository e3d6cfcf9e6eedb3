"""Tokenizers of every family for the tests of offsets, streams, chat and the adapters."""

import json
import random
from collections.abc import Callable
from functools import cache
from typing import Any

import gputok
from support import data, oracles, texts

_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_LLAMA_DECODERS = [
    {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
]


def _trained(model: str, stage: Any, normalizer: Any = None, **options: Any) -> dict[str, Any]:
    """A small vocabulary that lacks many of the characters in `texts`."""
    from tokenizers import Tokenizer, models, trainers

    spec = json.loads(Tokenizer(getattr(models, model)()).to_str())
    tokenizer = Tokenizer.from_str(json.dumps(spec | {"pre_tokenizer": stage}))
    if model == "Unigram":
        # Its trainer's result varies between runs, so the tokens are drawn instead.
        rng, text = random.Random(0), "▁".join(texts.WORDS)
        drawn = {text[at : at + rng.randint(1, 4)]: -rng.randint(2, 9) for at in range(len(text))}
        spec["model"] |= {"unk_id": 0, "vocab": [["<unk>", 0], *(drawn | {"▁": -1}).items()]}
    else:
        trainer = trainers.BpeTrainer if model == "BPE" else trainers.WordLevelTrainer
        settings = {"vocab_size": 400, "special_tokens": ["<unk>"], "show_progress": False}
        tokenizer.train_from_iterator(texts.WORDS, trainer(**settings, **options))
        spec = json.loads(tokenizer.to_str())
        spec["model"]["unk_token"] = "<unk>"
    added = [oracles.added_token(name, special=True) for name in ("<s>", "</s>")]
    return spec | {"pre_tokenizer": stage, "normalizer": normalizer, "added_tokens": added}


def _llama() -> dict[str, Any]:
    spec = _trained("BPE", _METASPACE | {"prepend_scheme": "first", "split": False})
    vocab = spec["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    spec["model"] |= {"byte_fallback": True, "fuse_unk": True}
    return spec | {"decoder": {"type": "Sequence", "decoders": _LLAMA_DECODERS}}


_SMALL: dict[str, Callable[[], dict[str, Any]]] = {
    "small-llama": _llama,
    "small-suffix": lambda: (
        _trained("BPE", {"type": "Whitespace"}, {"type": "Lowercase"}, end_of_word_suffix="</w>")
        | {"decoder": {"type": "BPEDecoder", "suffix": "</w>"}}
    ),
    "small-words": lambda: _trained("WordLevel", {"type": "WhitespaceSplit"}),
    "small-unigram": lambda: (
        _trained("Unigram", _METASPACE, {"type": "NFKC"}) | {"decoder": _METASPACE}
    ),
}
SMALL = tuple(_SMALL)
SENTENCEPIECE = ("mistral-v1.model", "hub/t5/spiece.model")


@cache
def case(name: str) -> oracles.Case:
    return oracles.TokenizersCase(_SMALL[name]()) if name in _SMALL else oracles.case(name)


@cache
def tokenizer(name: str) -> gputok.Tokenizer:
    if name in SENTENCEPIECE or name in ("gpt2", "roberta", "smollm2", "pythia", "bert", "t5"):
        path = data.vocabulary(name if name in SENTENCEPIECE else f"hub/{name}")
        return gputok.load(path, device="cpu")
    return gputok.load(case(name).definition, device="cpu")


def outcome(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """What a call gives, or what it raises."""
    try:
        return function(*args, **options)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        return error
