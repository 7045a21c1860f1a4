"""Which layers of a graph each warning is about, also if it was found in another update."""

from __future__ import annotations

import collections

from .._data.findings import WARNING, Finding
from .._data.graph import GraphData, Status


def affected_by(graph: GraphData, finding: Finding) -> tuple[str, ...]:
    """Return a finding's weights. If nothing at all trains, they are all that should."""
    if finding.kind == "wrong mode":  # they are all the model's, and would bury the layers it names
        return ()
    if finding.affected or finding.kind != "no update" or finding.update is None:
        return finding.affected
    idle = (Status.FROZEN, Status.NOT_RUN)
    weights = () if finding.module or finding.op else graph.nodes
    return tuple(x.parameter for x in weights if x.parameter and x.status not in idle)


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
        named = [
            finding.module or None,
            *blamed[number],
            *map(owners.get, affected_by(graph, finding)),
        ]
        for module in dict.fromkeys(named):
            if module is not None and module in graph.modules:
                marks[module].append(number)
    return dict(marks)
