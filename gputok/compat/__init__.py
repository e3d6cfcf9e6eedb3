"""Objects that stand in for other libraries' tokenizers."""

from importlib import metadata
from typing import Any

from gputok.errors import UnsupportedError
from gputok.tokenizer import Tokenizer


def transformers_tokenizer_of(tokenizer: Tokenizer, settings: dict[str, Any]) -> Any:
    try:
        version = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        version = None
    if version is None or int(version.split(".")[0]) < 5:
        found = "it is not installed" if version is None else f"this is {version}"
        raise UnsupportedError(
            f"as_transformers needs transformers 5 or later, and {found}. "
            "Install gputok's `transformers` extra."
        )
    from gputok.compat.transformers_tokenizer import TransformersTokenizer

    return TransformersTokenizer.of(tokenizer, settings)
