"""The content of a file, out of its compression and in UTF-8."""

import bz2
import codecs
import io
import lzma
import re
from collections.abc import Callable
from typing import Any

from gputok.corpus.options import ReadOptions
from gputok.corpus.sources import Source, format_by_name
from gputok.errors import InputError

_HEAD = 1 << 16
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_ARCHIVE = re.compile(rb"PK\x03\x04|.{257}ustar[\0 ]", re.DOTALL)
_LATIN_UTF16 = re.compile(rb"(?:[\t-~]\0){2}|(?:\0[\t-~]){2}")
JSON_START = re.compile(rb'\s*(?:\[\s*)?\{\s*"')
_SPREAD_JSON = re.compile(rb"\s*(?:\[|\{[^\n]*(?<=[{\[,:])[ \t\r]*\n)")


class Stream(io.RawIOBase):
    """Reads from `read`, can look ahead, and fills every request unless the content ends."""

    def __init__(self, read: Callable[[int], bytes], into: Any = None) -> None:
        self._read, self._into = read, into
        self._ahead = memoryview(b"")
        self.position = 0

    def readable(self) -> bool:
        return True

    def head(self) -> bytes:
        head = bytes(self._ahead)
        while len(head) < _HEAD and (more := self._read(_HEAD)):
            head += more
        self._ahead = memoryview(head)
        return head[:_HEAD]

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer).cast("B"), 0
        while filled < len(view):
            if not self._ahead and self._into:
                count = self._into(view[filled:])
            else:
                self._ahead = self._ahead or memoryview(self._read(len(view) - filled))
                count = min(len(self._ahead), len(view) - filled)
                view[filled : filled + count] = self._ahead[:count]
                self._ahead = self._ahead[count:]
            if not count:
                break
            filled += count
        self.position += filled
        return filled


def _looks_like_utf16(head: bytes) -> bool:
    """Without this test, some UTF-16 would pass for UTF-8 with a zero between its letters."""
    if b"\0" not in head:
        return False
    beside_zero = max(head.count(b"\n\0"), head.count(b"\0\n"))
    return bool(_LATIN_UTF16.match(head)) or 0 < beside_zero == head.count(b"\n")


def _decompressed(stored: Stream, name: str) -> Stream:
    head = stored.head()
    file: Any
    if head.startswith(b"\x1f\x8b") or re.match(rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18", head):
        import pyarrow

        file = pyarrow.CompressedInputStream(stored, "gzip" if head[0] == 0x1F else "zstd")
    elif re.match(rb"BZh\d(?:1AY&SY|\x17rE8P\x90)", head):
        file = bz2.BZ2File(stored)
    elif head.startswith(b"\xfd7zXZ\0"):
        file = lzma.LZMAFile(io.BufferedReader(stored))  # noqa: SIM115
    else:
        return stored

    def read(size: int) -> bytes:
        try:
            return bytes(file.read(size))
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise InputError(
                f"Cannot decompress {name}: {error}. It may be damaged or cut short: copy it again."
            ) from error

    return Stream(read)


def _transcoded(content: Stream, encoding: str, name: str) -> Stream:
    decoder = codecs.getincrementaldecoder(encoding)()

    def read(size: int) -> bytes:
        while True:
            data = content.read(size) or b""
            try:
                text = decoder.decode(data, not data).encode()
            except UnicodeError as error:
                rest = len(getattr(error, "object", data)) - getattr(error, "start", 0)
                raise InputError(
                    f"{name}, byte {content.position - rest}: the file is not valid {encoding}. "
                    "Repair it, or name its real encoding."
                ) from None
            if text or not data:
                return text

    return Stream(read)


class Content:
    """An open file: its format, and `stream`, which starts after any byte-order mark.

    `plain` says that the stream is the file's own bytes, so that a range of them can be read alone.
    """

    def __init__(self, file: Any, source: Source, options: ReadOptions) -> None:
        self.file = file
        self.stored = Stream(file.read, getattr(file, "readinto", None))
        self.stream = _decompressed(self.stored, source.name)
        head = self.stream.head()
        format = options.format or format_by_name(source.path)
        if format is None and head.startswith(b"PAR1\x15"):
            format = "parquet"
        if format is None and head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
            format = "arrow"
        if format not in ("parquet", "arrow"):
            self._decode(head, source.name, options.encoding)
            head = self.stream.head()
            format = format or ("json" if JSON_START.match(head) else "text")
        if format == "json" and not _SPREAD_JSON.match(head):
            format = "jsonl"  # many published datasets name their JSON Lines .json
        self.format: str = format
        self.plain = self.stream is self.stored and source.seekable

    def _decode(self, head: bytes, name: str, encoding: str | None) -> None:
        if _ARCHIVE.match(head):
            raise InputError(f"{name} is a zip or tar archive. Unpack it, and read its files.")
        for mark, marked in _MARKS:
            if head.startswith(mark):
                self.stream.read(len(mark))
                encoding = marked
                break
        if encoding is None and _looks_like_utf16(head):
            raise InputError(
                f"{name} looks like UTF-16 with no byte-order mark. "
                "Name its encoding (--encoding): utf-16-le, utf-16-be, or utf-8 if it is not."
            )
        if encoding is not None and codecs.lookup(encoding).name != "utf-8":
            self.stream = _transcoded(self.stream, encoding, name)

    def select(self, start: int, stop: int) -> None:
        """Makes `stream` a range of a plain file."""
        self.file.seek(start)

        def left() -> int:
            return int(stop - self.file.tell())

        self.stream = self.stored = Stream(
            lambda size: self.file.read(min(size, left())),
            lambda view: self.file.readinto(view[: left()]),
        )
