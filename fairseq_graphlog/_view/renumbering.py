"""Copies a graph with its nodes in another order."""

from __future__ import annotations

import dataclasses
import operator
from typing import Iterable

from .._data.graph import Box, Child, GraphData, ModuleInfo, Node

_node_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(Node)))


def renumbered(graph: GraphData, order: Iterable[int]) -> GraphData:
    """Return a graph of just these nodes, as plain `Node`s, and without its empty boxes."""
    numbers = {index: number for number, index in enumerate(order)}
    nodes = [Node(*_node_fields(graph.nodes[index])) for index in numbers]
    for node in nodes:
        node.inputs = [(numbers[source], slot) for source, slot in node.inputs]
    new: dict[Child, Child] = dict(numbers.items())
    for box in reversed(graph.root.walk()):
        copy = Box(box.label, box.kind, [new[c] for c in box.children if c in new], box.module)
        if copy.children:
            new[box] = copy
    modules = {name: ModuleInfo(**vars(info)) for name, info in graph.modules.items()}
    for info in modules.values():
        info.inputs = {name: numbers[i] for name, i in info.inputs.items() if i in numbers}
    return dataclasses.replace(graph, nodes=nodes, modules=modules, root=copy)
