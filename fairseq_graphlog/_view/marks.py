"""Which layers of a graph each warning is about, also if it was found in another update."""

from __future__ import annotations

import collections

from .._data.findings import WARNING
from .._data.graph import GraphData


def marked_modules(graph: GraphData) -> dict[str, list[int]]:
    """Map each module that a warning blames or affects to the positions of those findings."""
    warnings = {n: each for n, each in enumerate(graph.findings) if each.level == WARNING}
    nodes = graph.nodes if warnings else []
    owners = {node.parameter: node.module for node in nodes if node.parameter}
    blamed = collections.defaultdict(list)
    for node in nodes:
        for number in node.causes:
            blamed[number].append(node.module)
    marks = collections.defaultdict(list)
    for number, finding in warnings.items():
        named = [finding.module or None, *blamed[number], *map(owners.get, finding.affected)]
        for module in dict.fromkeys(named):
            if module is not None and module in graph.modules:
                marks[module].append(number)
    return dict(marks)
