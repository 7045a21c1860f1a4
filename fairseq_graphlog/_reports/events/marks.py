"""What TensorBoard is to point out: a node for each warning, and the colours of "XLA cluster"."""

from __future__ import annotations

import collections
from typing import Collection, Iterable, NamedTuple, Sequence

from ..._data.findings import WARNING, Finding
from ..._data.graph import GraphData, Kind, Node, Status, lineage, unread_inputs
from .scopes import FINDINGS_SCOPE, LEGEND_SCOPE, Names

_AFFECTED = "affected"  # a weight that a warning is about, and whose status does not say so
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


class Marks(NamedTuple):
    """The nodes that only TensorBoard's copy of a graph has, and the colours."""

    warnings: list[WarningNode]
    cause_colour: str
    colours: dict[int, str]  # of the nodes whose status is not their colour; "" for none
    legend: dict[str, str]  # empty without a warning, since the first colours are all calm


def marks_of(graph: GraphData) -> Marks:
    warnings = _warning_nodes(graph)
    colours = _colours(graph, warnings)
    legend = _legend(graph, warnings, colours.values()) if warnings else {}
    return Marks(warnings, _cause_colour(warnings), colours, legend)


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
        )
        for number, finding in warnings.items()
    ]


def _colours(graph: GraphData, warnings: Sequence[WarningNode]) -> dict[int, str]:
    """Return each colour that is not its node's status. A closed box shows all those in it.

    Unread inputs get none, and nor do unused weights of a module that ran and unused modules
    without weights: a healthy model has plenty of all three.
    """
    found = dict.fromkeys(unread_inputs(graph), "")
    affected = {name for each in warnings for name in each.finding.affected}
    cause = _cause_colour(warnings)
    for index, node in enumerate(graph.nodes):
        if node.status in (Status.NAN, Status.FAILED):
            found[index] = cause
        elif node.parameter in affected and not node.status.is_fault:
            found[index] = _AFFECTED
        elif node.status is Status.NOT_RUN:
            owner = graph.modules[node.module or ""]
            if node.kind is Kind.MODULE or owner.status is not Status.NOT_RUN:
                found[index] = ""
    found.update((index, cause) for each in warnings if each.has_causes for index in each.inputs)
    return found


def _cause_colour(warnings: Sequence[WarningNode]) -> str:
    """Name the colour of all warnings and their causes. TensorBoard has only one red."""
    return f"cause: {', '.join({each.finding.kind: None for each in warnings})}"


def _legend(
    graph: GraphData, warnings: Sequence[WarningNode], used: Collection[str]
) -> dict[str, str]:
    """Return the legend's nodes with their colours, which come first and so fix the palette.

    TensorBoard deals blue, green, teal, amber, orange, red, violet and magenta, in that order.
    """
    shown = {*used, *(node.status.value for node in graph.nodes)}
    amber, orange, magenta, violet = sorted(_FAULTS, key=lambda each: each not in shown)
    last = [violet, magenta] if magenta in shown else []  # violet is close to blue
    order, names = [*_CALM, amber, orange, _cause_colour(warnings), *last], Names()
    return {f"{LEGEND_SCOPE}/{names.take(each.partition(':')[0])}": each for each in order}


def _with_folder(source: str, causes: Iterable[Node]) -> str:
    """Return a finding's bare `file:line` with the folder that its cause has."""
    return next((node.source for node in causes if node.source.endswith(f"/{source}")), source)


def _related_nodes(graph: GraphData, finding: Finding) -> list[int]:
    """Return a few of the parameters that a finding affects, or else its module's last node."""
    nodes, affected = graph.nodes, set(finding.affected)
    weights = [index for index, node in enumerate(nodes) if node.parameter in affected]
    if weights:
        return weights[:_MOST_PARAMETERS]
    inside = (i for i, node in enumerate(nodes) if finding.module in lineage(node.module or ""))
    return list(inside)[-1:]
