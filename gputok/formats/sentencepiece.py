"""SentencePiece's .model file."""

import math
from array import array
from dataclasses import replace
from enum import IntEnum
from typing import Any, TypeVar

from gputok.definition import (
    AddedToken,
    ByteFallbackDecoder,
    CharacterPairModel,
    Decoder,
    Definition,
    FuseDecoder,
    ReplaceDecoder,
    SentencePieceNormalizer,
    StripDecoder,
    Template,
    TemplateItem,
    UnigramModel,
)
from gputok.errors import UnsupportedError
from gputok.formats.configs import Configs
from gputok.formats.fields import Field
from gputok.formats.wire import Value, read_fields, write_fields
from gputok.unicode.normalization_charsmap import split_charsmap

T = TypeVar("T")

# Field numbers: of the file, a token, the trainer's settings, and the normalizer's.
_TOKENS, _TRAINER, _NORMALIZER, _DENORMALIZER = 1, 2, 3, 5
_TEXT, _SCORE, _KIND = 1, 2, 3
_METHOD, _SIZE, _SPACE_LAST, _BYTE_FALLBACK, _UNKNOWN_ID, _UNKNOWN_TEXT = 3, 4, 24, 35, 40, 45
_ROLES = {"bos_id": (41, 46, b"<s>"), "eos_id": (42, 47, b"</s>"), "pad_id": (43, 48, b"<pad>")}
_CHARSMAP, _DUMMY_PREFIX, _TIDY_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5

_UNIGRAM, _PAIRS, _CHARACTERS = 1, 2, 4  # methods
_BYTE_TOKENS = frozenset(b"<0x%02X>" % byte for byte in range(256))


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def read_sentencepiece(data: bytes, name: object, configs: Configs) -> Definition:
    file = Field(None, str(name))
    try:
        definition = _read(data, file)
    except ValueError as error:
        if type(error) not in (ValueError, UnicodeDecodeError):  # one of ours
            raise
        raise file.damaged(f"this SentencePiece model is damaged or cut short ({error})") from None
    # The ids in config.json are not used: some models number their tokens anew there.
    opening, closing = (
        (TemplateItem((id_,)),)
        if id_ is not None and configs.tokenizer[key].of(bool, False)
        else ()
        for key, id_ in (("add_bos_token", definition.bos_id), ("add_eos_token", definition.eos_id))
    )
    single = (*opening, TemplateItem("A"), *closing)
    second = [replace(item, type_id=1) for item in (*opening, TemplateItem("B"), *closing)]
    template = Template(single, (*single, *second))
    settings = configs.apply(definition).settings
    return replace(
        definition, template=template, chat_template=configs.chat_template, settings=settings
    )


def _get(fields: dict[int, Value], number: int, default: T) -> T:
    value = fields.get(number, default)
    if not isinstance(value, type(default)):
        raise ValueError(f"field {number} is of the wrong kind")
    return value


def _read(data: bytes, file: Field) -> Definition:
    tokens: list[bytes] = []
    scores: list[float] = []
    ids: dict[int, list[int]] = {kind: [] for kind in Kind}
    parts: dict[int, dict[int, Value]] = {}
    for number, value in read_fields(data):
        fields = dict(read_fields(value)) if isinstance(value, bytes) and number <= 5 else {}
        if number == _TOKENS:
            ids.get(_get(fields, _KIND, 1), ids[Kind.NORMAL]).append(len(tokens))
            tokens.append(_get(fields, _TEXT, b""))
            scores.append(_get(fields, _SCORE, 0.0))
        else:
            parts.setdefault(number, {}).update(fields)
    # These follow the tokens, so a file that was cut between two fields lacks them.
    if _TRAINER not in parts or _NORMALIZER not in parts:
        raise ValueError("its settings are missing")
    trainer = parts[_TRAINER]
    byte_fallback = bool(_get(trainer, _BYTE_FALLBACK, 0))
    _check(tokens, scores, ids, byte_fallback)
    if parts.get(_DENORMALIZER, {}).get(_CHARSMAP):
        raise file.unsupported("a SentencePiece denormalizer")

    texts = [token.decode() for token in tokens]
    added = [AddedToken(i, texts[i], special=True) for i in ids[Kind.UNKNOWN] + ids[Kind.CONTROL]]
    users, (unknown_id,) = ids[Kind.USER_DEFINED], ids[Kind.UNKNOWN]
    literal_ids = frozenset(range(len(tokens))).difference(ids[Kind.NORMAL])
    model: UnigramModel | CharacterPairModel
    if (method := _get(trainer, _METHOD, _UNIGRAM)) == _UNIGRAM:
        for id_ in users:  # above any ordinary path through the same text
            scores[id_] = array("f", [0.1 * (len(tokens[id_]) - 1)])[0]
        literal_ids = literal_ids.difference(users)
        model = UnigramModel(
            tuple(tokens), tuple(scores), unknown_id, byte_fallback, True, literal_ids
        )
    elif method in (_PAIRS, _CHARACTERS):
        _check_mergeable(texts, ids, method, file)
        added += [AddedToken(id_, texts[id_], normalized=True, verbatim=True) for id_ in users]
        model = CharacterPairModel(
            tuple(tokens), None, tuple(scores), unknown_id, True, byte_fallback,
            literal_ids=literal_ids,
        )  # fmt: skip
    else:
        raise file.unsupported("a SentencePiece model of whole words")

    settings = parts[_NORMALIZER]
    normalizer = SentencePieceNormalizer(
        _get(settings, _CHARSMAP, b""),
        add_dummy_prefix=bool(_get(settings, _DUMMY_PREFIX, 1)),
        remove_extra_whitespaces=bool(_get(settings, _TIDY_SPACES, 1)),
        escape_whitespaces=bool(_get(settings, _ESCAPE_SPACES, 1)),
        treat_whitespace_as_suffix=bool(_get(trainer, _SPACE_LAST, 0)),
        user_symbols=tuple(texts[id_] for id_ in users),
    )
    if normalizer.charsmap:
        with file.blamed():
            split_charsmap(normalizer.charsmap)
    controls = {tokens[id_]: id_ for id_ in ids[Kind.CONTROL]}
    roles: dict[str, Any] = {
        role: controls.get(_get(trainer, number, default) or default)
        for role, (_, number, default) in _ROLES.items()
    }
    return Definition(
        model,
        added_tokens=tuple(sorted(added, key=lambda token: token.id)),
        normalizers=(normalizer,),
        decoders=_decoders(normalizer, byte_fallback),
        specials_hide=False,
        **roles,
    )


def _check(
    tokens: list[bytes], scores: list[float], ids: dict[int, list[int]], byte_fallback: bool
) -> None:
    if len(ids[Kind.UNKNOWN]) != 1:
        raise ValueError("it does not have exactly one unknown token")
    if not all(tokens) or len(set(tokens)) < len(tokens):
        raise ValueError("a token is empty or listed twice")
    if not all(map(math.isfinite, scores)):
        raise ValueError("a score is not a number")
    if {tokens[id_] for id_ in ids[Kind.BYTE]} != (_BYTE_TOKENS if byte_fallback else set()):
        raise ValueError("its byte tokens do not fit its byte_fallback setting")


def _check_mergeable(texts: list[str], ids: dict[int, list[int]], method: int, file: Field) -> None:
    """Refuses the edited vocabularies in which SentencePiece merges what it cannot give out."""
    normal = {texts[id_] for id_ in ids[Kind.NORMAL]}
    if method == _CHARACTERS and any(len(text) > 1 for text in normal):
        raise file.unsupported("a character model with longer tokens")
    known = normal.union(texts[id_] for id_ in ids[Kind.USER_DEFINED])
    if lacking := set("".join(normal)) - known:
        raise file.unsupported(f"BPE in which {min(lacking)!r} is part of a token but no token")
    parts = normal.union(texts[id_] for id_ in ids[Kind.UNUSED])
    for text in (texts[id_] for id_ in ids[Kind.UNUSED]):
        splits = ((text[:at], text[at:]) for at in range(1, len(text)))
        if len(text) == 1 or any(parts.issuperset(split) for split in splits):
            raise file.unsupported(f"BPE that merges through the unused token {text!r}")


def _decoders(normalizer: SentencePieceNormalizer, byte_fallback: bool) -> tuple[Decoder, ...]:
    steps: list[Decoder] = [ReplaceDecoder("\u2581", " ")]
    steps += [ByteFallbackDecoder(), FuseDecoder()] if byte_fallback else [FuseDecoder()]
    if normalizer.add_dummy_prefix:
        last = normalizer.treat_whitespace_as_suffix
        steps.append(StripDecoder(" ", int(not last), int(last)))
    return tuple(steps)


def write_sentencepiece(definition: Definition) -> bytes:
    """The file has no room for a template. All else must come back from it as it is."""
    refusal = UnsupportedError(
        "a SentencePiece model would not give this tokenizer's ids: only one that came from such "
        "a file, with no tokens added, fits it; save it as X.json instead, or pickle it"
    )
    model, normalizer = definition.model, next(iter(definition.normalizers), None)
    if not (
        isinstance(model, UnigramModel | CharacterPairModel)
        and isinstance(normalizer, SentencePieceNormalizer)
        and len(model.scores) == len(model.tokens) == definition.vocab_size
        and model.unknown_id is not None
    ):
        raise refusal
    kinds = {
        i: Kind.BYTE if model.tokens[i] in _BYTE_TOKENS else Kind.UNUSED for i in model.literal_ids
    }
    users = {symbol.encode() for symbol in normalizer.user_symbols}
    kinds |= {id_: Kind.USER_DEFINED for id_, token in enumerate(model.tokens) if token in users}
    kinds |= {token.id: Kind.CONTROL for token in definition.added_tokens if token.special}
    kinds[model.unknown_id] = Kind.UNKNOWN
    trainer: dict[int, Value] = {
        _METHOD: _UNIGRAM if isinstance(model, UnigramModel) else _PAIRS,
        _SIZE: len(model.tokens),
        _SPACE_LAST: normalizer.treat_whitespace_as_suffix,
        _BYTE_FALLBACK: model.byte_fallback,
        _UNKNOWN_ID: model.unknown_id,
        _UNKNOWN_TEXT: model.tokens[model.unknown_id],
    }
    for role, (id_field, text_field, _) in _ROLES.items():
        id_ = getattr(definition, role)
        trainer |= {id_field: -1} if id_ is None else {id_field: id_, text_field: model.tokens[id_]}
    settings: dict[int, Value] = {
        _CHARSMAP: normalizer.charsmap,
        _DUMMY_PREFIX: normalizer.add_dummy_prefix,
        _TIDY_SPACES: normalizer.remove_extra_whitespaces,
        _ESCAPE_SPACES: normalizer.escape_whitespaces,
    }
    entries = (
        write_fields({_TEXT: token, _SCORE: float(score), _KIND: kinds.get(id_, Kind.NORMAL)})
        for id_, (token, score) in enumerate(zip(model.tokens, model.scores, strict=True))
    )
    data = b"".join(write_fields({_TOKENS: entry}) for entry in entries)
    data += write_fields({_TRAINER: write_fields(trainer), _NORMALIZER: write_fields(settings)})
    try:
        copy = _read(data, Field(None, "the model"))
    except ValueError:
        raise refusal from None
    if copy != replace(definition, template=Template(), chat_template=None):
        raise refusal
    return data
