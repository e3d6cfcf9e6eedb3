"""tokenizer.json, the format of the tokenizers library."""

from collections.abc import Callable, Mapping
from typing import Any

from gputok.definition import (
    AddedToken,
    BertNormalizer,
    ByteDecoder,
    ByteLevel,
    BytePairModel,
    Decoder,
    Definition,
    Metaspace,
    Model,
    Nmt,
    Normalizer,
    Replace,
    SplitStage,
    Strip,
    StripAccents,
    UnigramModel,
)
from gputok.errors import UnsupportedError
from gputok.formats import character_models
from gputok.formats.added_tokens import read_added_token, renumber
from gputok.formats.byte_pair_model import read_byte_pair_model, write_byte_pair_model
from gputok.formats.decoders import read_decoders, write_decoders
from gputok.formats.fields import Field
from gputok.formats.normalizers import read_normalizers, write_normalizers
from gputok.formats.spelling import unspell
from gputok.formats.stages import flatten, read_stages, write_stages
from gputok.formats.templates import read_template, write_template

_MODEL_READERS: dict[str, Callable[[Field], Model]] = {
    "BPE": character_models.read_character_pair_model,
    "WordPiece": character_models.read_word_piece_model,
    "WordLevel": character_models.read_word_level_model,
    "Unigram": character_models.read_unigram_model,
}


def read_tokenizer_json(root: Field, *, keep_ids: bool = False) -> Definition:
    """`keep_ids` trusts the added tokens' ids, which is right for the JSON of a live object."""
    if root["version"].of(str, "1.0") != "1.0":
        raise root["version"].unsupported(f"version {root['version'].value!r} of tokenizer.json")
    kind = _model_type(root["model"])
    if kind not in _MODEL_READERS:
        raise root["model"].unsupported(f"the model {kind!r}")
    normalizers = read_normalizers(root["normalizer"].value, str(root["normalizer"]))
    stages = read_stages(root["pre_tokenizer"])
    _check_first_prefix(normalizers, stages, root["pre_tokenizer"])
    model = _read_model(root["model"], kind, any(isinstance(s, ByteLevel) for s in stages))
    entries = [] if root["added_tokens"].value is None else root["added_tokens"].items()
    added = tuple(read_added_token(entry, entry["id"].id()) for entry in entries)
    definition = Definition(
        model,
        stages,
        added if keep_ids else renumber(added, *_numbering(model, root["model"]["vocab"].value)),
        normalizers,
        read_template(root["post_processor"]),
        (_read_byte_decoder if isinstance(model, BytePairModel) else read_decoders)(
            root["decoder"]
        ),
    )
    fixed = [item.content for item in definition.template.single if isinstance(item.content, tuple)]
    if (largest := max(sum(fixed, ()), default=-1)) >= definition.vocab_size:
        raise root["post_processor"].damaged(f"it adds id {largest}, which is past the vocabulary")
    return definition


def _model_type(model: Field) -> str:
    if model["type"].value is not None:
        return model["type"].of(str)
    # Old files do not say, but each model has keys of its own.
    if "max_input_chars_per_word" in model.value:
        return "WordPiece"
    if isinstance(model["vocab"].value, list):
        return "Unigram"
    return "WordLevel" if model.value.keys() == {"vocab", "unk_token"} else "BPE"


def _read_model(model: Field, kind: str, byte_level: bool) -> Model:
    has_affix = model["continuing_subword_prefix"].value or model["end_of_word_suffix"].value
    if byte_level and kind == "BPE" and not has_affix:
        return read_byte_pair_model(model)
    if byte_level and model["byte_fallback"].value:
        raise model["byte_fallback"].unsupported("byte_fallback in a byte-level model")
    return _MODEL_READERS[kind](model)


def _numbering(model: Model, vocab: Any) -> tuple[Mapping[str, int], int]:
    """The id of each spelling, and the number of entries in the file's `vocab`."""
    if isinstance(model, UnigramModel):
        return character_models.ids_by_spelling(model), len(vocab)
    return vocab, len(vocab)


def _check_first_prefix(
    normalizers: tuple[Normalizer, ...], stages: tuple[SplitStage, ...], place: Field
) -> None:
    """tokenizers takes "first" to mean the offset 0 before normalizing, which we do not track."""

    def moves_the_start(step: Normalizer, replacement: str) -> bool:
        if not isinstance(step, Replace):
            removes = isinstance(step, BertNormalizer | StripAccents | Nmt)
            return removes or (isinstance(step, Strip) and step.left)
        is_single = step.pattern.dialect == "literal" and len(step.pattern.source) == 1
        return not step.content or not (is_single or step.content[0] in (" ", replacement))

    for number, stage in enumerate(stages):
        if not isinstance(stage, Metaspace) or stage.prepend != "first":
            continue
        if any(number or moves_the_start(step, stage.replacement) for step in normalizers):
            raise place.unsupported('prepend_scheme "first" after steps that can move the start')


def _read_byte_decoder(decoder: Field) -> tuple[Decoder, ...]:
    for step in flatten(decoder, "decoders"):
        if step["type"].value != "ByteLevel":
            raise step.unsupported(f"the decoder {step['type'].value!r}")
    # Without a decoder tokenizers shows the stand-ins, which is never the text that was encoded.
    return (ByteDecoder(),)


def write_tokenizer_json(definition: Definition) -> dict[str, Any]:
    stages, normalizer = definition.stages, write_normalizers(definition.normalizers)
    if isinstance(definition.model, BytePairModel):
        model = write_byte_pair_model(definition.model)
        if not any(isinstance(stage, ByteLevel) for stage in stages):
            stages = (*stages, ByteLevel(use_regex=False))
    else:
        model = character_models.write_character_model(definition.model)
    added = tuple(sorted(definition.added_tokens, key=lambda token: token.id))
    vocab, size = _numbering(definition.model, model["vocab"])
    if renumber(added, vocab, size) != added:
        if not isinstance(definition.model, BytePairModel):
            raise UnsupportedError(
                "tokenizer.json numbers this model's added tokens one after another, and "
                "these leave a gap; give them the next free ids, or pickle the tokenizer instead"
            )
        vocab = model["vocab"] = _pin_ids(added, vocab, model["ignore_merges"])
    for token in added:
        if token.verbatim and any(
            getattr(s, "add_dummy_prefix", 0) for s in definition.normalizers
        ):
            raise UnsupportedError(
                f"tokenizer.json cannot hold the user-defined symbol {token.content!r}, "
                "which it would seek only after a space; save the tokenizer as X.model instead"
            )
    names = {id_: name for name, id_ in vocab.items()} | {t.id: t.content for t in added}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": token.id, **write_added_token(token)} for token in added],
        "normalizer": normalizer,
        "pre_tokenizer": write_stages(stages),
        "post_processor": write_template(definition.template, names),
        "decoder": write_decoders(definition.decoders),
        "model": model,
    }


def write_added_token(token: AddedToken) -> dict[str, Any]:
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return {"content": token.content, **{flag: getattr(token, flag) for flag in flags}}


def _pin_ids(
    added: tuple[AddedToken, ...], vocab: Mapping[str, int], ignore_merges: bool
) -> dict[str, int]:
    """Lists the added tokens in the vocabulary too, which keeps them from being renumbered."""
    ids = dict(vocab)
    names = {id_: name for name, id_ in vocab.items()}
    for token in added:
        problem = None
        if ids.setdefault(token.content, token.id) != token.id:
            problem = f"tokenizers would take it for the token with id {ids[token.content]}"
        elif names.setdefault(token.id, token.content) != token.content:
            problem = f"it shares its id with {names[token.id]!r}"
        elif ignore_merges and token.content not in vocab and _could_be_a_piece(token):
            problem = "tokenizers would give its id for text that is not this token"
        if problem:
            raise UnsupportedError(
                f"tokenizer.json cannot hold the added token {token.content!r} with id "
                f"{token.id}: {problem}; leave that token out, or pickle the tokenizer instead"
            )
    return dict(sorted(ids.items(), key=lambda entry: entry[1]))


def _could_be_a_piece(token: AddedToken) -> bool:
    """Whether a whole piece can spell this token although the token was not matched there."""
    spelled = unspell(token.content)
    if spelled is None:
        return False
    if spelled == token.content.encode():
        return token.single_word
    return spelled.decode(errors="ignore").encode() == spelled
