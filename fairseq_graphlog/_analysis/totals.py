"""Adds a graph up, module by module."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from .._graph import GraphData, Kind, Node, Shape, lineage


@dataclass
class Totals:
    parameters: int = 0
    trainable: int = 0
    flops: int = 0
    nanoseconds: int = 0
    last_shape: Shape = None

    def add(self, node: Node) -> None:
        self.flops += node.flops or 0
        self.nanoseconds += node.nanoseconds
        if node.shapes and "/bookkeeping" not in node.name:
            self.last_shape = node.shapes[0]


@dataclass
class Breakdown:
    modules: dict[str, Totals]  # each with all that lies under it
    outside: Totals  # the criterion, and whatever else ran around the model
    whole: Totals  # its parameters are the model's alone
    uncounted: collections.Counter[str]
    inferred: int
    unknown: int  # tensors that came from nowhere that could be seen


def add_up(graph: GraphData) -> Breakdown:
    modules = {name: Totals() for name in graph.modules}
    outside, whole = Totals(), Totals()
    companions = {name for name, info in graph.modules.items() if info.is_companion}
    owners = {}
    for name, info in graph.modules.items():
        owners[name] = [modules[each] for each in lineage(name)]
        if not companions.isdisjoint(lineage(name)):
            owners[name][-1] = outside
        for totals in owners[name]:
            totals.parameters += info.parameters
            totals.trainable += info.trainable
    whole.parameters, whole.trainable = modules[""].parameters, modules[""].trainable
    uncounted: collections.Counter[str] = collections.Counter()
    for node in graph.nodes:
        if node.kind is Kind.OP:
            for totals in [whole, *([outside] if node.module is None else owners[node.module])]:
                totals.add(node)
            if node.uncounted:
                uncounted[node.op] += node.repeats
    inferred = sum(node.repeats for node in graph.nodes if node.inferred)
    unknown = sum(node.kind is Kind.CONSTANT and bool(node.source) for node in graph.nodes)
    return Breakdown(modules, outside, whole, uncounted, inferred, unknown)
