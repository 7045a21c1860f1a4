"""Frames events as the records of an event file.

Both writers take a record's CRC-32C byte by byte in Python, which for a graph costs about
as much as recording it. Here numpy does it for many blocks of the record at once.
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
_BLOCK = 256  # bytes
_CHUNK = 128 * _BLOCK  # the bytes that numpy takes at once
_ROW_STARTS = np.arange(_BLOCK) * 256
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
    whole = len(data) - len(data) % _BLOCK
    crc = _ALL_BITS
    for start in range(0, whole, _CHUNK):
        table, (first, second, third, fourth) = _block_tables()
        blocks = np.frombuffer(data, np.uint8, min(_CHUNK, whole - start), start)
        shares = table.take(blocks.reshape(-1, _BLOCK) + _ROW_STARTS)
        # A CRC is linear: a block's is the XOR of its bytes' shares and the previous CRC's.
        for own in np.bitwise_xor.reduce(shares, axis=1).tolist():
            carried = first[crc & 255] ^ second[crc >> 8 & 255] ^ third[crc >> 16 & 255]
            crc = own ^ carried ^ fourth[crc >> 24]
    for byte in data[whole:]:
        crc = _TABLE_AS_LIST[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= _ALL_BITS
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _ALL_BITS


@functools.lru_cache(maxsize=None)
def _block_tables() -> tuple[Any, list[list[int]]]:
    """Return what each value at each position adds to a block's CRC, and the first four rows."""
    rows = [_TABLE]
    while len(rows) < _BLOCK:
        rows.append(_TABLE.take(rows[-1] & 255) ^ rows[-1] >> 8)
    table = np.stack(rows[::-1])
    return table, table[:4].tolist()
