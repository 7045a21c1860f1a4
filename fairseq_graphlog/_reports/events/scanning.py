"""Finds the records of graphs in an event file, skipping scalars and damaged stretches."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from typing import BinaryIO, Iterator, NamedTuple

from .records import FOOTER, HEADER, checksum, header

NAME_PART = "tfevents"  # TensorBoard reads the files that have this in their name
MAX_EVENT_BYTES = 2**30

_OUR_MARK = b"_graphlog_"
_ANY_GRAPHS_MARK = b"_output_shapes"  # it is all over a graph, so damage rarely hides it
_CHUNK = 2**20
_SMALL = 128  # a scalar's event is shorter than this
# The upper half of a header's length, where its checksum follows.
_HEADER_CLUE = re.compile(rb"\0\0\0\0(?!\0\0\0\0)")
_CLUE_OFFSET = 4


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
        while (position := _skip_unmarked(stream, position)) + HEADER.size <= size:
            length = _length(_read(stream, position, HEADER.size))
            end = position + HEADER.size + (length or 0) + FOOTER.size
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
        length = _length(chunk[at : at + HEADER.size])
        end = at + HEADER.size + (length or 0) + FOOTER.size
        if length is None or end > limit or chunk.find(_ANY_GRAPHS_MARK, at, end) >= 0:
            return position + at
        at = end


@functools.lru_cache(maxsize=None)
def _small_records() -> re.Pattern[bytes]:
    """Match a stretch of scalars: a loop in Python takes several times as long."""
    each = (re.escape(header(n)) + b".{%d}" % (n + FOOTER.size) for n in range(16, _SMALL))
    return re.compile(b"(?:%s){1,256}" % b"|".join(each), re.DOTALL)


def _examine(stream: BinaryIO, position: int, length: int) -> Iterator[Piece]:
    """Yield a record if it may hold a graph, or its problem if it cannot be read."""
    event = _read(stream, position + HEADER.size, length if length <= MAX_EVENT_BYTES else _CHUNK)
    if _OUR_MARK not in event and _ANY_GRAPHS_MARK not in event:
        return
    if length > MAX_EVENT_BYTES:
        yield Piece(position, problem=f"has a graph over the limit of {MAX_EVENT_BYTES >> 20} MiB")
    elif stream.read(FOOTER.size) != FOOTER.pack(checksum(event)):
        yield Piece(position, problem="is damaged")
    else:
        yield Piece(position, event)


def _length(start: bytes) -> int | None:
    """Return the length that a header gives, or None if this is no header."""
    length = int.from_bytes(start[:8], "little")
    return length if start == header(length) else None


def _next_header(stream: BinaryIO, position: int, size: int) -> int:
    for start in range(position, size, _CHUNK):
        chunk = _read(stream, start, _CHUNK + HEADER.size)
        at = _CLUE_OFFSET
        while clue := _HEADER_CLUE.search(chunk, at):
            found = clue.start() - _CLUE_OFFSET
            if _length(chunk[found : found + HEADER.size]) is not None:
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
