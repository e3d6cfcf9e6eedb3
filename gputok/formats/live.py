"""Tokenizer objects of other libraries, recognised by their attributes so that none is imported."""

from dataclasses import replace
from typing import Any

from gputok import patterns
from gputok.definition import Definition, Pattern
from gputok.errors import InputError, UnsupportedError
from gputok.formats.added_tokens import with_special_tokens
from gputok.formats.configs import Configs, default_chat_template, read_settings
from gputok.formats.fields import Field, parse_json
from gputok.formats.ranks import model_of_ranks, rank_definition
from gputok.formats.sentencepiece import read_sentencepiece
from gputok.formats.tokenizer_json import read_tokenizer_json


def read_live(source: Any) -> Definition:
    name = f"the {type(source).__name__} object"
    if hasattr(source, "_mergeable_ranks"):
        pattern = Pattern(source._pat_str, "tiktoken")
        patterns.check(pattern)
        definition = rank_definition(model_of_ranks(source._mergeable_ranks, name), pattern)
        return with_special_tokens(definition, source._special_tokens)
    if hasattr(source, "backend_tokenizer"):
        return replace(
            _read_tokenizers(source.backend_tokenizer, name),
            bos_id=source.bos_token_id,
            eos_id=source.eos_token_id,
            pad_id=source.pad_token_id,
            chat_template=default_chat_template(Field(source.chat_template, name)),
            settings=read_settings(lambda key: getattr(source, key, None)),
        )
    if hasattr(source, "to_str"):
        return _read_tokenizers(source, name)
    if hasattr(source, "serialized_model_proto"):
        return read_sentencepiece(source.serialized_model_proto(), name, Configs.read(None))
    if hasattr(source, "save_pretrained"):
        raise UnsupportedError(
            f"{name} is not backed by the tokenizers library; load its folder or Hub id instead"
        )
    raise InputError(
        f"cannot load a tokenizer from {name}; give a path, a Hub id, a tiktoken encoding's name, "
        "or a tiktoken, tokenizers, transformers or sentencepiece tokenizer"
    )


def _read_tokenizers(tokenizer: Any, name: str) -> Definition:
    try:
        text = tokenizer.to_str()
    except Exception as error:  # tokenizers raises nothing narrower
        raise UnsupportedError(f"{name} has a part written in Python ({error})") from None
    # These are the floats that the object holds, so they are read exactly.
    return read_tokenizer_json(parse_json(text.encode(), name, float), keep_ids=True)
