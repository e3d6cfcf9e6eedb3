"""The little of the protocol buffer encoding that a SentencePiece model uses."""

import struct
from collections.abc import Iterator, Mapping

Value = int | float | bytes
_NUMBER, _DOUBLE, _BYTES, _FLOAT = 0, 1, 2, 5


def read_fields(data: bytes) -> Iterator[tuple[int, Value]]:
    """Each field's number and value. Raises ValueError if the message is damaged."""
    at = 0
    try:
        while at < len(data):
            tag, at = _read_number(data, at)
            value: Value
            if tag & 7 in (_FLOAT, _DOUBLE):
                code, size = ("<f", 4) if tag & 7 == _FLOAT else ("<d", 8)
                value, at = struct.unpack_from(code, data, at)[0], at + size
            elif tag & 7 == _NUMBER:
                value, at = _read_number(data, at)
            elif tag & 7 == _BYTES:
                size, at = _read_number(data, at)
                value, at = data[at : at + size], at + size
                if at > len(data):
                    raise IndexError
            else:
                raise ValueError("a field is of no known kind")
            yield tag >> 3, value
    except (IndexError, struct.error):
        raise ValueError("a field runs past the end") from None


def _read_number(data: bytes, at: int) -> tuple[int, int]:
    if data[at] < 0x80:
        return data[at], at + 1
    number = 0
    for place in range(10):
        number |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return number, at + place + 1
    raise ValueError("a number has no end")


def write_fields(fields: Mapping[int, Value]) -> bytes:
    parts = []
    for number, value in fields.items():
        if isinstance(value, bytes):
            parts += [_number(number << 3 | _BYTES), _number(len(value)), value]
        elif isinstance(value, float):
            parts += [_number(number << 3 | _FLOAT), struct.pack("<f", value)]
        else:
            parts += [_number(number << 3 | _NUMBER), _number(value % 2**64)]
    return b"".join(parts)


def _number(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])
