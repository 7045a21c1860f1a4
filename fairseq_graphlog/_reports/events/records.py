"""Frames events as the records of an event file.

Both writers take a record's CRC-32C byte by byte in Python, which for a graph costs about
as much as recording it. Here numpy first folds the record down to a few bytes.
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
_POLYNOMIAL = 0x82F63B78
# x^209 + x^144 + x^54 + x^39 + x^14 + 1 is a multiple of it. These are 209 minus the lower powers.
_SHIFTS = (65, 155, 170, 195, 209)


def record(data: bytes) -> bytes:
    return header(len(data)) + data + FOOTER.pack(checksum(data))


@functools.lru_cache(maxsize=4096)
def header(length: int) -> bytes:
    return HEADER.pack(length, checksum(struct.pack("<Q", length)))


def checksum(data: bytes) -> int:
    """Return the masked CRC-32C that event files use.

    That is the remainder of the data and four more bytes, with the first four bytes inverted.
    """
    dividend = np.frombuffer(bytearray(data + bytes(4)), np.uint8)
    dividend[:4] ^= 255
    crc = 0
    for byte in _folded(dividend).tolist():
        crc = _remainder(crc & 255) ^ crc >> 8 ^ byte << 24
    crc ^= _ALL_BITS
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _ALL_BITS


def _folded(data: Any) -> Any:
    """Return at most 209 bytes that have the same remainder. `data` is overwritten.

    Adding a multiple of the polynomial keeps the remainder. So the first bytes can be dropped if
    they are XORed into the data at each of the `_SHIFTS`, counted in any power of two of bytes.
    """
    while len(data) > _SHIFTS[-1]:
        unit = 2 ** (((len(data) - 1) // _SHIFTS[-1]).bit_length() - 1)  # the largest that fits
        size = min(_SHIFTS[0] * unit, len(data) - _SHIFTS[-1] * unit)
        for shift in _SHIFTS:
            data[shift * unit : shift * unit + size] ^= data[:size]
        data = data[size:]
    return data


@functools.lru_cache(maxsize=None)
def _remainder(byte: int) -> int:
    for _ in range(8):
        byte = byte >> 1 ^ (_POLYNOMIAL if byte & 1 else 0)
    return byte
