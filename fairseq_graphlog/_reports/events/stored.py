"""The record from which a graph is read back. docs/format.md describes it.

Format 1's fields are spelled out here, since its first reader refuses any other. All that came
later lies under the key `extras`, which that reader ignores.
"""

from __future__ import annotations

import base64
import contextlib
import json
import operator
import re
import zlib
from typing import Any, Iterable, Iterator

from ..._data.findings import INFO, WARNING, Finding
from ..._data.graph import (
    Argument,
    Arguments,
    Box,
    BoxKind,
    GraphData,
    Kind,
    ModuleInfo,
    Node,
    Shape,
    Slice,
    Status,
)
from ..._data.messages import InputError
from ..._data.metrics import FLOPS, FORWARD_MS, OUTPUT_BYTES, Merge, Metric, Unit
from .scopes import Scopes, read_tree

FORMAT_VERSION = 1
VERSION_ATTRIBUTE = "_graphlog_version"
RECORD_ATTRIBUTE = "_graphlog_record"
UPDATE_ATTRIBUTE = "_graphlog_update"
TAGGED_GRAPH_PLUGIN = "graph_run_metadata"
MAX_RECORD_BYTES = 512 * 2**20  # as JSON; room for the most ops that are ever recorded

_CHUNK = 2**14  # unpacks to 17 MB at most
# The errors that a malformed record can cause.
_DAMAGE = (
    zlib.error, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError,
)  # fmt: skip

_NODE_FIELDS = (
    "op", "kind", "name", "inputs", "shapes", "dtypes", "device", "module", "parameter", "source",
    "arguments", "uncounted", "inferred", "repeats", "status",
)  # fmt: skip
_MODULE_FIELDS = ("type", "output_shape", "parameters", "trainable", "is_companion", "status")
_FINDING_FIELDS = ("kind", "module", "op", "source", "message")
# The metrics that format 1 has a column for: its name, its units in one, and its value for "none".
_COLUMNS = {
    FLOPS.name: ("flops", 1, None),
    FORWARD_MS.name: ("nanoseconds", 1_000_000, 0),
    OUTPUT_BYTES.name: ("output_bytes", 1, 0),
}
_EXTRA_MODULE_FIELDS = (
    "wrapped_name", "is_sharded", "is_unseen", "unmeasured", "tied_to", "inputs", "outputs",
    "metrics",
)  # fmt: skip
_EXTRA_FINDING_FIELDS = ("level", "affected")
_METRIC_FIELDS = ("name", "title", "unit", "merge", "per_module")
_FIRST_RELEASE_NOTES = (
    "The times may be cold, and on an accelerator they are only those of launching the kernels.",
    "Release 0.1 stored no ties between weights, and no finding's causes or affected parameters.",
)

_COMMA = re.compile(r", (?![^\[]*\])")  # but not inside a list
_INTEGER = re.compile(r"-?\d{1,30}", re.ASCII)
_FLOAT = re.compile(r"-?(\d+(\.\d+)?(e[-+]\d+)?|inf)|nan", re.ASCII)
_WORDS = {"?": None, "True": True, "False": False}


class UnreadableGraphError(InputError):
    """No graph can be read from what was named."""


def encode(graph: GraphData, scopes: Scopes) -> bytes:
    """Return a graph's record: JSON, in zlib and base64."""
    # One list for each field is quickest to write, and compresses best.
    nodes = _columns(graph.nodes, _NODE_FIELDS)
    modules = _columns(graph.modules.values(), _MODULE_FIELDS)
    measured = [node.metrics for node in graph.nodes]
    extras = {
        "title": graph.title,
        "update": graph.update,
        "notes": graph.notes,
        "gaps": graph.gaps,
        "has_grouped_order": graph.has_grouped_order,
        "names": nodes["name"],
        "metrics": [_pick(metric, _METRIC_FIELDS) for metric in graph.metrics.values()],
        "values": {
            name: [each.get(name) for each in measured]
            for name in graph.metrics
            if name not in _COLUMNS
        },
        "causes": [[index, node.causes] for index, node in enumerate(graph.nodes) if node.causes],
        "modules": _columns(graph.modules.values(), _EXTRA_MODULE_FIELDS),
        "findings": [_pick(finding, _EXTRA_FINDING_FIELDS) for finding in graph.findings],
        "found_at": [finding.update for finding in graph.findings],
        "not_finite": [_take_not_finite(nodes), _take_not_finite(modules)],
    }
    if graph.has_operands:
        extras["operands"] = [[i, x.operands] for i, x in enumerate(graph.nodes) if x.operands]
    nodes["name"] = [scopes.names[index] for index in range(len(graph.nodes))]
    nodes["arguments"] = [each.text for each in nodes["arguments"]]
    for metric, (name, factor, absent) in _COLUMNS.items():
        nodes[name] = [absent] * len(measured)
        if metric in graph.metrics:
            nodes[name] = [round(m[metric] * factor) if metric in m else absent for m in measured]
    rows = zip(*modules.values())
    record = {
        "nodes": nodes,
        "modules": {name: dict(zip(modules, row)) for name, row in zip(graph.modules, rows)},
        "boxes": {
            name: {"kind": box.kind, "label": box.label, "module": box.module}
            for name, box in scopes.boxes.items()
        },
        "findings": [_pick(finding, _FINDING_FIELDS) for finding in graph.findings],
        "cut_short_at": graph.cut_short_at,
        "extras": extras,
    }
    text = json.dumps(record, separators=(",", ":"), check_circular=False)
    return base64.b64encode(zlib.compress(text.encode(), 1))


def decode(version: int, data: bytes) -> GraphData:
    """Return the graph in a record, or raise UnreadableGraphError.

    The event's checksum and zlib's have shown that these are the bytes that were written, so
    the fields are not checked one by one.
    """
    with _opened(version, data) as record:
        graph = _graph(record)
        if "extras" in record:
            _add_extras(graph, record["extras"])
        else:
            graph.metrics = {each.name: each for each in (FLOPS, FORWARD_MS, OUTPUT_BYTES)}
            graph.notes = _FIRST_RELEASE_NOTES
        _check_edges(graph)
    return graph


def peek(version: int, data: bytes) -> tuple[str, tuple[Finding, ...]]:
    """Return only a record's title and findings, or raise UnreadableGraphError."""
    with _opened(version, data) as record:
        return str(record.get("extras", {}).get("title", "")), _findings(record)


@contextlib.contextmanager
def _opened(version: int, data: bytes) -> Iterator[dict[str, Any]]:
    """Yield a record's JSON, and turn what goes wrong with it into a refusal."""
    if version > FORMAT_VERSION:
        raise UnreadableGraphError(
            f"the graph has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade fairseq_graphlog"
        )
    try:
        yield json.loads(_unpacked(data))
    except UnreadableGraphError:
        raise
    except MemoryError:
        raise UnreadableGraphError("the graph's record does not fit into memory") from None
    except _DAMAGE as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UnreadableGraphError(f"the graph's record is damaged ({reason:.120})") from error


def _unpacked(data: bytes) -> bytes:
    """Decompress a record, after measuring it: a few megabytes can unpack to gigabytes."""
    packed = base64.b64decode(data)
    unpacker, size = zlib.decompressobj(), 0
    for start in range(0, len(packed), _CHUNK):
        size += len(unpacker.decompress(packed[start : start + _CHUNK]))
        if size > MAX_RECORD_BYTES:
            raise UnreadableGraphError(
                f"the graph's record is over the limit of {MAX_RECORD_BYTES >> 20} MiB"
            )
    return zlib.decompress(packed, bufsize=size + 1)


def _check_edges(graph: GraphData) -> None:
    """Refuse an edge from no node. A negative index would silently be that of another one."""
    sources = [source for node in graph.nodes for source, _ in node.inputs]
    for info in graph.modules.values():
        sources += [*info.inputs.values(), *(source for source, _ in info.outputs.values())]
    if sources and not 0 <= min(sources) <= max(sources) < len(graph.nodes):
        raise ValueError("an edge comes from no node")


def _pick(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _columns(items: Iterable[object], names: tuple[str, ...]) -> dict[str, Any]:
    rows = list(map(operator.attrgetter(*names), items))
    return dict(zip(names, zip(*rows))) if rows else dict.fromkeys(names, ())


def _take_not_finite(columns: dict[str, Any]) -> list[int]:
    """Replace the status `not finite` by `ok`, as release 0.1 had it, and return the positions."""
    statuses = columns["status"]
    if Status.NOT_FINITE not in statuses:
        return []
    columns["status"] = [Status.OK if each is Status.NOT_FINITE else each for each in statuses]
    return [index for index, status in enumerate(statuses) if status is Status.NOT_FINITE]


def _graph(record: dict[str, Any]) -> GraphData:
    columns = record["nodes"]
    if len(set(map(len, columns.values()))) != 1:
        raise ValueError("its columns differ in length")
    arguments = {text: _read_arguments(text) for text in set(columns["arguments"])}
    columns["arguments"] = [arguments[text] for text in columns["arguments"]]
    nodes = [_node(row) for row in zip(*(columns[name] for name in _NODE_FIELDS))]
    for metric, (name, factor, absent) in _COLUMNS.items():
        for node, value in zip(nodes, columns[name]):
            if value != absent:
                node.metrics[metric] = value if factor == 1 else value / factor
    boxes = {
        name: Box(fields["label"], BoxKind(fields["kind"]), module=fields["module"])
        for name, fields in record["boxes"].items()
    }
    return GraphData(
        nodes,
        {name: _module(fields) for name, fields in record["modules"].items()},
        read_tree(nodes, boxes),
        _findings(record),
        record["cut_short_at"],
        has_grouped_order=True,
        has_operands="operands" in record.get("extras", {}),
    )


def _add_extras(graph: GraphData, extras: dict[str, Any]) -> None:
    graph.title, graph.notes = extras["title"], tuple(extras["notes"])
    graph.gaps, graph.update = tuple(extras.get("gaps", ())), extras.get("update")
    for node, name in zip(graph.nodes, extras.get("names", ())):
        node.name, node.path = name, node.path and (*node.path[:-1], name)
    graph.has_grouped_order = bool(extras.get("has_grouped_order", True))
    for fields in extras["metrics"]:
        name, title, unit, merge, per_module = (fields[each] for each in _METRIC_FIELDS)
        graph.metrics[name] = Metric(name, title, Unit(unit), Merge(merge), per_module)
    for name, values in extras["values"].items():
        for node, value in zip(graph.nodes, values):
            if value is not None:
                node.metrics[name] = value
    for index, numbers in extras["causes"]:
        graph.nodes[index].causes = tuple(numbers)
    for index, positions in extras.get("operands", ()):
        graph.nodes[index].operands = tuple(positions)
    nodes, modules = extras.get("not_finite", ((), ()))
    for index in nodes:
        graph.nodes[index].status = Status.NOT_FINITE
    infos = list(graph.modules.values())
    for index in modules:
        infos[index].status = Status.NOT_FINITE
    for name in _EXTRA_MODULE_FIELDS:
        for info, value in zip(graph.modules.values(), extras["modules"].get(name, ())):
            setattr(info, name, tuple(value) if type(getattr(info, name)) is tuple else value)
    for info in graph.modules.values():
        info.outputs = {name: (index, slot) for name, (index, slot) in info.outputs.items()}


def _node(row: tuple[Any, ...]) -> Node:
    node = Node(**dict(zip(_NODE_FIELDS, row)))
    node.kind, node.status = Kind(node.kind), Status(node.status)
    node.inputs = [(source, slot) for source, slot in node.inputs]
    node.shapes, node.dtypes = tuple(map(_shape, node.shapes)), tuple(node.dtypes)
    return node


def _module(fields: dict[str, Any]) -> ModuleInfo:
    info = ModuleInfo(**{name: fields[name] for name in _MODULE_FIELDS})
    info.output_shape, info.status = _shape(info.output_shape), Status(info.status)
    return info


def _findings(record: dict[str, Any]) -> tuple[Finding, ...]:
    plain = record["findings"]
    extras = record["extras"]["findings"] if "extras" in record else list(map(_usual, plain))
    updates = record.get("extras", {}).get("found_at", [None] * len(plain))
    if not len(plain) == len(extras) == len(updates):
        raise ValueError("its findings differ in number")
    return tuple(
        Finding(
            **{name: fields[name] for name in _FINDING_FIELDS},
            level=more["level"],
            affected=tuple(more["affected"]),
            update=update,
        )
        for fields, more, update in zip(plain, extras, updates)
    )


def _usual(finding: dict[str, Any]) -> dict[str, Any]:
    """Return a kind's usual level, for release 0.1, which stored none."""
    return {"level": INFO if finding["kind"] == Status.NOT_RUN.value else WARNING, "affected": ()}


def _shape(sizes: Any) -> Shape:
    return None if sizes is None else tuple(map(int, sizes))


def _read_arguments(text: str) -> Arguments:
    """Return an op's arguments from their text, as in `p=0.1, size=[?, 4]`."""
    found = Arguments(map(_parsed, _COMMA.split(text) if text else ()))
    # A string may have looked like a number or a list, and not be written back the same.
    return found if found.text == text else Arguments([Argument("", text)])


def _parsed(text: str) -> Argument:
    name, _, value = text.partition("=")
    if not (name.isidentifier() and value):
        name, value = "", text
    if value.startswith("[") and value.endswith("]"):
        items = (each.split(":", 2) for each in value[1:-1].split(", "))
        parts = (Slice(*map(_scalar, each)) if each[1:] else _scalar(each[0]) for each in items)
        return Argument(name, tuple(parts))
    return Argument(name, _scalar(value))


def _scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text, text)
