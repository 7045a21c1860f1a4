"""A graph as TensorBoard's two messages.

The GraphDef has the nodes with their cards, the warnings, and the record. The RunMetadata has the
times and memory, which TensorBoard can colour by.
"""

from __future__ import annotations

import collections
import functools
import operator
import re
from typing import Any, Callable, Collection, Iterable, Iterator, NamedTuple, Sequence

from ..._data.findings import WARNING, Finding
from ..._data.graph import (
    GraphData,
    Kind,
    ModuleInfo,
    Node,
    Shape,
    Status,
    format_shape,
    lineage,
    unread_inputs,
)
from ..._data.metrics import FORMATTERS, FORWARD_MS, KEPT_BYTES, OUTPUT_BYTES, Metric, Unit
from ..._data.run import Run
from ..._view.marks import affected_by
from . import stored, wire
from .scopes import FINDINGS_SCOPE, LEGEND_SCOPE, RECORD_NODE, UNTIMED_NODE, Names, Scopes

_PRODUCER = 22  # the GraphDef version that torch's own writer declares
# TensorBoard draws these op types small, beside their neighbours, or not at all if they have none.
_CONSTANT = "Const"
_SPECIAL_OP_TYPES = re.compile("Const|Summary$")
_COLOUR = "_XlaCluster"  # the one attribute that TensorBoard offers to colour by
_MAX_INT = 2**63 - 1
_MAX_TEXT_BYTES = 1000  # the server drops a longer attribute
_shared_fields = operator.attrgetter(
    "op", "kind", "device", "shapes", "dtypes", "source", "arguments.text", "repeats",
    "inferred", "status",
)  # fmt: skip

_START = wire.number(wire.STATS_START, 0)[:-1]  # without its value
_RAN = (Kind.OP, Kind.INPUT, Kind.OUTPUT)  # the rest is shown as unused
# "Compute time" paints the slowest node darkest, and with no time at all, everything. So in a graph
# without times a note is the slowest, and the model stays pale.
_NO_TIMES = "This graph has no times. A later update of a training run has them."
_AN_INSTANT = wire.number(wire.STATS_START, 1) + wire.number(wire.STATS_LENGTH, 1)


def graph_def(graph: GraphData, scopes: Scopes, marks: Marks, record: bytes) -> bytes:
    """Return a serialized GraphDef, whose last node holds the record, if there is one."""
    drawn = [_head(name, "colour") + _attribute(_COLOUR, x) for name, x in marks.legend.items()]
    drawn += _nodes(graph, scopes.names, marks) or [_head("nothing_ran", "note")]
    drawn += [_warning(each, scopes.names) + _attribute(_COLOUR, _CAUSE) for each in marks.warnings]
    if FORWARD_MS.name not in graph.metrics:
        drawn.append(_head(UNTIMED_NODE, "note") + _attribute("message", _NO_TIMES))
    drawn += [_head(marks.note, "note")] if marks.note else []
    if record:
        last = _head(RECORD_NODE, _CONSTANT)
        last += _attribute(stored.VERSION_ATTRIBUTE, stored.FORMAT_VERSION)
        last += b"" if graph.update is None else _attribute(stored.UPDATE_ATTRIBUTE, graph.update)
        last += _entry(stored.RECORD_ATTRIBUTE, wire.message(wire.ATTRIBUTE_STRING, record))
        drawn.append(last)
    versions = wire.message(wire.GRAPH_VERSIONS, wire.number(wire.VERSIONS_PRODUCER, _PRODUCER))
    return wire.repeated(wire.GRAPH_NODE, drawn) + versions


def _device_name(device: str) -> str:
    kind, _, index = device.partition(":")
    return f"/device:{'GPU' if kind == 'cuda' else kind.upper()}:{index or 0}" if device else ""


def _nodes(graph: GraphData, names: dict[int, str], marks: Marks) -> list[bytes]:
    """Return each node's message. Joined messages merge, so what nodes share is built once."""
    nodes, colour_of = graph.nodes, marks.colours
    read = {source for node in nodes for source, _ in node.inputs}
    entries = {name: _card_entry(metric) for name, metric in graph.metrics.items()}
    owners: dict[str | None, bytes] = {
        name: _attribute("module", info.wrapped_name or name) + _class_attribute(info.type)
        for name, info in graph.modules.items()
    }
    encoded = [names[index].encode() for index in range(len(nodes))]
    own_name = wire.each_message(wire.NODE_NAME, encoded)
    as_input = wire.each_message(wire.NODE_INPUT, encoded)
    drawn = []
    for index in names:
        node = nodes[index]
        fields, words = _shared_fields(node), marks.statuses.get(index, "")
        shared = _shared_part(fields, index in read, words, colour_of.get(index))
        parts = [own_name[index], owners.get(node.module, b""), shared]
        for source, slot in node.inputs:
            parts.append(_input(f"{names[source]}:{slot}") if slot else as_input[source])
        if node.kind is Kind.INPUT and colour_of.get(index) == "":
            parts.append(_attribute("unread", True))
        elif node.parameter is not None:
            parts.append(_parameter(node.parameter, graph.modules[node.module or ""], node.module))
        for name, value in node.metrics.items():
            if name in entries:
                parts.append(entries[name](value))
        drawn.append(b"".join(parts))
    return drawn


@functools.lru_cache(maxsize=1024)
def _class_attribute(name: str) -> bytes:
    return _attribute("class", name)


def _input(name: str) -> bytes:
    return wire.text(wire.NODE_INPUT, name)


def _parameter(name: str, owner: ModuleInfo, module: str | None) -> bytes:
    """Return the attribute with a parameter's name, as `named_parameters()` gives it."""
    if owner.is_sharded:  # named_parameters() may have only a flat shard in its place
        caveat = _attribute("statistics", "of the part that this rank holds")
        return _attribute("parameter", name) + caveat
    if owner.wrapped_name:
        name = f"{owner.wrapped_name}.{name[len(module or '') :].lstrip('.')}"
    return _attribute("parameter", name)


def _warning(warning: WarningNode, names: dict[int, str]) -> bytes:
    finding = warning.finding
    parts = [_head(warning.name, finding.level)]
    parts += [_input(names[index]) for index in warning.inputs]
    for number, text in enumerate(_pieces(finding.message), 1):
        parts.append(_attribute("message" if number == 1 else f"message({number})", text))
    parts.append(_attribute("source", warning.source) if warning.source else b"")
    parts.append(_attribute("found_at", warning.found_at) if warning.found_at else b"")
    return b"".join(parts)


def _pieces(text: str) -> list[str]:
    """Cut a text into pieces that each fit into an attribute."""
    rest, pieces = text.encode("utf-8", "backslashreplace"), []
    while rest:
        pieces.append(rest[:_MAX_TEXT_BYTES].decode(errors="ignore"))  # whole characters only
        rest = rest[len(pieces[-1].encode()) :]
    return pieces


def _head(name: str, op: str) -> bytes:
    return wire.text(wire.NODE_NAME, name) + wire.text(wire.NODE_OP, op)


@functools.lru_cache(maxsize=1024)
def _shared_part(fields: tuple[Any, ...], is_read: bool, words: str, colour: str | None) -> bytes:
    op, kind, device, shapes, dtypes, source, arguments, repeats, inferred, status = fields
    attributes = {
        # TensorBoard shows `_output_shapes` only on edges, and a weight has no edge.
        "shape": ", ".join(map(format_shape, shapes[:4])) + (", ..." if shapes[4:] else ""),
        "dtype": ", ".join(dict.fromkeys(dtypes)),
        "source": source,
        "arguments": arguments,
        "repeats": repeats if repeats > 1 else None,
        "inferred": inferred,
        "status": words or status.value,
        _COLOUR: status.value if colour is None else colour,
    }
    parts = [wire.text(wire.NODE_OP, _op_type(op, kind, is_read)), _shapes(shapes)]
    parts.append(wire.text(wire.NODE_DEVICE, _device_name(device)) if device else b"")
    return b"".join(parts + [_attribute(key, value) for key, value in attributes.items() if value])


def _op_type(op: str, kind: Kind, is_read: bool) -> str:
    if kind in (Kind.PARAMETER, Kind.CONSTANT) and is_read:
        return _CONSTANT
    if kind is Kind.CONSTANT:
        return "tensor"
    return _SPECIAL_OP_TYPES.sub(lambda match: match[0].lower(), op)


def _card_entry(metric: Metric) -> Callable[[float], bytes]:
    """Return a function that writes a metric's attribute. Many nodes have the same value."""
    name, unit = metric.name, metric.unit
    shown: Callable[[float], str | int] = int if unit is Unit.COUNT else FORMATTERS[unit]
    entry = functools.lru_cache(maxsize=None)(functools.partial(_attribute, name))
    return functools.lru_cache(maxsize=None)(lambda value: entry(shown(value)))


def _attribute(key: str, value: str | int | bool) -> bytes:
    if isinstance(value, str):
        payload = value.encode("utf-8", "backslashreplace")
        return _text_opening(key, len(payload)) + payload
    field = wire.ATTRIBUTE_BOOL if isinstance(value, bool) else wire.ATTRIBUTE_INT
    return _entry(key, wire.number(field, min(value, _MAX_INT)))


@functools.lru_cache(maxsize=4096)
def _text_opening(key: str, length: int) -> bytes:
    """Return the bytes of an attribute that come before a text of this length."""
    whole = _entry(key, wire.message(wire.ATTRIBUTE_STRING, bytes(length)))
    return whole[: len(whole) - length]


def _entry(key: str, value: bytes) -> bytes:
    pair = wire.text(wire.ENTRY_KEY, key) + wire.message(wire.ENTRY_VALUE, value)
    return wire.message(wire.NODE_ATTRIBUTE, pair)


def _shapes(shapes: tuple[Shape, ...]) -> bytes:
    listed = wire.repeated(wire.LIST_SHAPE, map(_shape_message, shapes))
    return _entry("_output_shapes", wire.message(wire.ATTRIBUTE_LIST, listed)) if shapes else b""


def _shape_message(shape: Shape) -> bytes:
    if shape is None:
        return wire.number(wire.SHAPE_UNKNOWN_RANK, 1)
    sizes = (wire.number(wire.DIMENSION_SIZE, size) for size in shape)
    return wire.repeated(wire.SHAPE_DIMENSION, sizes)


def run_metadata(graph: GraphData, scopes: Scopes, marks: Marks) -> bytes:
    """Return a serialized RunMetadata, with the time and memory of each op that ran."""
    nodes = graph.nodes
    ran = {name: nodes[index] for index, name in scopes.names.items() if nodes[index].kind in _RAN}
    # What a profile leaves out is faded, and loses its name.
    ours = [*marks.legend, *(each.name for each in marks.warnings), *filter(None, [marks.note])]
    blank = Node("", device=next((node.device for node in ran.values()), ""))
    ran.update(dict.fromkeys(ours, blank))
    size = (KEPT_BYTES if KEPT_BYTES.name in graph.metrics else OUTPUT_BYTES).name
    describe = _timed if FORWARD_MS.name in graph.metrics else _untimed
    if describe is _untimed:
        ran[UNTIMED_NODE] = blank
    named = wire.each_message(wire.STATS_NAME, map(str.encode, ran))
    by_device = collections.defaultdict(list)
    for node, name, stats in zip(ran.values(), named, describe(ran, size)):
        by_device[node.device or "cpu"].append(name + stats)
    devices = (
        wire.text(wire.DEVICE_NAME, _device_name(device))
        + wire.repeated(wire.DEVICE_NODE_STATS, stats)
        for device, stats in by_device.items()
    )
    return wire.message(wire.RUN_STEP_STATS, wire.repeated(wire.STEP_DEVICE, devices))


def _timed(ran: dict[str, Node], size: str) -> Iterator[bytes]:
    """Yield each op's stats, end to end in time: a box lasts from its first op to its last."""
    clock = 1  # a start or a length of zero counts as unknown
    for node in ran.values():
        micros = _whole(node.metrics.get(FORWARD_MS.name, 0) * 1000) or 1
        start = _START + wire.varint(clock)  # no two are alike, so `number` would not help
        yield start + wire.number(wire.STATS_LENGTH, micros) + _memory(node.metrics.get(size, 0))
        clock += micros


def _untimed(ran: dict[str, Node], size: str) -> Iterator[bytes]:
    """Yield each op's stats. What TensorBoard would draw as unused is given one byte."""
    shown = {"", *(name.rpartition("/")[0] for name, node in ran.items() if node.metrics.get(size))}
    for name, node in ran.items():
        scope, outputs = name.rpartition("/")[0], _outputs(node.shapes)
        # That is a box without bytes, and an op without bytes or outputs.
        held = node.metrics.get(size) or (0 if scope in shown and outputs else 1)
        yield _memory(held) + outputs + (_AN_INSTANT if name == UNTIMED_NODE else b"")
        shown.add(scope)


@functools.lru_cache(maxsize=1024)
def _outputs(shapes: tuple[Shape, ...]) -> bytes:
    known = (_shape_message(shape) for shape in shapes if shape is not None)
    described = wire.each_message(wire.DESCRIPTION_SHAPE, known)
    return wire.repeated(wire.STATS_OUTPUT, wire.each_message(wire.OUTPUT_DESCRIPTION, described))


@functools.lru_cache(maxsize=1024)
def _memory(size: float) -> bytes:
    return wire.message(wire.STATS_MEMORY, wire.number(wire.MEMORY_TOTAL_BYTES, _whole(size)))


def _whole(value: float) -> int:
    return round(value) if 0 <= value < 2**53 else 0


_CAUSE = "cause"  # of any warning: TensorBoard has only one red
_AFFECTED = "affected"  # what a warning is about, if its status does not say so
_CALM = (Status.OK.value, Status.FROZEN.value, Status.NOT_RUN.value)
_FAULTS = (Status.NO_GRADIENT.value, Status.NOT_FINITE.value, Status.ZERO_GRADIENT.value, _AFFECTED)
_MOST_PARAMETERS = 3


class WarningNode(NamedTuple):
    """The node that stands for a warning in the box `findings`."""

    name: str
    finding: Finding
    inputs: list[int]  # its causes, or else other nodes that it is about
    has_causes: bool
    source: str
    found_at: str  # its update, in a run


class Marks(NamedTuple):
    """The nodes that only TensorBoard's copy of a graph has, and the colours."""

    warnings: list[WarningNode]
    statuses: dict[int, str]  # of the nodes that a warning is about, if their own does not say so
    colours: dict[int, str]  # of the nodes whose status is not their colour; "" for none
    legend: dict[str, str]  # empty without a warning, since the first colours are all calm
    note: str  # the node that says which update is drawn, beside the warnings of a run


def marks_of(graph: GraphData) -> Marks:
    warnings = _warning_nodes(graph)
    affected = _affected(graph, warnings)
    statuses, colours = _statuses(graph, warnings, affected), _colours(graph, warnings, affected)
    legend = _legend(graph, colours.values()) if warnings else {}
    has_note = warnings and graph.update is not None
    # In a box, since the label of an op is cut after eight characters.
    note = f"{FINDINGS_SCOPE}/update_{graph.update}_drawn/note" if has_note else ""
    return Marks(warnings, statuses, colours, legend, note)


def _warning_nodes(graph: GraphData) -> list[WarningNode]:
    warnings = {n: each for n, each in enumerate(graph.findings) if each.level == WARNING}
    causes = collections.defaultdict(list)
    for index, node in enumerate(graph.nodes if warnings else ()):
        for number in node.causes:
            causes[number].append(index)
    names = Names()
    return [
        WarningNode(
            f"{FINDINGS_SCOPE}/{names.take(finding.kind)}",
            finding,
            causes.get(number) or _related_nodes(graph, finding),
            number in causes,
            _with_folder(finding.source, (graph.nodes[i] for i in causes.get(number, ()))),
            "" if finding.update is None else (graph.run or Run()).name_of(finding.update),
        )
        for number, finding in warnings.items()
    ]


def _affected(graph: GraphData, warnings: Sequence[WarningNode]) -> dict[int, list[str]]:
    """Return the kinds of warning that affect each node whose own status shows no fault.

    TensorBoard ignores the colour of a weight, so its readers count too, as do the ops of a module
    that is blamed as a whole. What a NaN has reached shows by its status.
    """
    nodes, found = graph.nodes, collections.defaultdict(list)
    for each in warnings:
        names = set(affected_by(graph, each.finding))
        weights = {index for index, node in enumerate(nodes) if node.parameter in names}
        spreading = set() if each.finding.kind == Status.NAN.value else weights
        blamed = None if each.has_causes else each.finding.module or None
        for index, node in enumerate(nodes if weights or blamed else ()):
            is_marked = node.kind is Kind.OP and (
                blamed in lineage(node.module or "")
                or any(source in spreading for source, _ in node.inputs)
            )
            if (is_marked or index in weights) and not node.status.is_fault:
                found[index].append(each.finding.kind)
    return found


def _statuses(
    graph: GraphData, warnings: Sequence[WarningNode], affected: dict[int, list[str]]
) -> dict[int, str]:
    """Word the status of each node that only the warnings show to be at fault."""
    causing = collections.defaultdict(list)
    for each in warnings:
        for index in each.inputs if each.has_causes else ():
            causing[index].append(each.finding.kind)
    return {
        index: f"{words} {', '.join(dict.fromkeys(kinds))}"
        for words, found in (("affected by:", affected), ("cause of:", causing))
        for index, kinds in found.items()
        if {graph.nodes[index].status.value} != set(kinds)
    }


def _colours(
    graph: GraphData, warnings: Sequence[WarningNode], affected: Iterable[int]
) -> dict[int, str]:
    """Return each colour that is not its node's status. A closed box shows all those in it.

    Unread inputs get none, and nor do unused weights of a module that ran and unused modules
    without weights: a healthy model has plenty of all three.
    """
    found = dict.fromkeys(unread_inputs(graph), "")
    for index, node in enumerate(graph.nodes):
        if node.status is Status.OK:
            continue
        if node.status in (Status.NAN, Status.FAILED):
            found[index] = _CAUSE
        elif node.status is Status.NOT_RUN:
            owner = graph.modules[node.module or ""]
            if node.kind is Kind.MODULE or owner.status is not Status.NOT_RUN:
                found[index] = ""
    found.update(dict.fromkeys(affected, _AFFECTED))
    found.update((index, _CAUSE) for each in warnings if each.has_causes for index in each.inputs)
    return found


def _legend(graph: GraphData, used: Collection[str]) -> dict[str, str]:
    """Return the legend's nodes with their colours, which come first and so fix the palette.

    TensorBoard deals blue, green, teal, amber, orange, red, violet and magenta, in that order.
    """
    shown = {*used, *(node.status.value for node in graph.nodes)}
    amber, orange, magenta, violet = sorted(_FAULTS, key=lambda each: each not in shown)
    last = [violet, magenta] if magenta in shown else []  # violet is close to blue
    order, names = [*_CALM, amber, orange, _CAUSE, *last], Names()
    return {f"{LEGEND_SCOPE}/{names.take(each)}": each for each in order}


def _with_folder(source: str, causes: Iterable[Node]) -> str:
    """Return a finding's bare `file:line` with the folder that its cause has."""
    return next((node.source for node in causes if node.source.endswith(f"/{source}")), source)


def _related_nodes(graph: GraphData, finding: Finding) -> list[int]:
    """Return a few of the parameters that a finding affects, or else its module's last node."""
    nodes, affected = graph.nodes, set(finding.affected)
    weights = [index for index, node in enumerate(nodes) if node.parameter in affected]
    if weights:
        return weights[:_MOST_PARAMETERS]
    if finding.update is not None and not finding.module:  # it is about the whole run
        return []
    inside = (i for i, node in enumerate(nodes) if finding.module in lineage(node.module or ""))
    return list(inside)[-1:]
