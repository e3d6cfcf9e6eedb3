"""Ids back to bytes."""

import operator
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gputok import native
from gputok.definition import Definition
from gputok.errors import InputError
from gputok.lazy import lazy


def token_table(definition: Definition) -> list[bytes | None]:
    """What each id spells, or None if it has no token. An added token wins over the model."""
    model = definition.model
    tokens: list[bytes | None] = [token or None for token in model.tokens]
    tokens += [None] * (definition.vocab_size - len(tokens))
    for id_ in model.literal_ids:
        tokens[id_] = model.tokens[id_]
    for token in definition.added_tokens:
        tokens[token.id] = token.content.encode()
    return tokens


class Decoder:
    def __init__(self, definition: Definition, *, skip_special_tokens: bool) -> None:
        self.tokens = token_table(definition)
        if skip_special_tokens:
            for token in definition.added_tokens:
                if token.special:
                    self.tokens[token.id] = b""

    @lazy
    def _spellings(self) -> Any:
        if not native.available():
            return None
        present = [token or b"" for token in self.tokens]
        lengths = np.fromiter(map(len, [b"", *present]), np.uint32, len(present) + 1)
        arrays = SimpleNamespace(
            data=np.frombuffer(b"".join([*present, bytes(16)]), np.uint8),
            offsets=np.cumsum(lengths, dtype=np.uint32),
            missing=np.array([token is None for token in self.tokens], np.bool_),
        )
        return native.extension().Spellings(arrays)

    def decode(self, ids: Any) -> bytes:
        spellings = self._spellings
        joined = spellings.join_list(ids) if spellings and type(ids) is list else None
        if joined is None:
            ids = _as_array(ids)
            if spellings is None or ids.dtype == object:
                joined = self._join_in_python(ids.tolist())
            elif ids.dtype == np.int32:
                joined = spellings.join_int32(np.ascontiguousarray(ids))
            else:
                joined = spellings.join_int64(np.ascontiguousarray(ids, np.int64))
        if isinstance(joined, bytes):
            return joined
        raise InputError(
            f"id {ids[joined]} at position {joined} is not in the vocabulary, whose ids are below "
            f"{len(self.tokens)}. Check that these ids came from this tokenizer."
        )

    def _join_in_python(self, ids: list[int]) -> bytes | int:
        tokens = [self.tokens[id_] if 0 <= id_ < len(self.tokens) else None for id_ in ids]
        return tokens.index(None) if None in tokens else b"".join(filter(None, tokens))


def on_host(ids: Any) -> Any:
    """A torch tensor or an Arrow array of ids as NumPy. Anything else is left as it is."""
    if hasattr(ids, "detach"):
        return ids.detach().cpu().numpy()
    return np.asarray(ids) if hasattr(ids, "to_pylist") else ids


def _as_array(ids: Any) -> NDArray[Any]:
    ids = on_host(ids)
    if isinstance(ids, np.ndarray) and ids.ndim == 1 and ids.dtype.kind in "iu":
        return ids
    sequence = isinstance(ids, Iterable) and not isinstance(ids, str | bytes | Mapping)
    if not sequence or getattr(ids, "ndim", 1) != 1:
        raise InputError(
            f"ids must be a flat sequence of integers, not this {type(ids).__name__}. "
            "For one id pass [id], and for several rows use decode_batch."
        )
    numbers = []
    for position, id_ in enumerate(ids):
        try:
            numbers.append(operator.index(id_))
        except TypeError:
            raise InputError(
                f"The id at position {position} is a {type(id_).__name__}, not an integer. "
                "For several rows use decode_batch."
            ) from None
    fits = all(-(2**63) <= number < 2**63 for number in numbers)
    return np.array(numbers, np.int64 if fits else object)
