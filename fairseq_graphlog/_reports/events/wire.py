"""Just enough of protobuf's wire format: tensorboardX has no RunMetadata, and NodeDef is slow."""

from __future__ import annotations

import functools

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5


def number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value)


def message(field: int, payload: bytes) -> bytes:
    return _header(field, len(payload)) + payload


@functools.lru_cache(maxsize=4096)
def _header(field: int, length: int) -> bytes:
    return _varint(field << 3 | _DELIMITED) + _varint(length)


def find_message(data: bytes, field: int) -> bytes | None:
    position = 0
    while position < len(data):
        key, position = _read_varint(data, position)
        if key & 7 in (_FIXED64, _FIXED32):
            position += 8 if key & 7 == _FIXED64 else 4
            continue
        value, position = _read_varint(data, position)
        if key & 7 == _DELIMITED:
            if key >> 3 == field:
                return data[position : position + value]
            position += value
    return None


@functools.lru_cache(maxsize=1024)
def _varint(value: int) -> bytes:
    digits = []
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*digits, value))


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = length = 0
    for byte in data[position : position + 10]:
        value |= (byte & 0x7F) << 7 * length
        length += 1
        if byte < 0x80:
            break
    return value, position + length
