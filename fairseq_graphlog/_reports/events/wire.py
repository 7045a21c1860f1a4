"""Just enough of protobuf, and the numbers of the fields that TensorBoard's messages use.

tensorboardX's classes are slow to build, lack RunMetadata, and import torch.
"""

from __future__ import annotations

import functools
import struct
import time
from typing import Any, Iterable, Iterator

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_DOUBLE = struct.Struct("<d")
_INT64 = 2**64
_DT_STRING = 7

EVENT_WALL_TIME, EVENT_STEP, EVENT_GRAPH_DEF, EVENT_SUMMARY, EVENT_RUN_METADATA = 1, 2, 4, 5, 8
EVENT_FILE_VERSION = 3
SUMMARY_VALUE = 1
VALUE_TAG, VALUE_TENSOR, VALUE_METADATA = 1, 8, 9
VALUE_SIMPLE_KEY = bytes([2 << 3 | _FIXED32])  # the four bytes of a float follow it
METADATA_PLUGIN = 1
PLUGIN_NAME, PLUGIN_CONTENT = 1, 2
TENSOR_DTYPE, TENSOR_STRING = 1, 8
TAGGED_TAG, TAGGED_RUN_METADATA = 1, 2
RUN_STEP_STATS, RUN_FUNCTION_GRAPHS = 1, 4
FUNCTION_GRAPH_DEF = 2  # pre_optimization_graph
STEP_DEVICE = 1
DEVICE_NAME, DEVICE_NODE_STATS = 1, 2
STATS_NAME, STATS_START, STATS_LENGTH, STATS_MEMORY, STATS_OUTPUT = 1, 2, 5, 6, 7
OUTPUT_DESCRIPTION = 3
DESCRIPTION_SHAPE = 2
MEMORY_TOTAL_BYTES = 2
GRAPH_NODE, GRAPH_VERSIONS = 1, 4
VERSIONS_PRODUCER = 1
NODE_NAME, NODE_OP, NODE_INPUT, NODE_DEVICE, NODE_ATTRIBUTE = 1, 2, 3, 4, 5
ENTRY_KEY, ENTRY_VALUE = 1, 2
ATTRIBUTE_LIST, ATTRIBUTE_STRING, ATTRIBUTE_INT, ATTRIBUTE_BOOL = 1, 2, 3, 5
LIST_SHAPE = 7
SHAPE_DIMENSION, SHAPE_UNKNOWN_RANK = 2, 3
DIMENSION_SIZE = 1


@functools.lru_cache(maxsize=1024)
def number(field: int, value: int) -> bytes:
    return varint(field << 3 | _VARINT) + varint(value % _INT64)


def double(field: int, value: float) -> bytes:
    return varint(field << 3 | _FIXED64) + _DOUBLE.pack(value)


def message(field: int, payload: bytes) -> bytes:
    return _header(field, len(payload)) + payload


def each_message(field: int, payloads: Iterable[bytes]) -> list[bytes]:
    return [_header(field, len(payload)) + payload for payload in payloads]


def repeated(field: int, payloads: Iterable[bytes]) -> bytes:
    return b"".join(each_message(field, payloads))


def text(field: int, value: str) -> bytes:
    return message(field, value.encode("utf-8", "backslashreplace"))


def event(step: int, content: bytes) -> bytes:
    """Return an event of this moment."""
    return double(EVENT_WALL_TIME, time.time()) + number(EVENT_STEP, int(step)) + content


def string_value(tag: str, plugin: str, payload: bytes, content: bytes = b"") -> bytes:
    """Return a value of a summary, with one string for a plugin."""
    owner = text(PLUGIN_NAME, plugin) + message(PLUGIN_CONTENT, content)
    tensor = number(TENSOR_DTYPE, _DT_STRING) + message(TENSOR_STRING, payload)
    metadata = message(VALUE_METADATA, message(METADATA_PLUGIN, owner))
    return message(SUMMARY_VALUE, text(VALUE_TAG, tag) + metadata + message(VALUE_TENSOR, tensor))


def messages(data: bytes, field: int) -> list[bytes]:
    return [value for each, kind, value in _fields(data) if (each, kind) == (field, _DELIMITED)]


def find_message(data: bytes, *path: int) -> bytes:
    """Follow nested fields. As in protobuf, what is absent is empty."""
    for field in path:
        data = next(iter(messages(data, field)), b"")
    return data


def find_number(data: bytes, field: int) -> int:
    value = next((v for each, kind, v in _fields(data) if (each, kind) == (field, _VARINT)), 0)
    return int((value + _INT64 // 2) % _INT64 - _INT64 // 2)


def find_double(data: bytes, field: int) -> float:
    found = (value for each, kind, value in _fields(data) if (each, kind) == (field, _FIXED64))
    return float(_DOUBLE.unpack(next(found, bytes(_DOUBLE.size)))[0])


def _fields(data: bytes) -> Iterator[tuple[int, int, Any]]:
    """Yield each field's number, kind and value. Raise ValueError if this is no message."""
    position = 0
    while position < len(data):
        key, position = _read_varint(data, position)
        field, kind = key >> 3, key & 7
        if kind in (_FIXED64, _FIXED32):
            size = 8 if kind == _FIXED64 else 4
        else:
            size, position = _read_varint(data, position)
        if kind == _VARINT:
            yield field, kind, size
        elif kind in (_FIXED64, _FIXED32, _DELIMITED) and position + size <= len(data):
            yield field, kind, data[position : position + size]
            position += size
        else:
            raise ValueError("not a protobuf message")


@functools.lru_cache(maxsize=4096)
def _header(field: int, length: int) -> bytes:
    return varint(field << 3 | _DELIMITED) + varint(length)


@functools.lru_cache(maxsize=1024)
def varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for length, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * length
        if byte < 0x80:
            return value, position + length + 1
    raise ValueError("not a protobuf message")
