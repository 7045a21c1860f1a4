"""A graph's times and memory as RunMetadata, which TensorBoard can colour by."""

from __future__ import annotations

import collections
import functools
from typing import Iterator

from ..._data.graph import GraphData, Kind, Node, Shape
from ..._data.metrics import FORWARD_MS, KEPT_BYTES, OUTPUT_BYTES
from . import wire
from .graphdef import device_name, shape_message
from .scopes import Scopes

_RAN = (Kind.OP, Kind.INPUT, Kind.OUTPUT)  # the rest is shown as unused
# With no time at all, "Compute time" paints everything black. This one is lost in rounding.
_NO_TIME = wire.number(wire.STATS_START, 2**62) + wire.number(wire.STATS_LENGTH, 1)


def run_metadata(graph: GraphData, scopes: Scopes) -> bytes:
    indices = [index for index in scopes.names if graph.nodes[index].kind in _RAN]
    ran, names = [graph.nodes[i] for i in indices], [scopes.names[i] for i in indices]
    size = (KEPT_BYTES if KEPT_BYTES.name in graph.metrics else OUTPUT_BYTES).name
    sizes = [node.metrics.get(size, 0) for node in ran]
    is_timed = FORWARD_MS.name in graph.metrics
    described = _timed(ran, sizes) if is_timed else _untimed(ran, names, sizes)
    by_device = collections.defaultdict(list)
    for node, name, stats in zip(ran, names, described):
        named = wire.text(wire.STATS_NAME, name) + stats
        by_device[node.device or "cpu"].append(wire.message(wire.DEVICE_NODE_STATS, named))
    devices = (
        wire.text(wire.DEVICE_NAME, device_name(device)) + b"".join(stats)
        for device, stats in by_device.items()
    )
    step = b"".join(wire.message(wire.STEP_DEVICE, each) for each in devices)
    return wire.message(wire.RUN_STEP_STATS, step)


def with_graph_def(metadata: bytes, definition: bytes) -> bytes:
    graph = wire.message(wire.FUNCTION_GRAPH_DEF, definition)
    return metadata + wire.message(wire.RUN_FUNCTION_GRAPHS, graph)


def _timed(nodes: list[Node], sizes: list[float]) -> Iterator[bytes]:
    """Yield each op's stats, end to end in time: a box lasts from its first op to its last."""
    clock = 1  # a start or a length of zero counts as unknown
    for node, size in zip(nodes, sizes):
        micros = max(1, _whole(node.metrics.get(FORWARD_MS.name, 0) * 1000))
        yield wire.number(wire.STATS_START, clock) + _length(micros) + _memory(size)
        clock += micros


def _untimed(nodes: list[Node], names: list[str], sizes: list[float]) -> Iterator[bytes]:
    """Yield each op's stats. What TensorBoard would draw as unused is given one byte."""
    scopes = [name.rpartition("/")[0] for name in names]
    shown = {"", *(scope for scope, size in zip(scopes, sizes) if size)}
    for position, (node, scope, size) in enumerate(zip(nodes, scopes, sizes)):
        outputs = _outputs(node.shapes)
        # That is a box without bytes, and an op without bytes or outputs.
        needs_a_byte = not size and (scope not in shown or not outputs)
        yield _memory(1 if needs_a_byte else size) + outputs + (b"" if position else _NO_TIME)
        shown.add(scope)


@functools.lru_cache(maxsize=1024)
def _outputs(shapes: tuple[Shape, ...]) -> bytes:
    known = (
        wire.message(wire.DESCRIPTION_SHAPE, shape_message(s)) for s in shapes if s is not None
    )
    described = (wire.message(wire.OUTPUT_DESCRIPTION, each) for each in known)
    return b"".join(wire.message(wire.STATS_OUTPUT, each) for each in described)


@functools.lru_cache(maxsize=1024)
def _length(micros: int) -> bytes:
    return wire.number(wire.STATS_LENGTH, micros)


@functools.lru_cache(maxsize=1024)
def _memory(size: float) -> bytes:
    return wire.message(wire.STATS_MEMORY, wire.number(wire.MEMORY_TOTAL_BYTES, _whole(size)))


def _whole(value: float) -> int:
    return round(value) if 0 <= value < 2**53 else 0
