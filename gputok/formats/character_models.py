"""The models of tokenizer.json that work on characters."""

import math
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any, assert_never

from gputok.definition import (
    CharacterModel,
    CharacterPairModel,
    UnigramModel,
    WordLevelModel,
    WordPieceModel,
)
from gputok.errors import GputokWarning, UnsupportedError
from gputok.formats.byte_pair_model import checked_ids, read_merges
from gputok.formats.fields import Field
from gputok.formats.scores import to_write


def read_character_pair_model(model: Field) -> CharacterPairModel:
    if model["dropout"].value:
        raise model["dropout"].unsupported("BPE dropout, which makes ids random")
    prefix = model["continuing_subword_prefix"].of(str, "")
    suffix = model["end_of_word_suffix"].of(str, "")
    byte_fallback = model["byte_fallback"].of(bool, False)
    if byte_fallback and (prefix or suffix):
        raise model["byte_fallback"].unsupported("byte_fallback with a prefix or a suffix")
    return CharacterPairModel(
        _read_tokens(model["vocab"]),
        read_merges(model["merges"].of(list), model["vocab"].value, model["merges"].item, prefix),
        unknown_id=_read_unknown(model),
        fuse_unknown=model["fuse_unk"].of(bool, False),
        byte_fallback=byte_fallback,
        continuing_prefix=prefix,
        end_suffix=suffix,
        ignore_merges=model["ignore_merges"].of(bool, False),
    )


def read_word_piece_model(model: Field) -> WordPieceModel:
    most = model["max_input_chars_per_word"]
    if most.of(int) < 0:
        raise most.expected("a number that is not negative")
    return WordPieceModel(
        _read_tokens(model["vocab"]),
        _read_unknown(model),
        model["continuing_subword_prefix"].text(),
        most.value,
    )


def read_word_level_model(model: Field) -> WordLevelModel:
    return WordLevelModel(_read_tokens(model["vocab"]), _read_unknown(model))


def read_unigram_model(model: Field) -> UnigramModel:
    tokens, scores = [], []
    for index, entry in enumerate(model["vocab"].of(list)):
        try:
            token, score = entry
            tokens.append(token.encode())
            scores.append(float(score))
            is_sound = type(score) in (int, float) and math.isfinite(score)
        except (AttributeError, OverflowError, TypeError, ValueError):
            is_sound = False
        if not is_sound:
            raise model["vocab"].item(index).expected("a token and its score")
    unknown = model["unk_id"]
    if unknown.value is None:
        _warn_of_dropping(unknown, "there is no unknown token")
    elif unknown.id() >= len(tokens):
        raise unknown.expected("an id of model.vocab")
    return UnigramModel(
        tuple(tokens), tuple(scores), unknown.value, model["byte_fallback"].of(bool, False)
    )


def _read_tokens(vocab: Field) -> tuple[bytes, ...]:
    ids = checked_ids(vocab)
    tokens = [b""] * (max(ids.values(), default=-1) + 1)
    for spelling, id_ in ids.items():
        try:
            tokens[id_] = spelling.encode()
        except UnicodeEncodeError:
            raise vocab.damaged(f"{reprlib.repr(spelling)} has a lone surrogate") from None
    return tuple(tokens)


def _read_unknown(model: Field) -> int | None:
    unknown = model["unk_token"]
    if unknown.value is None:
        return None
    id_: int | None = model["vocab"].value.get(unknown.of(str))
    if id_ is None:
        _warn_of_dropping(unknown, f"{reprlib.repr(unknown.value)} is not in the vocabulary")
    return id_


def _warn_of_dropping(place: Field, cause: str) -> None:
    warnings.warn(
        f"{place}: {cause}, so text that the vocabulary cannot spell is left out, where "
        "tokenizers would fail. Give the model an unknown token to see such text.",
        GputokWarning,
        stacklevel=2,
    )


def ids_by_spelling(model: CharacterModel) -> Mapping[str, int]:
    return {token.decode(): id_ for id_, token in enumerate(model.tokens) if token}


def write_character_model(model: CharacterModel) -> dict[str, Any]:
    spellings = [token.decode() for token in model.tokens]
    unknown = None if model.unknown_id is None else spellings[model.unknown_id]
    if isinstance(model, UnigramModel):
        if model.single_precision:
            raise UnsupportedError(
                "tokenizers sums a Unigram model's scores otherwise than SentencePiece does, so "
                "tokenizer.json would not give this tokenizer's ids; save it as X.model instead"
            )
        return {
            "type": "Unigram",
            "unk_id": model.unknown_id,
            "vocab": list(zip(spellings, map(to_write, model.scores), strict=True)),
            "byte_fallback": model.byte_fallback,
        }
    vocab = ids_by_spelling(model)
    # These two models must name an unknown token, even if they do not have it.
    named = "[UNK]" if unknown is None else unknown
    match model:
        case WordLevelModel():
            return {"type": "WordLevel", "vocab": vocab, "unk_token": named}
        case WordPieceModel():
            return {
                "type": "WordPiece",
                "unk_token": named,
                "continuing_subword_prefix": model.continuing_prefix,
                "max_input_chars_per_word": model.most_characters,
                "vocab": vocab,
            }
        case CharacterPairModel():
            return {
                "type": "BPE",
                "dropout": None,
                "unk_token": unknown,
                "continuing_subword_prefix": model.continuing_prefix or None,
                "end_of_word_suffix": model.end_suffix or None,
                "fuse_unk": model.fuse_unknown,
                "byte_fallback": model.byte_fallback,
                "ignore_merges": model.ignore_merges,
                "vocab": vocab,
                "merges": _listed_merges(model, spellings),
            }
    assert_never(model)


def _listed_merges(model: CharacterPairModel, spellings: list[str]) -> list[tuple[str, str]]:
    if model.merges is not None:
        return [(spellings[left], spellings[right]) for left, right, _ in model.merges]
    warnings.warn(
        "Of merges with equal scores SentencePiece takes the leftmost, which tokenizer.json cannot "
        "say, so rare texts may get other ids from it. Save as X.model for an exact copy.",
        GputokWarning,
        stacklevel=2,
    )
    scores = {t: model.scores[i] for i, t in enumerate(spellings) if i not in model.literal_ids}
    # Longer first, so that a run of one character grows from its left end, as it does there.
    return [
        (token[:at], token[at:])
        for token in sorted(scores, key=lambda token: (-scores[token], -len(token)))
        for at in range(len(token) - 1, 0, -1)
        if token[:at] in scores and token[at:] in scores
    ]
