"""What TensorBoard is to point out: a node for each warning, and the colours of "XLA cluster"."""

from __future__ import annotations

import collections
from typing import NamedTuple, Sequence

from ..._data.findings import WARNING, Finding
from ..._data.graph import GraphData, Kind, Status, lineage
from .scopes import FINDINGS_SCOPE, Names

# Only a cause ever has one of these, so the status tells it from its victims.
_CAUSES_ONLY = (Status.NAN.value, Status.FAILED.value)
_MOST_STAND_INS = 3


class Alert(NamedTuple):
    """The node of a warning."""

    name: str
    finding: Finding
    joined: list[int]  # its causes, or what stands in for them
    is_caused: bool

    @property
    def cluster(self) -> str:
        kind = self.finding.kind
        return f"cause: {kind}" if self.is_caused and kind not in _CAUSES_ONLY else kind


def alerts(graph: GraphData) -> list[Alert]:
    warnings = {n: each for n, each in enumerate(graph.findings) if each.level == WARNING}
    causes = collections.defaultdict(list)
    for index, node in enumerate(graph.nodes if warnings else ()):
        for number in node.causes:
            causes[number].append(index)
    names = Names()
    return [
        Alert(
            f"{FINDINGS_SCOPE}/{names.take(finding.kind)}",
            finding,
            causes.get(number) or _stand_ins(graph, finding),
            number in causes,
        )
        for number, finding in warnings.items()
    ]


def clusters(graph: GraphData, warnings: Sequence[Alert]) -> list[str]:
    """Return each node's colour. A closed box is striped with those of the nodes in it.

    Spare weights of a module that ran, and idle modules without any, get none: a healthy
    model has plenty of both.
    """
    words = {status: status.value for status in Status}
    found = [words[node.status] for node in graph.nodes]
    affected = {name for each in warnings for name in each.finding.affected}
    for index, node in enumerate(graph.nodes):
        if node.status is Status.NOT_RUN and node.parameter not in affected:
            owner = graph.modules[node.module or ""]
            if node.kind is Kind.MODULE or owner.status is not Status.NOT_RUN:
                found[index] = ""
    for alert in reversed(warnings):
        for index in alert.joined if alert.is_caused else ():
            found[index] = alert.cluster
    return found


def _stand_ins(graph: GraphData, finding: Finding) -> list[int]:
    """Return a few of the parameters that suffer, or else the last node of the module."""
    nodes, affected = graph.nodes, set(finding.affected)
    victims = [index for index, node in enumerate(nodes) if node.parameter in affected]
    if victims:
        return victims[:_MOST_STAND_INS]
    inside = (i for i, node in enumerate(nodes) if finding.module in lineage(node.module or ""))
    return list(inside)[-1:]
