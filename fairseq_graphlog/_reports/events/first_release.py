"""Works out, from its nodes and messages, what a record of release 0.1 does not say."""

from __future__ import annotations

import dataclasses
import re

from ..._data.findings import INFO, WARNING, Finding
from ..._data.graph import BoxKind, GraphData, Kind, Status, lineage
from ..._data.metrics import FLOPS, FORWARD_MS, OUTPUT_BYTES
from ..._data.walk import upstream_of

METRICS = (FLOPS, FORWARD_MS, OUTPUT_BYTES)
_COLD_TIMES = ("The times may be cold: release 0.1 also timed a process's first step.",)
_NO_TIMES = ("No times: release 0.1 timed only the launch of an accelerator's kernels.",)
NOTES = (_COLD_TIMES, _NO_TIMES)
# "a, b (each: weight, bias); c (weight)"
_UNUSED = re.compile(r"(?:step: |; )([^();]*) \((?:each: )?([^()]*)\)")


def fill_in(graph: GraphData) -> None:
    """Add the notes, the tied weights, and each finding's level, causes and parameters."""
    graph.is_first_release, graph.notes = True, _COLD_TIMES
    if any(node.device not in ("cpu", "meta", "") for node in graph.nodes):
        graph.notes = _NO_TIMES
        del graph.metrics[FORWARD_MS.name]
        for node in graph.nodes:
            node.metrics.pop(FORWARD_MS.name, None)
    causes = [_causes(graph, finding) for finding in graph.findings]
    for number, indices in enumerate(causes):
        for index in indices:
            graph.nodes[index].causes += (number,)
    graph.findings = tuple(_completed(graph, *each) for each in zip(graph.findings, causes))
    _find_tied_weights(graph)
    _find_shared_modules(graph)


def _causes(graph: GraphData, finding: Finding) -> list[int]:
    """Return the nodes that a finding blames. They have its status, but so may other nodes."""
    nodes = graph.nodes
    marked = [index for index, node in enumerate(nodes) if node.status.value == finding.kind]
    if finding.kind in (Status.NAN.value, Status.FAILED.value):
        return marked
    others = finding.message.partition(", and likewise in ")[2]
    modules = {finding.module, *filter(None, others.split(", "))}
    named = [
        index
        for index in marked
        if (nodes[index].op, nodes[index].source) == (finding.op, finding.source)
        if (nodes[index].module or "") in modules or others.endswith(" more")
    ]
    ops = (i for i in marked if nodes[i].kind is Kind.OP)
    # The finding may name a checkpoint or a custom Function, and mean the op that ends it.
    return named or [i for i in ops if finding.module in lineage(nodes[i].module or "")][-1:]


def _completed(graph: GraphData, finding: Finding, causes: list[int]) -> Finding:
    if finding.kind == Status.NOT_RUN.value:
        breaks_ddp = finding.message.endswith("(find_unused_parameters=True)")
        level, affected = WARNING if breaks_ddp else INFO, _unused(graph, finding.message)
    else:
        level, affected = WARNING, _victims(graph, finding.kind, causes)
    return dataclasses.replace(finding, level=level, affected=tuple(affected))


def _unused(graph: GraphData, message: str) -> list[str]:
    known = {node.parameter for node in graph.nodes}
    listed = (
        name if module == "the model" else f"{module}.{name}"
        for modules, names in _UNUSED.findall(message)
        for module in modules.split(", ")
        for name in names.split(", ")
    )
    return [name for name in listed if name in known]


def _victims(graph: GraphData, kind: str, causes: list[int]) -> list[str]:
    """Return the parameters of this status that lead to these causes through no other cause."""
    nodes = graph.nodes
    reached = upstream_of(nodes, causes, lambda index: not nodes[index].causes)
    before = (nodes[index] for index in sorted(reached))
    return [node.parameter for node in before if node.parameter and node.status.value == kind]


def _find_tied_weights(graph: GraphData) -> None:
    """Tie a module to each weight that it reads, if the owner is neither above nor below it."""
    for node in graph.nodes:
        for source, _ in node.inputs if node.module else ():
            weight, reader = graph.nodes[source], node.module or ""
            owner = weight.module or ""
            if weight.parameter and owner not in lineage(reader) and reader not in lineage(owner):
                _tie(graph, reader, [weight.parameter])


def _find_shared_modules(graph: GraphData) -> None:
    """Tie a module to the weights of each child of its that is listed under another parent."""
    shared: dict[tuple[str, str], None] = {}
    for box, outer in graph.root.parents().items():
        if isinstance(box, int) or box.kind is not BoxKind.MODULE or not box.module:
            continue
        if outer.module and outer.module not in lineage(box.module) and box.label != box.module:
            shared[outer.module, box.module] = None
    for holder, module in shared:
        under = (node for node in graph.nodes if module in lineage(node.module or ""))
        _tie(graph, holder, [node.parameter for node in under if node.parameter])


def _tie(graph: GraphData, module: str, weights: list[str]) -> None:
    info = graph.modules[module]
    info.tied_to = tuple(dict.fromkeys((*info.tied_to, *weights)))
