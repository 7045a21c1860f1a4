"""Frames events as the records of an event file.

Both writers take a record's CRC-32C byte by byte in Python, which for a graph costs about
as much as recording it. Here numpy does it for many stretches of the record at once.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that length
FOOTER = struct.Struct("<I")

_ALL_BITS = 0xFFFFFFFF
_MASK_DELTA = 0xA282EAD8
_STRETCH = 128
_POLYNOMIAL = 0x82F63B78


def _crc_table() -> Any:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = table >> 1 ^ (table & 1) * np.uint32(_POLYNOMIAL)
    return table


_TABLE = _crc_table()
_TABLE_AS_LIST: list[int] = _TABLE.tolist()


def record(data: bytes) -> bytes:
    return header(len(data)) + data + FOOTER.pack(checksum(data))


@functools.lru_cache(maxsize=4096)
def header(length: int) -> bytes:
    return HEADER.pack(length, checksum(struct.pack("<Q", length)))


def checksum(data: bytes) -> int:
    """Return the masked CRC-32C that event files use."""
    whole = len(data) - len(data) % _STRETCH
    crc = _ALL_BITS
    if whole:
        stretches = np.frombuffer(data, np.uint8, whole).reshape(-1, _STRETCH)
        first, second, third, fourth = _carry_tables()
        # A CRC is linear: each stretch's own, plus what the one before turns into over it.
        for own in _advance(np.zeros(len(stretches), np.uint32), stretches).tolist():
            carried = first[crc & 255] ^ second[crc >> 8 & 255] ^ third[crc >> 16 & 255]
            crc = own ^ carried ^ fourth[crc >> 24]
    for byte in data[whole:]:
        crc = _TABLE_AS_LIST[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= _ALL_BITS
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _ALL_BITS


def _advance(crcs: Any, stretches: Any) -> Any:
    for column in np.ascontiguousarray(stretches.T):
        crcs = _TABLE.take(crcs.astype(np.uint8) ^ column) ^ crcs >> 8
    return crcs


@functools.lru_cache(maxsize=None)
def _carry_tables() -> list[list[int]]:
    """Return what each value of each byte of a CRC becomes over a stretch of zeros."""
    values, zeros = np.arange(256, dtype=np.uint32), np.zeros((256, _STRETCH), np.uint8)
    return [_advance(values << shift, zeros).tolist() for shift in (0, 8, 16, 24)]
