"""What TensorBoard is to point out: a node for each warning, and the colours of "XLA cluster"."""

from __future__ import annotations

import collections
from typing import NamedTuple, Sequence

from ..._data.findings import WARNING, Finding
from ..._data.graph import GraphData, Kind, Status, lineage
from .scopes import FINDINGS_SCOPE, Names

# Only a cause ever has one of these statuses, so it needs no colour of its own.
_CAUSES_ONLY = (Status.NAN.value, Status.FAILED.value)
_MOST_PARAMETERS = 3


class WarningNode(NamedTuple):
    """The node that stands for a warning in the box `findings`."""

    name: str
    finding: Finding
    inputs: list[int]  # its causes, or else other nodes that it is about
    has_causes: bool

    @property
    def colour(self) -> str:
        kind = self.finding.kind
        return f"cause: {kind}" if self.has_causes and kind not in _CAUSES_ONLY else kind


def warning_nodes(graph: GraphData) -> list[WarningNode]:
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
        )
        for number, finding in warnings.items()
    ]


def colours(graph: GraphData, warnings: Sequence[WarningNode]) -> dict[int, str]:
    """Return each colour that is not its node's status. A closed box shows all those in it.

    Unused weights of a module that ran get none, and nor do unused modules without weights:
    a healthy model has plenty of both.
    """
    found = {}
    affected = {name for each in warnings for name in each.finding.affected}
    for index, node in enumerate(graph.nodes):
        if node.status is Status.NOT_RUN and node.parameter not in affected:
            owner = graph.modules[node.module or ""]
            if node.kind is Kind.MODULE or owner.status is not Status.NOT_RUN:
                found[index] = ""
    for warning in reversed(warnings):
        for index in warning.inputs if warning.has_causes else ():
            found[index] = warning.colour
    return found


def _related_nodes(graph: GraphData, finding: Finding) -> list[int]:
    """Return a few of the parameters that a finding affects, or else its module's last node."""
    nodes, affected = graph.nodes, set(finding.affected)
    weights = [index for index, node in enumerate(nodes) if node.parameter in affected]
    if weights:
        return weights[:_MOST_PARAMETERS]
    inside = (i for i, node in enumerate(nodes) if finding.module in lineage(node.module or ""))
    return list(inside)[-1:]
