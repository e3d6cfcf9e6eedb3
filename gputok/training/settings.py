"""The arguments of `train` that decide its result, checked."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gputok.definition import Lowercase, Normalizer, StripAccents, UnicodeForm
from gputok.errors import InputError, UnsupportedError
from gputok.formats.fields import ID_LIMIT
from gputok.training import budget

MODELS = ("bpe",)
NORMALIZERS: dict[str, Normalizer] = {
    "nfc": UnicodeForm("NFC"),
    "nfd": UnicodeForm("NFD"),
    "nfkc": UnicodeForm("NFKC"),
    "nfkd": UnicodeForm("NFKD"),
    "lowercase": Lowercase(),
    "strip_accents": StripAccents(),
}


@dataclass(frozen=True)
class TrainingSettings:
    """Plain data, as the record of a training run stores it."""

    model: str
    vocab_size: int
    pattern: str | None
    special_tokens: tuple[str, ...]
    bos: str | None
    eos: str | None
    pad: str | None
    min_frequency: int
    max_token_length: int | None
    normalizer: tuple[str, ...] | None
    split_digits: bool
    prune_to: int | None  # the memory limit, if pieces may be pruned to fit it


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r:.80}.")
    if most is not None and value > most:
        raise InputError(f"{name} can be at most {most:,}, and is {value:,}.")
    return operator.index(value)


def checked_size(vocab_size: Any) -> int:
    return whole_number("vocab_size", vocab_size, 1, ID_LIMIT)


def checked_model(model: Any) -> str:
    if model not in MODELS:
        raise UnsupportedError(f"model={model!r:.80} cannot be trained. Use {', '.join(MODELS)}.")
    return str(model)


def checked_special_tokens(tokens: Any, roles: Mapping[str, Any]) -> tuple[str, ...]:
    """The tokens in their order, once each, then any that only `roles` names."""
    if isinstance(tokens, str | bytes | Mapping) or not isinstance(tokens, Iterable):
        raise InputError(f"special_tokens must be a list of strings, not {tokens!r:.80}.")
    named = [("special_tokens", token) for token in tokens]
    if isinstance(tokens, set | frozenset):
        named.sort(key=repr)  # the order of a set changes from run to run, and so would the ids
    named += [(role, token) for role, token in roles.items() if token is not None]
    for name, token in named:
        if not isinstance(token, str) or not token or any("\ud800" <= c <= "\udfff" for c in token):
            raise InputError(f"{name} needs text that is valid and not empty, not {token!r:.80}.")
    return tuple(dict.fromkeys(token for _, token in named))


def checked_normalizer(normalizer: Any) -> tuple[str, ...] | None:
    if normalizer is None:
        return None
    names = normalizer if isinstance(normalizer, list | tuple) else [normalizer]
    for name in names:
        if not isinstance(name, str) or name.lower() not in NORMALIZERS:
            raise InputError(
                f"No normalizer is called {name!r:.80}. Give one or a list of "
                f"{', '.join(NORMALIZERS)}."
            )
    return tuple(name.lower() for name in names)


def checked_memory_limit(memory_limit: Any, prune: bool) -> int:
    if memory_limit is None:
        if prune:
            raise InputError(
                "prune needs a memory_limit (--memory-limit), such as 8GB, so that the result "
                "does not depend on the machine."
            )
        return budget.default_limit()
    from gputok.corpus.options import parse_size

    limit = parse_size(memory_limit, "memory_limit")
    return whole_number("memory_limit", limit, 1, budget.LARGEST_LIMIT)
