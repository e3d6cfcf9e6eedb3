"""Tokenizers to test with, each with the library whose ids it has to match.

`case(name)` takes a name from PUBLISHED, which need fetched files, or from SYNTHETIC, which need
nothing. A synthetic one has about 900 tokens, and is built without any oracle installed.
"""

import base64
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

import regex

from gputok import formats
from gputok.definition import Definition, EncodeOptions, Pattern
from gputok.formats.fields import parse_json
from gputok.formats.ranks import model_of_ranks, rank_definition
from gputok.formats.tokenizer_json import read_tokenizer_json
from support import data, texts

HUB = ("gpt2", "roberta", "smollm2", "pythia", "modernbert", "whisper")
RANK_FILES = {
    "cl100k": ("cl100k_base", {"<|endoftext|>": 100257, "<|endofprompt|>": 100276}),
    "o200k": ("o200k_base", {"<|endoftext|>": 199999, "<|endofprompt|>": 200018}),
    "llama3": ("llama3", {"<|begin_of_text|>": 128000, "<|end_of_text|>": 128001}),
    "llama4": ("llama4", {"<|begin_of_text|>": 200000, "<|end_of_text|>": 200001}),
    "qwen": ("qwen", {"<|endoftext|>": 151643, "<|im_start|>": 151644, "<|im_end|>": 151645}),
}
PUBLISHED = (*HUB, "deepseek", *RANK_FILES, "tekken")


class Case:
    """A tokenizer as gputok reads it, and its oracle."""

    @cached_property
    def definition(self) -> Definition:
        """What `gputok.load` takes in place of a path, without reading the file again."""
        raise NotImplementedError

    def encode(self, documents: Sequence[str], *, special: bool = False) -> list[list[int]]:
        """The oracle's ids. `special` is allowed_special="all" with add_special_tokens=True."""
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        raise NotImplementedError

    def options(self, *, special: bool = False) -> EncodeOptions:
        """What `special` means to a backend."""
        if not special:
            return EncodeOptions()
        items = [item.content for item in self.definition.template.single]
        text = items.index("A")
        return EncodeOptions(
            frozenset(token.id for token in self.definition.added_tokens if token.special),
            sum(items[:text], ()),
            sum(items[text + 1 :], ()),
        )

    @property
    def added(self) -> list[str]:
        return [token.content for token in self.definition.added_tokens]


class TokenizersCase(Case):
    def __init__(self, content: str | dict[str, Any], source: object = None) -> None:
        self.json = content if isinstance(content, str) else json.dumps(content)
        self.source = source

    @cached_property
    def definition(self) -> Definition:
        if self.source is not None:
            return formats.read(self.source)
        return read_tokenizer_json(parse_json(self.json.encode(), "tokenizer.json"))

    @cached_property
    def oracle(self):
        import tokenizers

        return tokenizers.Tokenizer.from_str(self.json)

    def encode(self, documents, *, special=False):
        self.oracle.encode_special_tokens = not special
        encodings = self.oracle.encode_batch_fast(list(documents), add_special_tokens=special)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids):
        return self.oracle.decode(list(ids), skip_special_tokens=False)


class TiktokenCase(Case):
    def __init__(
        self,
        ranks: dict[bytes, int],
        pattern: str,
        special_tokens: dict[str, int] | None = None,
        source: object = None,
    ) -> None:
        self.ranks, self.pattern, self.source = ranks, pattern, source
        self.special_tokens = special_tokens or {}

    @cached_property
    def definition(self) -> Definition:
        if self.source is not None:
            pattern = self.pattern if str(self.source).endswith(".tiktoken") else None
            return formats.read(self.source, pattern=pattern, special_tokens=self.special_tokens)
        pattern = Pattern(self.pattern, "tiktoken")
        plain = rank_definition(model_of_ranks(self.ranks, "ranks"), pattern)
        return formats.read(plain, special_tokens=self.special_tokens)

    @cached_property
    def oracle(self):
        import tiktoken

        return tiktoken.Encoding(
            "oracle",
            pat_str=self.pattern,
            mergeable_ranks=self.ranks,
            special_tokens=self.special_tokens,
        )

    def encode(self, documents, *, special=False):
        if special:
            return [self.oracle.encode(text, allowed_special="all") for text in documents]
        return [self.oracle.encode_ordinary(text) for text in documents]

    def decode(self, ids):
        return self.oracle.decode(list(ids))


def read_ranks(content: bytes) -> dict[bytes, int]:
    pairs = map(bytes.split, content.splitlines())
    return {base64.b64decode(token): int(rank) for token, rank in pairs}


def rank_file(ranks: dict[bytes, int]) -> bytes:
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())


def _tekken() -> Case:
    path = data.vocabulary("tekken.json")
    content = json.loads(path.read_bytes())
    config = content["config"]
    reserved = config["default_num_special_tokens"]
    used = content["vocab"][: config["default_vocab_size"] - reserved]
    ranks = {base64.b64decode(entry["token_bytes"]): entry["rank"] + reserved for entry in used}
    special_tokens = {token.content: token.id for token in formats.read(path).added_tokens}
    return TiktokenCase(ranks, config["pattern"], special_tokens, path)


# Synthetic tokenizers

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _PRINTABLE]
_STAND_INS = {byte: 256 + place for place, byte in enumerate(_HIDDEN)}

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+|"
    r" ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
O200K = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{CONTRACTION}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)
NANOCHAT = CL100K.replace("{1,3}+", "{1,2}")
QWEN35 = rf"{CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
KIMI = r"[\p{Han}]+|" + O200K.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]")


def spelled(token: bytes) -> str:
    return token.decode("latin-1").translate(_STAND_INS)


@cache
def small_merges(count: int = 640) -> tuple[tuple[bytes, bytes], ...]:
    """Merges learned from the fragments of `texts`, some across the usual cuts between pieces."""
    text = " ".join(texts.WORDS * 3) + "".join(texts.nasty_texts(0, 60))
    pieces = [*regex.findall(r" ?\w+|\W{1,20}", text), *regex.findall(r"(?s).{3}", text[-900:])]
    words = [([bytes([b]) for b in word.encode()], n) for word, n in Counter(pieces).items()]
    counts: Counter[tuple[bytes, bytes]] = Counter()
    for symbols, weight in words:
        for pair in pairwise(symbols):
            counts[pair] += weight
    merges = []
    for _ in range(count):
        left, right = best = max(counts, key=counts.__getitem__)
        merges.append(best)
        for symbols, weight in words:
            if left in symbols and best in pairwise(symbols):
                counts.subtract(dict(Counter([*pairwise(symbols)] * weight)))
                at = 0
                while at < len(symbols) - 1:
                    if (symbols[at], symbols[at + 1]) == best:
                        symbols[at : at + 2] = [left + right]
                    at += 1
                counts.update([*pairwise(symbols)] * weight)
        del counts[best]
    return tuple(merges)


def ranks_of(merges: Iterable[tuple[bytes, bytes]], without: bytes = b"") -> dict[bytes, int]:
    """Every byte that is not in `without`, and then each merge's token."""
    tokens = [bytes([byte]) for byte in range(256) if byte not in without]
    tokens += [left + right for left, right in merges]
    return {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}


def byte_level(*, prefix_space: bool = False, use_regex: bool = True) -> dict[str, Any]:
    return {
        "type": "ByteLevel",
        "add_prefix_space": prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def split(pattern: str, behavior="Isolated", *, invert=False, kind="Regex") -> dict[str, Any]:
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def added_token(content: str, **flags: Any) -> dict[str, Any]:
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": 0, "content": content, **unset, **flags}


def tokenizer_json(
    stages: Sequence[dict[str, Any]] = (),
    added: Sequence[dict[str, Any]] = (),
    *,
    merges: Sequence[tuple[bytes, bytes]] | None = None,
    without: bytes = b"",
    extra_tokens: Sequence[str] = (),
    normalizer: str | None = None,
    post_processor: dict[str, Any] | None = None,
    **model: Any,
) -> dict[str, Any]:
    """A small tokenizer.json. `without` leaves bytes out, and `model` sets the model's options."""
    merges = small_merges() if merges is None else merges
    merges = [pair for pair in merges if set(without).isdisjoint(b"".join(pair))]
    spellings = dict.fromkeys([*map(spelled, ranks_of(merges, without)), *extra_tokens])
    return {
        "version": "1.0",
        "added_tokens": list(added),
        "normalizer": normalizer and {"type": normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": list(stages) or [byte_level()]},
        "post_processor": post_processor,
        "decoder": byte_level(),
        "model": {
            "type": "BPE",
            "vocab": {spelling: id_ for id_, spelling in enumerate(spellings)},
            "merges": [[spelled(left), spelled(right)] for left, right in merges],
            **model,
        },
    }


def _ranked(pattern: str) -> Case:
    ranks = ranks_of(small_merges())
    return TiktokenCase(ranks, pattern, {"<|endoftext|>": len(ranks), "<|x|>": len(ranks) + 3})


def _listed(stages: Sequence[dict[str, Any]], *added: dict[str, Any], **options: Any) -> Case:
    end = added_token("<|endoftext|>", special=True)
    return TokenizersCase(tokenizer_json(stages, [end, *added], **options))


_BYTES_ONLY = byte_level(use_regex=False)
_SYNTHETIC = {
    "tiny-gpt2": lambda: _listed([byte_level()]),
    "tiny-cl100k": lambda: _ranked(CL100K),
    "tiny-o200k": lambda: _ranked(O200K),
    "tiny-nanochat": lambda: _ranked(NANOCHAT),
    "tiny-kimi": lambda: _ranked(KIMI),
    "tiny-qwen35": lambda: _listed([split(QWEN35), _BYTES_ONLY], normalizer="NFC"),
    "tiny-falcon": lambda: _listed(
        [
            {"type": "Punctuation", "behavior": "Contiguous"},
            byte_level(),
            {"type": "Digits", "individual_digits": False},
            split("[0-9][0-9][0-9]"),
        ]
    ),
    "tiny-deepseek": lambda: _listed(
        [split(r"\p{N}{1,3}"), split("[一-龥぀-ヿ]+"), split(r" ?\p{L}+|\s+(?!\S)"), _BYTES_ONLY],
        ignore_merges=True,
    ),
    # A prefix space, a template, and added tokens with every flag.
    "tiny-added": lambda: _listed(
        [byte_level(prefix_space=True)],
        added_token("<mask>", special=True, lstrip=True),
        added_token("<T>", rstrip=True),
        added_token("qz", single_word=True),
        added_token("é!", normalized=True),
        added_token("====", normalized=True),
        normalizer="NFC",
        post_processor={"type": "BertProcessing", "cls": ["^", 94], "sep": ["$", 36]},
    ),
    # Bytes without a token, which are dropped.
    "tiny-missing": lambda: _listed(
        [{"type": "Digits", "individual_digits": True}, byte_level()], without=b"\x00\x04\rz\xf0"
    ),
}
SYNTHETIC = tuple(_SYNTHETIC)


@cache
def case(name: str) -> Case:
    if name in _SYNTHETIC:
        return _SYNTHETIC[name]()
    if name in RANK_FILES:
        stem, special_tokens = RANK_FILES[name]
        path = data.vocabulary(f"{stem}.tiktoken")
        ranks = read_ranks(path.read_bytes())
        return TiktokenCase(ranks, data.published_pattern(stem), special_tokens, path)
    if name == "tekken":
        return _tekken()
    source = data.vocabulary("deepseek.json" if name == "deepseek" else f"hub/{name}")
    file = source / "tokenizer.json" if source.is_dir() else source
    return TokenizersCase(file.read_text("utf-8"), source)


def assert_same_ids(documents: Sequence[str], actual: Sequence, expected: Sequence) -> None:
    """Fails with the first difference alone, since a diff of long lists takes pytest minutes."""
    assert len(actual) == len(expected) == len(documents)
    for number, (text, ours, theirs) in enumerate(zip(documents, actual, expected, strict=True)):
        if ours != theirs:
            pairs = enumerate(zip(ours, theirs, strict=False))
            at = next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
            near = slice(max(at - 3, 0), at + 6)
            raise AssertionError(
                f"document {number} ({len(text)} characters, {text[:200]!a}) differs at token "
                f"{at}: {ours[near]} where {theirs[near]} was expected"
            )
