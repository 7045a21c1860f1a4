"""A graph's times and memory as RunMetadata, which TensorBoard can colour by."""

from __future__ import annotations

import collections
import functools
from typing import Iterator

from ..._data.graph import GraphData, Kind, Node, Shape
from ..._data.metrics import FORWARD_MS, KEPT_BYTES, OUTPUT_BYTES
from . import wire
from .graphdef import device_name, shape_message
from .marks import Marks
from .scopes import Scopes

_RAN = (Kind.OP, Kind.INPUT, Kind.OUTPUT)  # the rest is shown as unused
# With no time at all, "Compute time" paints everything black. This one is lost in rounding.
_NO_TIME = wire.number(wire.STATS_START, 2**62) + wire.number(wire.STATS_LENGTH, 1)


def run_metadata(graph: GraphData, scopes: Scopes, marks: Marks) -> bytes:
    nodes = graph.nodes
    ran = {name: nodes[index] for index, name in scopes.names.items() if nodes[index].kind in _RAN}
    # What a profile leaves out is faded, and loses its name.
    ours = [*marks.legend, *(each.name for each in marks.warnings)]
    ran.update(dict.fromkeys(ours, Node("", device=next((n.device for n in ran.values()), ""))))
    size = (KEPT_BYTES if KEPT_BYTES.name in graph.metrics else OUTPUT_BYTES).name
    describe = _timed if FORWARD_MS.name in graph.metrics else _untimed
    named = wire.each_message(wire.STATS_NAME, map(str.encode, ran))
    by_device = collections.defaultdict(list)
    for node, name, stats in zip(ran.values(), named, describe(ran, size)):
        by_device[node.device or "cpu"].append(name + stats)
    devices = (
        wire.text(wire.DEVICE_NAME, device_name(device))
        + wire.repeated(wire.DEVICE_NODE_STATS, stats)
        for device, stats in by_device.items()
    )
    return wire.message(wire.RUN_STEP_STATS, wire.repeated(wire.STEP_DEVICE, devices))


def _timed(ran: dict[str, Node], size: str) -> Iterator[bytes]:
    """Yield each op's stats, end to end in time: a box lasts from its first op to its last."""
    clock = 1  # a start or a length of zero counts as unknown
    for node in ran.values():
        micros = _whole(node.metrics.get(FORWARD_MS.name, 0) * 1000) or 1
        time = wire.number(wire.STATS_START, clock) + wire.number(wire.STATS_LENGTH, micros)
        yield time + _memory(node.metrics.get(size, 0))
        clock += micros


def _untimed(ran: dict[str, Node], size: str) -> Iterator[bytes]:
    """Yield each op's stats. What TensorBoard would draw as unused is given one byte."""
    shown = {"", *(name.rpartition("/")[0] for name, node in ran.items() if node.metrics.get(size))}
    for position, (name, node) in enumerate(ran.items()):
        scope, outputs = name.rpartition("/")[0], _outputs(node.shapes)
        # That is a box without bytes, and an op without bytes or outputs.
        held = node.metrics.get(size) or (0 if scope in shown and outputs else 1)
        yield _memory(held) + outputs + (b"" if position else _NO_TIME)
        shown.add(scope)


@functools.lru_cache(maxsize=1024)
def _outputs(shapes: tuple[Shape, ...]) -> bytes:
    known = (shape_message(shape) for shape in shapes if shape is not None)
    described = wire.each_message(wire.DESCRIPTION_SHAPE, known)
    return wire.repeated(wire.STATS_OUTPUT, wire.each_message(wire.OUTPUT_DESCRIPTION, described))


@functools.lru_cache(maxsize=1024)
def _memory(size: float) -> bytes:
    return wire.message(wire.STATS_MEMORY, wire.number(wire.MEMORY_TOTAL_BYTES, _whole(size)))


def _whole(value: float) -> int:
    return round(value) if 0 <= value < 2**53 else 0
