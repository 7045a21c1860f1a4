"""A graph as TensorBoard's GraphDef, and its times and sizes as RunMetadata."""

from __future__ import annotations

import functools
import operator
from typing import Any

from tensorboardX.proto.graph_pb2 import GraphDef
from tensorboardX.proto.node_def_pb2 import NodeDef

from ..._data.graph import GraphData, Kind, Node, Shape, Status
from ..._data.metrics import FLOPS, FORWARD_MS, OUTPUT_BYTES
from . import stored, wire

_PRODUCER = 22  # the GraphDef version that torch's own writer declares
_look_of = operator.attrgetter(
    "device", "shapes", "dtypes", "source", "arguments", "repeats", "inferred", "status"
)


def graph_def(graph: GraphData) -> bytes:
    nodes = graph.nodes
    read = {source for node in nodes for source, _ in node.inputs}
    drawn = [_node_def(graph, node, index in read) for index, node in enumerate(nodes)]
    if not drawn:
        drawn = [NodeDef(name="nothing ran", op="note").SerializeToString()]
    drawn[-1] += _attribute(stored.VERSION_ATTRIBUTE, stored.FORMAT_VERSION)
    record = NodeDef()
    record.attr[stored.RECORD_ATTRIBUTE].s = stored.encode(graph)
    drawn[-1] += record.SerializeToString()
    header = GraphDef()
    header.versions.producer = _PRODUCER
    return b"".join([*(wire.message(1, each) for each in drawn), header.SerializeToString()])


def run_metadata(graph: GraphData) -> bytes:
    """Lay the ops end to end: TensorBoard times a box from its first start to its last end."""
    by_device: dict[str, list[bytes]] = {}
    clock = 1  # a start or a length of zero counts as unknown
    for node in graph.nodes:
        if node.kind in (Kind.OP, Kind.INPUT, Kind.OUTPUT):  # the rest is shown as unused
            micros = max(1, round(node.metrics.get(FORWARD_MS.name, 0) * 1000))
            stats = wire.message(1, _text(node.name)) + wire.number(2, clock)
            stats += wire.number(5, micros) + _memory(int(node.metrics.get(OUTPUT_BYTES.name, 0)))
            by_device.setdefault(_device(node.device), []).append(wire.message(2, stats))
            clock += micros
    step_stats = b"".join(
        wire.message(1, wire.message(1, _text(device or _device("cpu"))) + b"".join(stats))
        for device, stats in by_device.items()
    )
    return wire.message(1, step_stats)


def with_graph_def(metadata: bytes, definition: bytes) -> bytes:
    return metadata + wire.message(4, wire.message(2, definition))


@functools.lru_cache(maxsize=1024)
def _memory(output_bytes: int) -> bytes:
    return wire.message(6, wire.number(2, output_bytes))


def _node_def(graph: GraphData, node: Node, is_read: bool) -> bytes:
    """Serialised messages merge when they are joined, so what nodes share is built once."""
    parts = [wire.message(1, _text(node.name))]
    for source, slot in node.inputs:
        name = graph.nodes[source].name
        parts.append(wire.message(3, _text(f"{name}:{slot}" if slot else name)))
    if node.module is not None:
        parts.append(_text_attribute("module", node.module))
        if info := graph.modules.get(node.module):
            parts.append(_attribute("class", info.type))
    if node.parameter is not None:
        parts.append(_text_attribute("parameter", node.parameter))
    if FLOPS.name in node.metrics:
        parts.append(_attribute(FLOPS.name, node.metrics[FLOPS.name]))
    parts.append(_shared_part(_op_type(node, is_read), _look_of(node)))
    return b"".join(parts)


@functools.lru_cache(maxsize=1024)
def _shared_part(op: str, look: tuple[Any, ...]) -> bytes:
    device, shapes, dtypes, source, arguments, repeats, inferred, status = look
    attributes = {
        "dtype": ", ".join(dict.fromkeys(dtypes)) or None,
        "source": source or None,
        "arguments": arguments or None,
        "repeats": repeats if repeats > 1 else None,
        "inferred": inferred or None,
        "status": status.value,
        # TensorBoard offers to colour by this.
        "_XlaCluster": None if status is Status.OK else status.value,
    }
    head = NodeDef(op=op, device=_device(device)).SerializeToString()
    parts = [_attribute(key, value) for key, value in attributes.items() if value is not None]
    return b"".join([head, _shapes(shapes), *parts])


def _op_type(node: Node, is_read: bool) -> str:
    # A type with "Const" in it is drawn as a note beside its readers, or else not at all.
    if node.kind in (Kind.PARAMETER, Kind.CONSTANT) and is_read:
        return "Const"
    return "tensor" if node.kind is Kind.CONSTANT else node.op.replace("Const", "const")


@functools.lru_cache(maxsize=4096, typed=True)
def _attribute(key: str, value: str | int | bool) -> bytes:
    if isinstance(value, str):
        return _text_attribute(key, value)
    holder = NodeDef()
    if isinstance(value, bool):
        holder.attr[key].b = value
    else:
        holder.attr[key].i = min(value, 2**63 - 1)
    return bytes(holder.SerializeToString())


def _text_attribute(key: str, value: str) -> bytes:
    return wire.message(5, _key(key) + wire.message(2, wire.message(2, _text(value))))


@functools.lru_cache(maxsize=None)
def _key(key: str) -> bytes:
    return wire.message(1, key.encode())


@functools.lru_cache(maxsize=1024)
def _shapes(shapes: tuple[Shape, ...]) -> bytes:
    holder = NodeDef()
    for shape in shapes:
        proto = holder.attr["_output_shapes"].list.shape.add(unknown_rank=shape is None)
        for size in shape or ():
            proto.dim.add(size=size)
    return bytes(holder.SerializeToString())


@functools.lru_cache(maxsize=None)
def _device(device: str) -> str:
    kind, _, index = device.partition(":")
    return f"/device:{'GPU' if kind == 'cuda' else kind.upper()}:{index or 0}" if device else ""


def _text(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")
