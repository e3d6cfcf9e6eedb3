"""Fetching a tokenizer's files from the Hugging Face Hub, and none of the model's weights."""

import re
from pathlib import Path
from typing import Any

from gputok.errors import InputError
from gputok.formats.configs import CONFIG_FILES
from gputok.formats.folders import VOCABULARY_FILES

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".json", ".tiktoken", ".model", ".txt", ".bpe")


def could_be_hub_id(source: str) -> bool:
    """False for what was surely meant as a path, so that a typing error uses no network."""
    return bool(_HUB_ID.fullmatch(source)) and not source.endswith(_FILE_SUFFIXES)


def download(hub_id: str, revision: str | None) -> Path:
    """The folder in the Hub's cache that holds the files."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class NoBar(tqdm):
        """The client would draw a bar on every load, even when all files are in its cache."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call, unused-ignore]

    def fetch(*names: str) -> Path:
        try:
            folder = snapshot_download(
                hub_id, revision=revision, allow_patterns=list(names), tqdm_class=NoBar
            )
        # The client's errors have no common base, and change with its HTTP library.
        except Exception as error:
            at = "" if revision is None else f" at revision {revision!r}"
            cause = str(error).strip().split("\n")[0]
            raise InputError(
                f"{hub_id!r} is not a file, a folder or a tiktoken encoding, and the Hugging Face "
                f"Hub did not give it{at} ({type(error).__name__}: {cause}); check the name and "
                "the network, and log in with `hf auth login` if the model is gated"
            ) from error
        return Path(folder)

    folder = fetch("tokenizer.json", *CONFIG_FILES)
    return folder if (folder / "tokenizer.json").exists() else fetch(*VOCABULARY_FILES)
