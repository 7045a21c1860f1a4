"""A graph as TensorBoard's GraphDef, and its times and sizes as RunMetadata."""

from __future__ import annotations

import functools
from typing import Any

from tensorboardX.proto.graph_pb2 import GraphDef
from tensorboardX.proto.node_def_pb2 import NodeDef

from .._graph import GraphData, Kind, Node, Shape, Status
from . import stored, wire

_PRODUCER = 22  # the GraphDef version that torch's own writer declares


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


def run_metadata(graph: GraphData, with_graph: bytes | None = None) -> bytes:
    """Lay the ops end to end: TensorBoard times a box from its first start to its last end."""
    by_device: dict[str, list[bytes]] = {}
    clock = 1  # a start or a length of zero counts as unknown
    for node in graph.nodes:
        if node.kind in (Kind.OP, Kind.INPUT, Kind.OUTPUT):  # the rest is shown as unused
            micros = max(1, round(node.nanoseconds / 1000))
            stats = wire.message(1, _text(node.name)) + wire.number(2, clock)
            stats += wire.number(5, micros) + wire.message(6, wire.number(2, node.output_bytes))
            by_device.setdefault(_device(node.device), []).append(wire.message(2, stats))
            clock += micros
    step_stats = b"".join(
        wire.message(1, wire.message(1, _text(device or _device("cpu"))) + b"".join(stats))
        for device, stats in by_device.items()
    )
    function_graphs = b"" if with_graph is None else wire.message(4, wire.message(2, with_graph))
    return wire.message(1, step_stats) + function_graphs


def embedded_graph_def(metadata: bytes) -> bytes | None:
    """Return the graph that `run_metadata` was given."""
    function_graphs = wire.find_message(metadata, 4)
    return None if function_graphs is None else wire.find_message(function_graphs, 2)


def _node_def(graph: GraphData, node: Node, is_read: bool) -> bytes:
    names = [(graph.nodes[source].name, slot) for source, slot in node.inputs]
    head = NodeDef(
        name=node.name,
        op=_op_type(node, is_read),
        input=[f"{name}:{slot}" if slot else name for name, slot in names],
        device=_device(node.device),
    )
    info = graph.modules.get(node.module) if node.module is not None else None
    attributes: dict[str, Any] = {
        "module": node.module,
        "class": info and info.type,
        "parameter": node.parameter,
        "dtype": ", ".join(dict.fromkeys(node.dtypes)) or None,
        "source": node.source or None,
        "arguments": node.arguments or None,
        "flops": node.flops,
        "repeats": node.repeats if node.repeats > 1 else None,
        "inferred": node.inferred or None,
        "status": node.status.value,
        # TensorBoard offers to colour by this.
        "_XlaCluster": None if node.status is Status.OK else node.status.value,
    }
    # Serialised messages merge when they are joined, so equal attributes are built once.
    parts = [_attribute(key, value) for key, value in attributes.items() if value is not None]
    return b"".join([head.SerializeToString(), _shapes(node.shapes), *parts])


def _op_type(node: Node, is_read: bool) -> str:
    # A type with "Const" in it is drawn as a note beside its readers, or else not at all.
    if node.kind in (Kind.PARAMETER, Kind.CONSTANT) and is_read:
        return "Const"
    return "tensor" if node.kind is Kind.CONSTANT else node.op.replace("Const", "const")


@functools.lru_cache(maxsize=4096, typed=True)
def _attribute(key: str, value: str | int | bool) -> bytes:
    holder = NodeDef()
    if isinstance(value, str):
        holder.attr[key].s = _text(value)
    elif isinstance(value, bool):
        holder.attr[key].b = value
    else:
        holder.attr[key].i = min(value, 2**63 - 1)
    return bytes(holder.SerializeToString())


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
