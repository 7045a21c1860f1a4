"""The lines that go with a table: its totals, and what its numbers leave out."""

from __future__ import annotations

import collections

from .._data.graph import GraphData, Kind, lineage
from .._data.metrics import FLOPS, FORWARD_MS
from .._view.totals import Breakdown


def notes(graph: GraphData, breakdown: Breakdown) -> list[str]:
    """Return the totals first, then the caveats."""
    whole, nodes = breakdown.whole, graph.nodes
    lines = [f"{whole.parameters:,} parameters, {whole.trainable:,} of them trainable."]
    if FLOPS.name in breakdown.modules[""].metrics:
        lines[0] += f" {whole.metrics[FLOPS.name]:,} FLOPs in the forward pass."
    uncounted: collections.Counter[str] = collections.Counter()
    for node in nodes:
        if node.uncounted:
            uncounted[node.op] += node.repeats
    if uncounted:
        text = ", ".join(f"{op} x{count}" for op, count in uncounted.most_common())
        lines.append(f"FLOPs not counted for: {text}.")
    untimed = (node.op for node in nodes if node.uncounted and FORWARD_MS.name not in node.metrics)
    if FORWARD_MS.name in graph.metrics and (text := ", ".join(dict.fromkeys(untimed))):
        lines.append(f"The forward times leave out: {text}.")
    if modules := _applied_elsewhere(graph, breakdown):
        lines.append(
            f"The FLOPs and time of {', '.join(modules)} count under the module that applies "
            "their weights."
        )
    if inferred := sum(node.repeats for node in nodes if node.inferred):
        lines.append(f"Tensors whose origin is inferred: {inferred}.")
    if unknown := sum(node.kind is Kind.CONSTANT and bool(node.source) for node in nodes):
        lines.append(f"Tensors of unknown origin, drawn as constants: {unknown}.")
    if any(info.is_sharded for info in graph.modules.values()):
        lines.append("The statistics of sharded weights and gradients are of this rank's part.")
    if graph.cut_short_at is not None:
        lines.append(f"The graph is cut short: recording stopped after {graph.cut_short_at:,} ops.")
    return [*lines, *graph.notes]


def _applied_elsewhere(graph: GraphData, breakdown: Breakdown) -> list[str]:
    """Name the modules that ran no op, but whose weight another module multiplied by."""
    labels: dict[str, None] = {}
    for node in graph.nodes:
        if node.metrics.get(FLOPS.name):
            for source, _ in node.inputs:
                weight = graph.nodes[source]
                owner = weight.module or ""
                is_foreign = weight.kind is Kind.PARAMETER and owner not in lineage(
                    node.module or ""
                )
                if is_foreign and breakdown.modules[owner].last_position < 0:
                    labels[owner.rpartition(".")[2]] = None
    return list(labels)[:8]
