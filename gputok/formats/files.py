"""Reading and writing whole files, with errors that name the file."""

import codecs
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from gputok.errors import InputError


def read_bytes(path: Path) -> bytes:
    """A file's content, less what an editor may have done to the encoding of a text file."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        try:
            return data.decode("utf-16").encode()
        except UnicodeDecodeError as error:
            raise InputError(f"{path}, byte {error.start}: not valid UTF-16") from None
    return data.removeprefix(codecs.BOM_UTF8)


def decode_text(data: bytes, name: object) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: not valid UTF-8; the file is damaged or in another encoding"
        ) from None


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Puts the files in place, in their order, only after all of them are safely on disk."""
    drafts = {path: path.with_name(f".{path.name}.{secrets.token_hex(6)}") for path in contents}
    written = []
    try:
        for path, draft in drafts.items():
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as file:
                written.append(draft)
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in written:
            draft.unlink(missing_ok=True)
