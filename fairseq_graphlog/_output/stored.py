"""The record from which a graph is read back. docs/format.md describes it."""

from __future__ import annotations

import base64
import binascii
import itertools
import json
import operator
import zlib
from typing import Any

from .._graph import BoxInfo, BoxKind, Finding, GraphData, Kind, ModuleInfo, Node, Shape, Status

FORMAT_VERSION = 1
VERSION_ATTRIBUTE = "_graphlog_version"
RECORD_ATTRIBUTE = "_graphlog_record"

# One list for each field is quickest to write, and compresses best.
_NODE_FIELDS = (
    "op", "kind", "name", "inputs", "shapes", "dtypes", "device", "module", "parameter", "source",
    "arguments", "flops", "uncounted", "inferred", "repeats", "nanoseconds", "output_bytes",
    "status",
)  # fmt: skip
_fields_of = operator.attrgetter(*_NODE_FIELDS)


class UnreadableGraphError(Exception):
    """The message says why, in one line."""


def encode(graph: GraphData) -> bytes:
    columns = itertools.zip_longest(_NODE_FIELDS, zip(*map(_fields_of, graph.nodes)), fillvalue=())
    record = {
        "nodes": dict(columns),
        "modules": {name: vars(info) for name, info in graph.modules.items()},
        "boxes": {name: vars(info) for name, info in graph.boxes.items()},
        "findings": [vars(finding) for finding in graph.findings],
        "cut_short_at": graph.cut_short_at,
    }
    text = json.dumps(record, separators=(",", ":"), check_circular=False)
    return base64.b64encode(zlib.compress(text.encode(), 1))


def decode(version: int, data: bytes) -> GraphData:
    if version > FORMAT_VERSION:
        raise UnreadableGraphError(
            f"the graph has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade fairseq_graphlog"
        )
    try:
        record = json.loads(zlib.decompress(base64.b64decode(data)))
        columns = [record["nodes"][name] for name in _NODE_FIELDS]
        return GraphData(
            [_node(dict(zip(_NODE_FIELDS, row))) for row in zip(*columns)],
            {name: _module(fields) for name, fields in record["modules"].items()},
            {name: _box(fields) for name, fields in record["boxes"].items()},
            tuple(Finding(**fields) for fields in record["findings"]),
            record["cut_short_at"],
        )
    except (binascii.Error, zlib.error, ValueError, LookupError, TypeError) as error:
        raise UnreadableGraphError(f"the graph's record is damaged ({error})") from error


def _node(fields: dict[str, Any]) -> Node:
    node = Node(**fields)
    node.kind, node.status = Kind(node.kind), Status(node.status)
    node.inputs = [(source, slot) for source, slot in node.inputs]
    node.shapes, node.dtypes = tuple(map(_shape, node.shapes)), tuple(node.dtypes)
    return node


def _module(fields: dict[str, Any]) -> ModuleInfo:
    info = ModuleInfo(**fields)
    info.output_shape, info.status = _shape(info.output_shape), Status(info.status)
    return info


def _box(fields: dict[str, Any]) -> BoxInfo:
    info = BoxInfo(**fields)
    info.kind = BoxKind(info.kind)
    return info


def _shape(sizes: Any) -> Shape:
    return None if sizes is None else tuple(sizes)
