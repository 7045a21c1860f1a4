"""A graph's times and memory as RunMetadata, which TensorBoard can colour by."""

from __future__ import annotations

import collections
import functools

from ..._data.graph import GraphData, Kind
from ..._data.metrics import FORWARD_MS, KEPT_BYTES, OUTPUT_BYTES
from . import wire
from .graphdef import device_name

_RAN = (Kind.OP, Kind.INPUT, Kind.OUTPUT)  # the rest is shown as unused
# An op with neither time, bytes nor an output would be shown as unused too.
_AN_OUTPUT = wire.message(
    wire.STATS_OUTPUT,
    wire.message(wire.OUTPUT_DESCRIPTION, wire.message(wire.DESCRIPTION_SHAPE, b"")),
)


def run_metadata(graph: GraphData) -> bytes:
    """Lay the ops end to end: TensorBoard times a box from its first start to its last end."""
    size = (KEPT_BYTES if KEPT_BYTES.name in graph.metrics else OUTPUT_BYTES).name
    time = FORWARD_MS.name if FORWARD_MS.name in graph.metrics else None
    by_device = collections.defaultdict(list)
    clock = 1  # a start or a length of zero counts as unknown
    for node in graph.nodes:
        if node.kind not in _RAN:
            continue
        stats = wire.text(wire.STATS_NAME, node.name) + _memory(node.metrics.get(size, 0))
        if time is None:
            stats += _AN_OUTPUT
        else:
            micros = max(1, _whole(node.metrics.get(time, 0) * 1000))
            stats += wire.number(wire.STATS_START, clock) + _length(micros)
            clock += micros
        by_device[node.device or "cpu"].append(wire.message(wire.DEVICE_NODE_STATS, stats))
    devices = (
        wire.text(wire.DEVICE_NAME, device_name(device)) + b"".join(stats)
        for device, stats in by_device.items()
    )
    step = b"".join(wire.message(wire.STEP_DEVICE, each) for each in devices)
    return wire.message(wire.RUN_STEP_STATS, step)


def with_graph_def(metadata: bytes, definition: bytes) -> bytes:
    graph = wire.message(wire.FUNCTION_GRAPH_DEF, definition)
    return metadata + wire.message(wire.RUN_FUNCTION_GRAPHS, graph)


@functools.lru_cache(maxsize=1024)
def _length(micros: int) -> bytes:
    return wire.number(wire.STATS_LENGTH, micros)


@functools.lru_cache(maxsize=1024)
def _memory(size: float) -> bytes:
    return wire.message(wire.STATS_MEMORY, wire.number(wire.MEMORY_TOTAL_BYTES, _whole(size)))


def _whole(value: float) -> int:
    return round(value) if 0 <= value < 2**53 else 0
