"""Adds a graph up: by module for the tables, and by node for what a drawing shows as one box.

The two differ where a module is called twice, or another module's ops run inside its call.
"""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field
from typing import Iterable, Sequence

from .._data.graph import SLOTS, BoxKind, GraphData, Kind, Shape, Status, enclosing, lineage
from .._data.metrics import FLOPS, FORWARD_MS, Merge, merge_into
from .._data.recording import nodes_under


@dataclass(**SLOTS)
class Totals:
    """The numbers of one module, with all that lies under it."""

    parameters: int = 0
    trainable: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    tied_to: tuple[str, ...] = ()
    shape: Shape = None
    last_position: int = -1  # of its last op that has an output and is no bookkeeping

    def add(self, part: Totals) -> None:
        self.parameters += part.parameters
        self.trainable += part.trainable
        for name, value in part.metrics.items():
            self.metrics[name] += value
        if part.last_position > self.last_position:
            self.last_position = part.last_position


@dataclass
class Breakdown:
    """A graph's totals."""

    modules: dict[str, Totals]
    outside: Totals  # the criterion, and whatever else ran around the model
    whole: Totals  # its parameters are the model's alone


def add_up(graph: GraphData) -> Breakdown:
    """Sum the numbers of the ops and weights under each module."""
    summable = (name for name, metric in graph.metrics.items() if metric.merge is Merge.SUM)
    zeros: dict[str, float] = dict.fromkeys(summable, 0)
    modules = {
        name: Totals(info.parameters, info.trainable, zeros.copy(), (), info.output_shape)
        for name, info in graph.modules.items()
    }
    outside = Totals(metrics=dict(zeros))
    boxes = (box for box in graph.root.walk() if box.kind is BoxKind.BOOKKEEPING)
    bookkeeping = {index for box in boxes for index in nodes_under(box)}
    failed = []
    for position, node in enumerate(graph.nodes):
        if node.kind is Kind.OP:
            own = outside if node.module is None else modules[node.module]
            for name, value in node.metrics.items():
                if name in zeros:
                    own.metrics[name] += value
            if node.shapes and position not in bookkeeping:
                own.last_position = position
            elif not node.shapes and node.status is Status.FAILED:
                failed.append(position)
    for name, info in reversed(graph.modules.items()):  # children before their parents
        if name:
            (outside if info.is_companion else modules[name.rpartition(".")[0]]).add(modules[name])
    model = modules[""]
    summed = {name: model.metrics[name] + outside.metrics[name] for name in zeros}
    for metric in graph.modules[""].unmeasured:  # what was not measured must not read as zero
        if not summed.get(metric):
            summed.pop(metric, None)
    for name, weights in _ties(graph).items():
        modules[name].tied_to = tuple(weights)
    for name, info in graph.modules.items():
        if info.metrics:
            modules[name].metrics.update(info.metrics)
        for metric in info.unmeasured:
            modules[name].metrics.pop(metric, None)
    # No result was seen of a list of layers, nor of a module that was entered by a method.
    if unseen := {name for name, totals in modules.items() if totals.shape is None}:
        for name, shape in _leaving_shapes(graph, unseen - _crashed(graph, failed)).items():
            modules[name].shape = shape
    return Breakdown(modules, outside, Totals(model.parameters, model.trainable, summed))


def add_up_nodes(
    graph: GraphData, nodes: Iterable[int], modules: Sequence[str], *, is_box: bool
) -> dict[str, float]:
    """Return the numbers of the nodes in one box, or of like nodes that are drawn as one.

    A box has its nodes' sums, and the statistics of the `modules` that it stands for.
    """
    known = graph.metrics
    summed = {name for name, each in known.items() if each.per_module and each.merge is Merge.SUM}
    values: dict[str, float] = {}
    for module in modules:
        merge_into(values, graph.modules[module].metrics, known)
    has_ops = is_box
    unknown: set[str] = set()  # if these have no number, it is not because they are zero
    for node in (graph.nodes[index] for index in nodes):
        own = node.metrics
        merge_into(values, {k: own[k] for k in (summed if is_box else known) if k in own}, known)
        has_ops |= node.kind in (Kind.OP, Kind.CONSTANT)
        if not modules:
            unknown.update(graph.modules[node.module or ""].unmeasured)
            unknown.update((FLOPS.name, FORWARD_MS.name) if node.uncounted else ())
    if has_ops:
        values = {**dict.fromkeys(summed - unknown, 0), **values}
    unmeasured = {name for module in modules for name in graph.modules[module].unmeasured}
    return {name: value for name, value in values.items() if name not in unmeasured}


def _leaving_shapes(graph: GraphData, modules: set[str]) -> dict[str, Shape]:
    """Return the last shape that left each module, taking masks and scalars only if all are."""
    nodes = graph.nodes
    crossing = {
        (edge, node.module)
        for node in nodes
        for edge in node.inputs
        if nodes[edge[0]].module != node.module and nodes[edge[0]].kind is Kind.OP
    }
    best: dict[str, tuple[tuple[bool, bool, int, int], Shape]] = {}
    for (index, slot), reader in crossing:
        node, around = nodes[index], () if reader is None else lineage(reader)
        if node.module is None or slot >= min(len(node.shapes), len(node.dtypes)):
            continue
        for name in modules.intersection(lineage(node.module)).difference(around):
            is_real = node.dtypes[slot].startswith(("float", "bfloat", "complex"))
            rank = math.prod(node.shapes[slot] or ()) > 1, is_real, index, -slot
            if name not in best or rank > best[name][0]:
                best[name] = rank, node.shapes[slot]
    return {name: shape for name, (_, shape) in best.items()}


def _crashed(graph: GraphData, failed: list[int]) -> set[str]:
    """Return the modules that the exceptions of these ops went through."""
    parents = graph.root.parents() if failed else {}
    found: set[str] = set()
    for index in failed:
        if (module := graph.nodes[index].module) is not None:
            for each in (module, *(box.module for box in enclosing(parents, index))):
                found.update(lineage(each or ""))
    return found


def _ties(graph: GraphData) -> dict[str, dict[str, None]]:
    """Return the weights that each module shares with an owner outside it."""
    ties: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for name, info in graph.modules.items():
        for weight in info.tied_to:
            owners = lineage(weight.rpartition(".")[0])
            for module in lineage(name):
                if module not in owners or module == name != owners[0]:
                    ties[module][weight] = None
    return ties
