"""Adds a graph up, module by module."""

from __future__ import annotations

import collections
from dataclasses import dataclass, replace

from .._graph import SLOTS, GraphData, Kind, Shape


@dataclass(**SLOTS)
class Totals:
    parameters: int = 0
    trainable: int = 0
    flops: int = 0
    nanoseconds: int = 0
    last_shape: Shape = None
    last_position: int = -1  # of the node that has that shape

    def add(self, part: Totals) -> None:
        self.parameters += part.parameters
        self.trainable += part.trainable
        self.flops += part.flops
        self.nanoseconds += part.nanoseconds
        if part.last_position > self.last_position:
            self.last_shape, self.last_position = part.last_shape, part.last_position


@dataclass
class Breakdown:
    modules: dict[str, Totals]  # each with all that lies under it
    outside: Totals  # the criterion, and whatever else ran around the model
    whole: Totals  # its parameters are the model's alone
    uncounted: collections.Counter[str]
    inferred: int
    unknown: int  # tensors that came from nowhere that could be seen


def add_up(graph: GraphData) -> Breakdown:
    modules = {
        name: Totals(each.parameters, each.trainable) for name, each in graph.modules.items()
    }
    outside = Totals()
    uncounted: collections.Counter[str] = collections.Counter()
    for position, node in enumerate(graph.nodes):
        if node.kind is Kind.OP:
            own = outside if node.module is None else modules[node.module]
            own.flops += node.flops or 0
            own.nanoseconds += node.nanoseconds
            if node.shapes and "/bookkeeping" not in node.name:
                own.last_shape, own.last_position = node.shapes[0], position
            if node.uncounted:
                uncounted[node.op] += node.repeats
    for name, info in reversed(graph.modules.items()):  # children before their parents
        if name:
            (outside if info.is_companion else modules[name.rpartition(".")[0]]).add(modules[name])
    whole = replace(modules[""])
    whole.flops += outside.flops
    whole.nanoseconds += outside.nanoseconds
    inferred = sum(node.repeats for node in graph.nodes if node.inferred)
    unknown = sum(node.kind is Kind.CONSTANT and bool(node.source) for node in graph.nodes)
    return Breakdown(modules, outside, whole, uncounted, inferred, unknown)
