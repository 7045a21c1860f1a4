"""The records of an event file: frames an event as one, and finds those of a graph or a run.

The search skips others' scalars and damaged stretches.

CRC-32C is computed here, since `run` writes from the user's Python, which need have no library for
it. Both SummaryWriters take it byte by byte, which for a graph costs about as much as recording
it. Here numpy first folds the record down to a few bytes.
"""

from __future__ import annotations

import functools
import os
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, Iterator, NamedTuple

import numpy as np

from . import samples

_HEADER = struct.Struct("<QI")  # a record's length, and the checksum of that length
_FOOTER = struct.Struct("<I")

_ALL_BITS = 0xFFFFFFFF
_MASK_DELTA = 0xA282EAD8
_POLYNOMIAL = 0x82F63B78
# x^209 + x^144 + x^54 + x^39 + x^14 + 1 is a multiple of it. These are 209 minus the lower powers.
_SHIFTS = (65, 155, 170, 195, 209)

NAME_PART = "tfevents"  # TensorBoard reads the files that have this in their name
MAX_EVENT_BYTES = 2**30
DAMAGED_SAMPLE = "is damaged in the run's curves or findings"

_OUR_MARK = b"_graphlog_"
_RUN_MARK = samples.TAG.encode()
_ANY_GRAPHS_MARK = b"_output_shapes"  # it is all over a graph, so damage rarely hides it
_CHUNK = 2**20
_SMALL = 128  # a scalar's event is shorter than this
# The upper half of a header's length, where its checksum follows.
_HEADER_CLUE = re.compile(rb"\0\0\0\0(?!\0\0\0\0)")
_CLUE_OFFSET = 4


def record(data: bytes) -> bytes:
    """Return an event with its length and checksums, as a file holds it."""
    return _header(len(data)) + data + _FOOTER.pack(_checksum(data))


@functools.lru_cache(maxsize=4096)
def _header(length: int) -> bytes:
    return _HEADER.pack(length, _checksum(struct.pack("<Q", length)))


def _checksum(data: bytes) -> int:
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


class Piece(NamedTuple):
    """An event that may hold a graph, or else a place that cannot be read, and why."""

    position: int
    event: bytes = b""
    problem: str = ""


def scan(file: Path) -> Iterator[Piece]:
    """Yield the graphs and the damage in a file. A killed job's last half record is neither."""
    with file.open("rb") as stream:
        size = os.fstat(stream.fileno()).st_size
        position = 0
        while (position := _skip_unmarked(stream, position)) + _HEADER.size <= size:
            length = _length(_read(stream, position, _HEADER.size))
            end = position + _HEADER.size + (length or 0) + _FOOTER.size
            if length is not None and end <= size:
                yield from _examine(stream, position, length)
                position = end
                continue
            following = _next_header(stream, position + 1, size)
            if following < size or (length is None and not _is_blank(stream, position, size)):
                yield Piece(position, problem="is damaged")
            position = following


def has_records(file: Path) -> bool:
    """Tell whether a file has any record. If its name lacks `tfevents`, read only its start."""
    with file.open("rb") as stream:
        end = os.fstat(stream.fileno()).st_size if NAME_PART in file.name else _CHUNK
        return _next_header(stream, 0, end) < end or _OUR_MARK in _read(stream, 0, _CHUNK)


def _skip_unmarked(stream: BinaryIO, position: int) -> int:
    """Pass over the records of one chunk that cannot be graphs, checking only their headers."""
    chunk = _read(stream, position, _CHUNK)
    limit = chunk.find(_OUR_MARK) % (len(chunk) + 1)  # the chunk's end, if there is none
    at = 0
    while True:
        if small := _small_records().match(chunk, at, limit):
            at = small.end()
            continue
        length = _length(chunk[at : at + _HEADER.size])
        end = at + _HEADER.size + (length or 0) + _FOOTER.size
        if length is None or end > limit or chunk.find(_ANY_GRAPHS_MARK, at, end) >= 0:
            return position + at
        at = end


@functools.lru_cache(maxsize=None)
def _small_records() -> re.Pattern[bytes]:
    """Match a stretch of scalars: a loop in Python takes several times as long."""
    each = (re.escape(_header(n)) + b".{%d}" % (n + _FOOTER.size) for n in range(16, _SMALL))
    return re.compile(b"(?:%s){1,256}" % b"|".join(each), re.DOTALL)


def _examine(stream: BinaryIO, position: int, length: int) -> Iterator[Piece]:
    """Yield a record if it may hold a graph, or its problem if it cannot be read."""
    event = _read(stream, position + _HEADER.size, length if length <= MAX_EVENT_BYTES else _CHUNK)
    if _OUR_MARK not in event and _ANY_GRAPHS_MARK not in event:
        return
    if length > MAX_EVENT_BYTES:
        yield Piece(position, problem=f"has a graph over the limit of {MAX_EVENT_BYTES >> 20} MiB")
    elif stream.read(_FOOTER.size) != _FOOTER.pack(_checksum(event)):
        is_sample = _RUN_MARK in event and _ANY_GRAPHS_MARK not in event
        yield Piece(position, problem=DAMAGED_SAMPLE if is_sample else "is damaged")
    else:
        yield Piece(position, event)


def _length(start: bytes) -> int | None:
    """Return the length that a header gives, or None if this is no header."""
    length = int.from_bytes(start[:8], "little")
    return length if start == _header(length) else None


def _next_header(stream: BinaryIO, position: int, size: int) -> int:
    for start in range(position, size, _CHUNK):
        chunk = _read(stream, start, _CHUNK + _HEADER.size)
        at = _CLUE_OFFSET
        while clue := _HEADER_CLUE.search(chunk, at):
            found = clue.start() - _CLUE_OFFSET
            if _length(chunk[found : found + _HEADER.size]) is not None:
                return start + found
            at = clue.start() + 1
    return size


def _is_blank(stream: BinaryIO, position: int, size: int) -> bool:
    """Tell whether the rest of a file is zeros, as after a machine lost power."""
    chunks = (_read(stream, start, _CHUNK) for start in range(position, size, _CHUNK))
    return not any(chunk.strip(b"\0") for chunk in chunks)


def _read(stream: BinaryIO, position: int, size: int) -> bytes:
    stream.seek(position)
    return stream.read(size)
