"""The "normalizer" of tokenizer.json, to and from the Definition's normalizers."""

import base64
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, TypeVar, assert_never

from gputok import patterns
from gputok.definition import (
    BertNormalizer,
    Lowercase,
    Nmt,
    Normalizer,
    Pattern,
    Precompiled,
    Prepend,
    Replace,
    SentencePieceNormalizer,
    Strip,
    StripAccents,
    UnicodeForm,
)
from gputok.errors import InputError, UnsupportedError
from gputok.unicode.normalization_charsmap import split_charsmap

T = TypeVar("T")

_PLAIN: dict[str, Normalizer] = {
    "NFC": UnicodeForm("NFC"),
    "NFD": UnicodeForm("NFD"),
    "NFKC": UnicodeForm("NFKC"),
    "NFKD": UnicodeForm("NFKD"),
    "Lowercase": Lowercase(),
    "StripAccents": StripAccents(),
    "Nmt": Nmt(),
}
# The other types, by a field that only they have. Old files leave the type out.
_TYPE_WITH_FIELD = {
    "normalizers": "Sequence",
    "clean_text": "BertNormalizer",
    "pattern": "Replace",
    "prepend": "Prepend",
    "strip_left": "Strip",
    "precompiled_charsmap": "Precompiled",
}
_KIND_NAMES = {bool: "true or false", str: "a string", list: "a list", dict: "an object"}
_REMEDY = "correct the file, or get a fresh copy"


def read_normalizers(node: object, where: str = "normalizer") -> tuple[Normalizer, ...]:
    """The normalizers of a parsed JSON node, with sequences flattened. `where` names the node."""
    found = []
    pending = [] if node is None else [(node, where)]
    while pending:
        node, where = pending.pop()
        if not isinstance(node, dict):
            raise InputError(f"{where} must be an object; {_REMEDY}.")
        implied = [name for key, name in _TYPE_WITH_FIELD.items() if key in node]
        name = implied[0] if implied and "type" not in node else _field(node, "type", str, where)
        if name == "Sequence":
            members = enumerate(_field(node, "normalizers", list, where))
            pending += reversed([(member, f"{where}.normalizers[{i}]") for i, member in members])
        else:
            found.append(_read_one(name, node, where))
    return tuple(found)


def _field(node: dict[str, Any], key: str, kind: type[T], where: str) -> T:
    value = node.get(key)
    if not isinstance(value, kind):
        problem = f"must be {_KIND_NAMES[kind]}" if key in node else "is missing"
        raise InputError(f"{where}.{key} {problem}; {_REMEDY}.")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InputError(f"{where}.{key} holds half a surrogate pair; {_REMEDY}.") from None
    return value


def _read_one(name: str, node: dict[str, Any], where: str) -> Normalizer:
    def flag(key: str) -> bool:
        return _field(node, key, bool, where)

    match name:
        case "BertNormalizer":
            accents = "lowercase" if node.get("strip_accents") is None else "strip_accents"
            return BertNormalizer(
                flag("clean_text"), flag("handle_chinese_chars"), flag(accents), flag("lowercase")
            )
        case "Replace":
            pattern = _read_pattern(_field(node, "pattern", dict, where), f"{where}.pattern")
            return Replace(pattern, _field(node, "content", str, where))
        case "Prepend":
            return Prepend(_field(node, "prepend", str, where))
        case "Strip":
            return Strip(flag("strip_left"), flag("strip_right"))
        case "Precompiled":
            encoded = _field(node, "precompiled_charsmap", str, where)
            try:
                charsmap = base64.b64decode(encoded, validate=True)
            except ValueError:
                raise InputError(
                    f"{where}.precompiled_charsmap is not base64; {_REMEDY}."
                ) from None
            split_charsmap(charsmap, f"{where}.precompiled_charsmap")
            return Precompiled(charsmap)
    if name in _PLAIN:
        return _PLAIN[name]
    known = ", ".join(sorted([*_PLAIN, *_TYPE_WITH_FIELD.values()]))
    raise UnsupportedError(
        f"{where} is the normalizer {name!r}, which gputok does not implement. It has {known}."
    )


def _read_pattern(node: dict[str, Any], where: str) -> Pattern:
    if "Regex" in node:
        pattern = Pattern(_field(node, "Regex", str, where), "tokenizers")
    else:
        pattern = Pattern(_field(node, "String", str, where), "literal")
    if not pattern.source:
        raise UnsupportedError(f"{where} is empty; give Replace something to look for.")
    try:
        patterns.check(pattern)
    except (InputError, UnsupportedError) as error:
        raise type(error)(f"{where}: {error}") from None
    return pattern


def write_normalizers(normalizers: Sequence[Normalizer]) -> dict[str, Any] | None:
    """The JSON node with which tokenizers gives the same text."""
    nodes = [node for normalizer in normalizers for node in _write_one(normalizer)]
    if len(nodes) > 1:
        return {"type": "Sequence", "normalizers": nodes}
    return nodes[0] if nodes else None


def _write_one(normalizer: Normalizer) -> list[dict[str, Any]]:
    match normalizer:
        case UnicodeForm(form):
            return [{"type": form}]
        case Lowercase() | StripAccents() | Nmt() | BertNormalizer():
            return [{"type": type(normalizer).__name__, **asdict(normalizer)}]
        case Replace(pattern, content):
            if pattern.dialect == "literal":
                written = {"String": pattern.source}
            else:
                written = {"Regex": patterns.translate(pattern, "tokenizers").source}
            return [{"type": "Replace", "pattern": written, "content": content}]
        case Prepend(content):
            return [{"type": "Prepend", "prepend": content}]
        case Strip(left, right):
            return [{"type": "Strip", "strip_left": left, "strip_right": right}]
        case Precompiled(charsmap):
            encoded = base64.b64encode(charsmap).decode()
            return [{"type": "Precompiled", "precompiled_charsmap": encoded}]
        case SentencePieceNormalizer():
            return [node for step in _equivalent(normalizer) for node in _write_one(step)]
    assert_never(normalizer)


def _equivalent(spec: SentencePieceNormalizer) -> list[Normalizer]:
    obstacles = {
        "a character map": spec.charsmap,
        "remove_extra_whitespaces": spec.remove_extra_whitespaces,
        "treat_whitespace_as_suffix": spec.treat_whitespace_as_suffix and spec.add_dummy_prefix,
    }
    if named := [name for name, present in obstacles.items() if present]:
        raise UnsupportedError(
            f"gputok cannot write a SentencePiece normalizer with {' and '.join(named)} to "
            "tokenizer.json so that it gives the same text; keep the .model file instead."
        )
    steps: list[Normalizer] = [Prepend(" ")] if spec.add_dummy_prefix else []
    if spec.escape_whitespaces:
        steps.append(Replace(Pattern(" ", "literal"), "\u2581"))
    return steps
