"""Tokenizers over characters, each with its oracle.

`case(name)` takes a name from PUBLISHED, which need fetched files, or from SYNTHETIC, which are
small and need nothing. CPU_ONLY names those that no GPU kernel can follow.
"""

import io
import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

from gputok import formats
from gputok.definition import Definition
from support import data, texts
from support.oracles import Case, TokenizersCase, added_token, byte_level, spelled, split

SPACE = "\u2581"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


class FamilyCase(TokenizersCase):
    """Where a special token is not allowed, the oracle's model does not get to see it either."""

    @cached_property
    def plain_oracle(self):
        import tokenizers

        content = json.loads(self.json)
        model = content["model"]
        special = {token["content"] for token in content["added_tokens"] if token["special"]}
        if not isinstance(model["vocab"], list):
            return self.oracle
        # By text, since writing the scores again could change how they are read.
        unknown = None if model["unk_id"] is None else model["vocab"][model["unk_id"]][0]
        head, _, tail = self.json.partition('"vocab"')
        for number, name in enumerate(special - {unknown}):
            tail = tail.replace(json.dumps(name), json.dumps(f"\U0010fffe{number}\U0010fffe"), 1)
        return tokenizers.Tokenizer.from_str(f'{head}"vocab"{tail}')

    def encode(self, documents, *, special=False):
        if special:
            return super().encode(documents, special=True)
        self.plain_oracle.encode_special_tokens = True
        found = self.plain_oracle.encode_batch_fast(list(documents), add_special_tokens=False)
        # The renaming makes the oracle number its added tokens anew.
        added = self.plain_oracle.get_added_tokens_decoder()
        own = {id_: self.oracle.token_to_id(token.content) for id_, token in added.items()}
        if all(id_ == own[id_] or token.special for id_, token in added.items()):
            return [encoding.ids for encoding in found]
        return [[own.get(id_, id_) for id_ in encoding.ids] for encoding in found]


class SentencePieceCase(Case):
    def __init__(self, content: bytes) -> None:
        self.content = content

    @cached_property
    def oracle(self):
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=self.content)

    @cached_property
    def definition(self) -> Definition:
        return formats.read(self.oracle)

    def encode(self, documents, *, special=False):
        if not special:
            return self.oracle.encode(list(documents), num_threads=2)
        # The library never matches a special token, so it gets the text between them.
        ids = {t.content: t.id for t in self.definition.added_tokens if t.special}
        cut = re.compile("(" + "|".join(map(re.escape, sorted(ids, key=len)[::-1])) + ")")
        return [
            [i for s in cut.split(text) for i in ([ids[s]] if s in ids else self.oracle.encode(s))]
            for text in documents
        ]

    def decode(self, ids):
        return self.oracle.decode(list(ids))


def metaspace(prepend: str = "always", *, cuts: bool = True, sign: str = SPACE) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": sign, "prepend_scheme": prepend, "split": cuts}


def replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def fallback_decoder(*more: dict[str, Any]) -> dict[str, Any]:
    steps = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *more]
    return {"type": "Sequence", "decoders": steps}


def _sequence(steps: Sequence[dict[str, Any]], key: str) -> dict[str, Any] | None:
    return {"type": "Sequence", key: steps} if len(steps) > 1 else next(iter(steps), None)


def tokenizer_json(
    model: dict[str, Any],
    stages: Sequence[dict[str, Any] | str] = (),
    normalizers: Sequence[dict[str, Any]] = (),
    decoder: dict[str, Any] | None = None,
    added: Sequence[dict[str, Any]] = (),
    **more: Any,
) -> dict[str, Any]:
    steps = [{"type": stage} if isinstance(stage, str) else stage for stage in stages]
    return {
        "version": "1.0",
        "added_tokens": [added_token("<|endoftext|>", special=True), *added],
        "normalizer": _sequence(normalizers, "normalizers"),
        "pre_tokenizer": _sequence(steps, "pretokenizers"),
        "decoder": decoder,
        "model": model,
        **more,
    }


@cache
def _text() -> str:
    """It lacks some characters of `texts`, so that those are unknown."""
    text = " ".join(texts.WORDS * 3) + " ".join(texts.nasty_texts(0, 60))
    return "".join(sign for sign in text if sign not in "z7界€😀\t")


def _numbered(tokens: Sequence[str]) -> dict[str, int]:
    return {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}


def pair_model(
    words: Sequence[str], first: Sequence[str] = ("<unk>",), prefix="", suffix="", **options: Any
) -> dict[str, Any]:
    """BPE with 400 merges, each of a random pair that stands in some word."""
    chance = random.Random(0)
    rows = [
        [word[0], *(prefix + sign for sign in word[1:])] for word in dict.fromkeys(words) if word
    ]
    rows = [[*row[:-1], row[-1] + suffix] for row in rows]
    tokens, merges = [*first, *sorted({symbol for row in rows for symbol in row})], []
    while len(merges) < 400:
        if not (pairs := list(pairwise(chance.choice(rows)))):
            continue
        merges.append(pair := chance.choice(pairs))
        tokens.append(pair[0] + pair[1].removeprefix(prefix))
        for row in rows:
            while pair[0] in row and pair in (pairs := list(pairwise(row))):
                row[pairs.index(pair) : pairs.index(pair) + 2] = tokens[-1:]
    return {
        "type": "BPE",
        "vocab": _numbered(tokens),
        "merges": merges,
        "unk_token": "<unk>" if "<unk>" in first else None,
        "continuing_subword_prefix": prefix or None,
        "end_of_word_suffix": suffix or None,
        **options,
    }


def _common_parts(words: Sequence[str]) -> list[str]:
    parts = Counter(w[at : at + n] for w in words for at in range(len(w)) for n in range(1, 7))
    return [*sorted(set("".join(words))), *(part for part, _ in parts.most_common(900))]


def unigram_model(
    words: Sequence[str], first: Sequence[str] = (), **options: Any
) -> dict[str, Any]:
    """Its scores are few and not round, so that many paths tie but for rounding."""
    chance = random.Random(0)
    scores = [-chance.uniform(2, 9) for _ in range(5)]
    vocab = [[token, chance.choice(scores)] for token in dict.fromkeys(_common_parts(words))]
    return {
        "type": "Unigram",
        "unk_id": 0,
        "vocab": [[t, 0.0] for t in ("<unk>", *first)] + vocab,
        **options,
    }


def word_piece_model(words: Sequence[str], prefix: str = "##", most: int = 100) -> dict[str, Any]:
    parts = _common_parts(words)
    later = [prefix + part for number, part in enumerate(parts) if number % 11]
    return {
        "type": "WordPiece",
        "vocab": _numbered(["[UNK]", "[CLS]", "[SEP]", *parts, *later]),
        "unk_token": "[UNK]",
        "continuing_subword_prefix": prefix,
        "max_input_chars_per_word": most,
    }


def _words() -> list[str]:
    return _text().split()


def _marked() -> list[str]:
    return [SPACE + word for word in _words()] + [SPACE * 9]


def _spanning() -> list[str]:
    """Mostly single words, with some merges across a space."""
    return [*_marked(), *[f">{SPACE}<", f"of{SPACE}the", f"1{SPACE}{SPACE}"] * 2, "\n\n\n"]


def _in_bytes() -> list[str]:
    return [spelled(word.encode()) for word in _words()] + ["Ġthe", "ĠĠ"]


def trained_sentencepiece(**options: Any) -> Case:
    import sentencepiece

    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_text().split("\n") * 2),
        model_writer=file,
        control_symbols=["<|endoftext|>"],
        **{
            "vocab_size": 700,
            "hard_vocab_limit": False,
            "minloglevel": 2,
            "num_threads": 1,
            **options,
        },
    )
    return SentencePieceCase(file.getvalue())


_ESCAPE = [replace(" ", SPACE)]
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_WORD_PIECES = {"type": "WordPiece", "prefix": "##", "cleanup": True}
_SUFFIX = {"type": "BPEDecoder", "suffix": "</w>"}
_FALLBACK = {"first": ["<unk>", *BYTE_TOKENS], "byte_fallback": True, "fuse_unk": True}
_ADDED = [added_token("<T>", rstrip=True), added_token("====", normalized=True)]
_BERT = {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]}
_JSON = {
    "tiny-llama": lambda: tokenizer_json(
        pair_model(_marked(), **_FALLBACK),
        normalizers=[{"type": "Prepend", "prepend": SPACE}, *_ESCAPE],
        decoder=fallback_decoder(_STRIP),
        added=_ADDED,
    ),
    "tiny-gemma": lambda: tokenizer_json(
        pair_model(_spanning(), **_FALLBACK),
        [split(" ", "MergedWithPrevious", kind="String")],
        _ESCAPE,
        fallback_decoder(),
    ),
    "tiny-mistral": lambda: tokenizer_json(
        pair_model(_marked(), **_FALLBACK),
        [metaspace("first", cuts=False)],
        (),
        fallback_decoder(_STRIP),
        _ADDED,
    ),
    # Some bytes have no token, so fallback bytes and the unknown token mix.
    "tiny-swapped": lambda: tokenizer_json(
        pair_model(_spanning(), ["<unk>", *BYTE_TOKENS[:128]], byte_fallback=True),
        (),
        _ESCAPE,
        fallback_decoder(),
    ),
    "tiny-fused": lambda: tokenizer_json(
        pair_model(_spanning(), fuse_unk=True), ["WhitespaceSplit", metaspace("first", cuts=False)]
    ),
    "tiny-dropped": lambda: tokenizer_json(
        pair_model(_spanning(), ()), [metaspace("never", cuts=False)]
    ),
    "tiny-suffix": lambda: tokenizer_json(
        pair_model(_words(), suffix="</w>"), ["Whitespace"], (), _SUFFIX
    ),
    "tiny-affixes": lambda: tokenizer_json(
        pair_model(_words(), prefix="##", suffix="</w>", ignore_merges=True), ["BertPreTokenizer"]
    ),
    "tiny-clip": lambda: tokenizer_json(
        pair_model(_in_bytes(), suffix="</w>"), ["WhitespaceSplit", byte_level()], (), byte_level()
    ),
    "tiny-bert": lambda: tokenizer_json(
        word_piece_model(_words(), most=12),
        ["BertPreTokenizer"],
        [{"type": "Lowercase"}],
        _WORD_PIECES,
        _ADDED,
        post_processor=_BERT,
    ),
    "tiny-bare-pieces": lambda: tokenizer_json(
        word_piece_model(_in_bytes(), prefix=""), [byte_level(prefix_space=True)], (), byte_level()
    ),
    "tiny-words": lambda: tokenizer_json(
        {
            "type": "WordLevel",
            "vocab": _numbered(["?!", *_words(), *texts.WORDS]),
            "unk_token": "?!",
        },
        [{"type": "CharDelimiterSplit", "delimiter": " "}, {"type": "FixedLength", "length": 7}],
    ),
    "tiny-t5": lambda: tokenizer_json(
        unigram_model(_marked(), ["</s>"]),
        ["WhitespaceSplit", metaspace()],
        [{"type": "NFKC"}],
        metaspace(),
        [added_token("</s>", special=True), added_token("<unk>", special=True), *_ADDED],
    ),
    "tiny-unigram-bytes": lambda: tokenizer_json(
        unigram_model(_spanning(), BYTE_TOKENS, byte_fallback=True),
        [metaspace(cuts=False)],
        (),
        fallback_decoder(_STRIP),
    ),
    "tiny-unigram-digits": lambda: tokenizer_json(
        unigram_model(["_" + word for word in _words()]),
        [{"type": "Digits", "individual_digits": False}, metaspace("never", sign="_")],
        (),
        metaspace("never", sign="_"),
    ),
}
_USERS = ["<T>", "====", "qz", "ken"]
_TRAINED = {
    "tiny-sp-unigram": {"user_defined_symbols": _USERS},
    "tiny-sp-bytes": {
        "byte_fallback": True,
        "split_by_whitespace": False,
        "remove_extra_whitespaces": False,
    },
    "tiny-sp-pairs": {
        "model_type": "bpe",
        "user_defined_symbols": _USERS,
        "character_coverage": 0.99,
    },
    "tiny-sp-suffix": {
        "model_type": "bpe",
        "treat_whitespace_as_suffix": True,
        "byte_fallback": True,
    },
    "tiny-sp-characters": {"model_type": "char", "add_dummy_prefix": False},
}
_MODEL_FILES = {
    "mistral": "mistral-v1.model",
    "t5-sp": "hub/t5/spiece.model",
    "xlmr-sp": "hub/xlmr/sentencepiece.bpe.model",
}
SYNTHETIC = (*_JSON, *_TRAINED)
PUBLISHED = ("bert", "mbert", "t5", "xlmr", "gemma-style", *_MODEL_FILES)
CPU_ONLY = ("t5-sp", "xlmr-sp", "tiny-sp-unigram", "tiny-sp-bytes")


def gemma_style() -> dict[str, Any]:
    """Gemma's own files are gated, so this is its pipeline around Mistral's vocabulary."""
    source = case("mistral").oracle
    tokens = [source.id_to_piece(id_) for id_ in range(len(source))]
    # As in Gemma, a token spans a space, and runs of line breaks are tokens.
    tokens += ["\n", "\n\n", f">{SPACE}", f">{SPACE}</"]
    ids = _numbered(tokens)
    halves = ((token[:at], token[at:]) for token in tokens[259:] for at in range(1, len(token)))
    model = {
        "type": "BPE",
        "vocab": ids,
        "merges": [(left, right) for left, right in halves if left in ids and right in ids],
        "unk_token": "<unk>",
        "byte_fallback": True,
        "fuse_unk": True,
    }
    added = [added_token(content, special=True) for content in tokens[:3]]
    stage = split(" ", "MergedWithPrevious", kind="String")
    return tokenizer_json(
        model, [stage], _ESCAPE, fallback_decoder(), [*added, added_token("<table>")]
    )


@cache
def case(name: str) -> Case:
    if name in _JSON:
        return FamilyCase(_JSON[name]())
    if name in _TRAINED:
        return trained_sentencepiece(**_TRAINED[name])
    if name in _MODEL_FILES:
        return SentencePieceCase(data.vocabulary(_MODEL_FILES[name]).read_bytes())
    if name == "gemma-style":
        return FamilyCase(gemma_style())
    folder = data.vocabulary(f"hub/{name}")
    return FamilyCase((folder / "tokenizer.json").read_text("utf-8"), folder)
