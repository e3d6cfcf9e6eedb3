"""The BPE model of tokenizer.json, which vocab.json and merges.txt hold in two files."""

import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gputok.definition import BytePairModel, Model
from gputok.formats.fields import Field, is_id
from gputok.formats.ranks import merges_of_ranks
from gputok.formats.spelling import spell, unspell

Merges = tuple[tuple[int, int, int], ...]


def read_byte_pair_model(model: Field) -> BytePairModel:
    if model["dropout"].value:
        raise model["dropout"].unsupported("BPE dropout, which makes ids random")
    tokens, literal_ids = read_vocabulary(model["vocab"])
    ids: dict[str, int] = model["vocab"].value
    merges = read_merges(model["merges"].of(list), ids, model["merges"].item)

    # The next two settings matter only for a byte that has no token.
    lacks_bytes = any(spell(bytes([byte])) not in ids for byte in range(256))
    if model["byte_fallback"].of(bool, False) and lacks_bytes:
        raise model["byte_fallback"].unsupported("byte_fallback in a byte-level model")
    unknown = model["unk_token"]
    unknown_id = None if unknown.value is None else ids.get(unknown.of(str))
    if unknown.value is not None and unknown_id is None and lacks_bytes:
        raise unknown.expected("a token of model.vocab")

    return BytePairModel(
        tokens,
        merges,
        ignore_merges=model["ignore_merges"].of(bool, False),
        literal_ids=literal_ids,
        unknown_id=unknown_id,
        fuse_unknown=model["fuse_unk"].of(bool, False),
    )


def checked_ids(vocab: Field) -> dict[str, int]:
    ids: dict[str, int] = vocab.of(dict)
    if not all(map(is_id, ids.values())) or len(set(ids.values())) < len(ids):
        owners: dict[int, str] = {}
        for spelling in ids:
            owner = owners.setdefault(vocab[spelling].id(), spelling)
            if owner != spelling:
                raise vocab[spelling].damaged(f"{reprlib.repr(owner)} has the same id")
    return ids


def read_vocabulary(vocab: Field) -> tuple[tuple[bytes, ...], frozenset[int]]:
    """The real bytes of each id, and the ids that are not spelled in byte stand-ins."""
    ids = checked_ids(vocab)
    tokens = [b""] * (max(ids.values(), default=-1) + 1)
    literal_ids = set()
    for spelling, id_ in ids.items():
        token = unspell(spelling)
        if not token:
            token = Field(spelling, vocab.file, vocab.path).text().encode()
            literal_ids.add(id_)
        tokens[id_] = token
    return tuple(tokens), frozenset(literal_ids)


def read_merges(
    entries: Iterable[Any], ids: Mapping[str, int], place: Callable[[int], Field], prefix: str = ""
) -> Merges:
    """Each entry is "left right" or [left, right]. `place` says where the nth one stands.

    The merged token lacks the `prefix` of its right half.
    """
    merges = []
    for index, entry in enumerate(entries):
        if type(entry) is str and entry.startswith("#version"):
            continue
        try:
            left, right = entry.split(" ") if type(entry) is str else entry
            merge = ids[left], ids[right], ids[left + right[len(prefix) :]]
        except KeyError as error:
            missing = reprlib.repr(error.args[0])
            raise place(index).damaged(
                f"the merge needs {missing}, which is not in the vocabulary"
            ) from None
        except (TypeError, ValueError):
            raise place(index).expected("a merge of two tokens") from None
        if left and right:  # an empty symbol never occurs
            merges.append(merge)
    return tuple(merges)


def spellings_of(model: Model) -> Sequence[str | None]:
    """How a file spells each id, or None for an id that the model does not have."""
    if not isinstance(model, BytePairModel):
        return [token.decode() or None for token in model.tokens]
    return [
        token.decode() if id_ in model.literal_ids else spell(token) or None
        for id_, token in enumerate(model.tokens)
    ]


def write_byte_pair_model(model: BytePairModel) -> dict[str, Any]:
    spellings = spellings_of(model)
    merges = merges_of_ranks(model.tokens) if model.merges is None else model.merges
    return {
        "type": "BPE",
        "dropout": None,
        "unk_token": None if model.unknown_id is None else spellings[model.unknown_id],
        "continuing_subword_prefix": None,
        "end_of_word_suffix": None,
        "fuse_unk": model.fuse_unknown,
        "byte_fallback": False,
        "ignore_merges": model.ignore_merges or model.merges is None,
        "vocab": {spelling: id_ for id_, spelling in enumerate(spellings) if spelling is not None},
        "merges": [(spellings[left], spellings[right]) for left, right, _ in merges],
    }
