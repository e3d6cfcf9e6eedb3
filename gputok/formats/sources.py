"""What a `source` stands for."""

import os
from pathlib import Path

from gputok.definition import Definition, Pattern
from gputok.errors import InputError
from gputok.formats import hub
from gputok.formats.added_tokens import SpecialTokens, with_special_tokens
from gputok.formats.encodings import ENCODINGS, read_encoding
from gputok.formats.folders import read_pair, read_path, refuse_pattern
from gputok.formats.live import read_live
from gputok.formats.ranks import resolve_pattern


def read(
    source: object,
    *,
    pattern: str | None = None,
    special_tokens: SpecialTokens | None = None,
    revision: str | None = None,
) -> Definition:
    """Reads any source. An existing path wins over a tiktoken name, and that over a Hub id."""
    resolved = None if pattern is None else resolve_pattern(pattern)
    if isinstance(source, str) and _is_hub_id(source):
        definition = read_path(hub.download(source, revision), resolved)
    elif revision is not None:
        name = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "this source"
        raise InputError(f"`revision` is for Hub ids, and {name} is not one; leave it out")
    else:
        definition = _read_without_hub(source, resolved)
    return definition if special_tokens is None else with_special_tokens(definition, special_tokens)


def _is_hub_id(source: str) -> bool:
    return not os.path.exists(source) and source not in ENCODINGS and hub.could_be_hub_id(source)


def _read_without_hub(source: object, pattern: Pattern | None) -> Definition:
    match source:
        case str() if source in ENCODINGS and not os.path.exists(source):
            refuse_pattern(pattern, f"the encoding {source!r}")
            return read_encoding(source)
        case str() | os.PathLike():
            return read_path(_existing(source), pattern)
        case [str() | os.PathLike() as first, str() | os.PathLike() as second]:
            return read_pair([_existing(first), _existing(second)], pattern)
    definition = source if isinstance(source, Definition) else read_live(source)
    refuse_pattern(pattern, "a tokenizer object")
    return definition


def _existing(source: str | os.PathLike[str]) -> Path:
    path = os.path.expanduser(source)
    if not os.path.exists(path):
        raise InputError(
            f"there is no file or folder {path!r}; a source is a path, a Hub id such as "
            f"'openai-community/gpt2', or one of {', '.join(ENCODINGS)}"
        )
    return Path(path)
