"""Works out, from its nodes, what a record of release 0.1 does not say."""

from __future__ import annotations

import dataclasses

from ..._data.findings import INFO, WARNING, Finding
from ..._data.graph import GraphData, Status, lineage
from ..._data.metrics import FLOPS, FORWARD_MS, OUTPUT_BYTES
from ..._data.walk import upstream_of


def fill_in(graph: GraphData) -> None:
    graph.metrics = {each.name: each for each in (FLOPS, FORWARD_MS, OUTPUT_BYTES)}
    graph.notes = ("The times may be cold: release 0.1 also timed a process's first step.",)
    if any(node.device not in ("cpu", "meta", "") for node in graph.nodes):
        graph.notes = ("No times: release 0.1 timed only the launch of an accelerator's kernels.",)
        del graph.metrics[FORWARD_MS.name]
        for node in graph.nodes:
            node.metrics.pop(FORWARD_MS.name, None)
    graph.findings = tuple(_completed(graph, *each) for each in enumerate(graph.findings))
    _find_ties(graph)


def _completed(graph: GraphData, number: int, finding: Finding) -> Finding:
    nodes = graph.nodes
    marked = [index for index, node in enumerate(nodes) if node.status.value == finding.kind]
    ops = [i for i in marked if (nodes[i].op, nodes[i].source) == (finding.op, finding.source)]
    ops.sort(key=lambda index: (nodes[index].module or "") != finding.module)
    for index in ops:
        nodes[index].causes += (number,)
    suffering = upstream_of(nodes, ops) if ops else marked
    names = (nodes[i].parameter for i in marked if i in suffering)
    affected = [n for n in names if n and graph.modules[n.rpartition(".")[0]].trainable]
    is_info = finding.kind == Status.NOT_RUN.value and not finding.message.endswith("=True)")
    level = INFO if is_info else WARNING
    return dataclasses.replace(finding, level=level, affected=tuple(affected))


def _find_ties(graph: GraphData) -> None:
    """A module that reads a weight whose owner is neither above nor below it shares that weight."""
    for node in graph.nodes:
        for source, _ in node.inputs if node.module else ():
            weight, reader = graph.nodes[source], node.module or ""
            owner = weight.module or ""
            if weight.parameter and owner not in lineage(reader) and reader not in lineage(owner):
                info = graph.modules[reader]
                info.tied_to = tuple(dict.fromkeys((*info.tied_to, weight.parameter)))
