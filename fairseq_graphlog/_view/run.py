"""Adds to the graph of one update what the rest of its run found."""

from __future__ import annotations

import collections
import dataclasses

from .._data.findings import WARNING, Finding, has_same_cause
from .._data.graph import GraphData, Kind, Status, lineage
from .._data.run import Run
from .._data.walk import parameters_of
from .build import common_status


def with_run(graph: GraphData, run: Run, *, as_recorded: bool = False) -> GraphData:
    """Return a copy of the graph with all the run's findings, or else with a note on them.

    Its own findings keep their positions, which `Node.causes` refers to.
    """
    findings, others, confirmed = list(graph.findings), [], []
    free = dict(enumerate(findings))
    for finding in run.findings:
        matches = [n for n, own in free.items() if _stands_for(finding, own)]
        if not matches:
            others.append(finding)
            continue
        number = max(matches, key=lambda n: free[n].message == finding.message)
        own = free.pop(number)
        if own.level != finding.level and own.kind == Status.ZERO_GRADIENT.value:
            confirmed.append(number)
        if own.level != finding.level or not as_recorded:
            findings[number] = finding
        elif own.update is None:
            findings[number] = dataclasses.replace(own, update=finding.update)
    notes = []
    if not as_recorded:
        findings += others
        if graph.update is not None:
            notes.append(f"The graph is of {run.name_of(graph.update)}.")
    elif warnings := [each for each in others if each.level == WARNING]:
        notes.append(f"The run also found: {'; '.join(map(run.label, warnings))}.")
    findings = [
        dataclasses.replace(each, update=graph.update) if each.update is None else each
        for each in findings
    ]
    merged = dataclasses.replace(
        graph, findings=tuple(findings), notes=(*graph.notes, *notes), run=run
    )
    if confirmed:
        weights = {name for n in confirmed for name in graph.findings[n].affected}
        _mark_zero_gradient(merged, set(confirmed), weights)
    return merged


def _stands_for(finding: Finding, own: Finding) -> bool:
    """Tell whether a finding of the run is one of the graph's own, perhaps since confirmed."""
    if own.level != finding.level and (own.level == WARNING or _is_accepted(own)):
        return False
    # Up to release 0.3, a graph's findings have no update.
    return has_same_cause(finding, own) or (own.update is None and own.message == finding.message)


def _is_accepted(finding: Finding) -> bool:
    return finding.message.startswith("accepted by ")  # nothing else of that is stored


def _mark_zero_gradient(graph: GraphData, numbers: set[int], weights: set[str]) -> None:
    """Give the status that `build.set_statuses` gives for a warning, to copies of the nodes."""
    zero = Status.ZERO_GRADIENT
    nodes = graph.nodes = list(graph.nodes)
    modules = graph.modules = dict(graph.modules)
    held = collections.defaultdict(set)
    for index, node in enumerate(nodes):
        is_named = node.parameter in weights or not numbers.isdisjoint(node.causes)
        if is_named and node.status.rank < zero.rank:
            node = nodes[index] = dataclasses.replace(node, status=zero)
        if node.kind is Kind.PARAMETER and node.is_used_weight:
            for name in lineage(node.module or ""):
                held[name].add(node.status)
    for name, info in modules.items():
        above = modules[name.rpartition(".")[0]].status
        if info.status is Status.OK and zero is (
            common_status(held[name]) if held[name] else above
        ):
            modules[name] = dataclasses.replace(info, status=zero)
    for index, node in enumerate(nodes):
        if node.kind is Kind.OP and node.status is Status.OK:
            read = {nodes[each].status for each in parameters_of(nodes, index)}
            if not read and node.module is not None:
                read = {modules[node.module].status}
            if read and common_status(read) is zero:
                nodes[index] = dataclasses.replace(node, status=zero)
