"""Generation, such as a beam search: one node inside a training step, few outputs outside one."""

from __future__ import annotations

from .._data.arguments import Argument, Arguments
from .._data.graph import Edge, Kind, Status
from .._data.metrics import merge_into
from .._data.recording import Call, RecordedNode, Recording, nodes_under

LOSS = ("loss",)  # the path of that output


def collapse_generation(recording: Recording) -> None:
    """Find the innermost functions that feed the model its own output with autograd off."""
    replaced: dict[int, int] = {}
    if recording.losses:  # otherwise the generation is what the user wants to see
        _visit(recording, recording.root, replaced)
    if replaced:
        for node in recording.nodes:
            edges = [(replaced[s], 0) if s in replaced else (s, slot) for s, slot in node.inputs]
            node.inputs = tuple(dict.fromkeys(edges))


def merge_results(recording: Recording, has_search: bool) -> None:
    """Draw all losses as one, and all `hypotheses/tokens`, which a search may have numbered."""
    first: dict[tuple[str, ...], tuple[RecordedNode, dict[Edge, None]]] = {}
    for node in recording.nodes:
        if node.kind is Kind.OUTPUT and (has_search or len(node.path) > 1 or node.path == LOSS):
            if has_search and not node.path[-1].isdigit():
                node.path = tuple(part for part in node.path if not part.isdigit())
            kept, edges = first.setdefault(node.path, (node, {}))
            edges.update(dict.fromkeys(node.inputs))
            if kept is not node:
                kept.repeats += 1
                node.kind, node.inputs = Kind.OP, ()  # an op in no call is not drawn
    for kept, edges in first.values():
        kept.inputs = tuple(edges)


def _visit(recording: Recording, call: Call, replaced: dict[int, int]) -> None:
    for position, child in enumerate(call.children):
        if isinstance(child, int) or child.module is not None:
            continue
        _visit(recording, child, replaced)
        members = nodes_under(child)
        if _runs_without_autograd(recording, members) and _feeds_back(recording, child, members):
            call.children[position] = _collapse(recording, child, members, replaced)


def _runs_without_autograd(recording: Recording, members: list[int]) -> bool:
    nodes = [recording.nodes[index] for index in members]
    if any(node.status.is_fault and node.status is not Status.NOT_FINITE for node in nodes):
        return False
    if any(node.tracked or node.block is not None for node in nodes):
        return False
    return not any(node.grad_enabled and node.module is not None for node in nodes)


def _feeds_back(recording: Recording, call: Call, members: list[int]) -> bool:
    """Tell whether a module's call depends on an earlier call of the same module."""
    entry_of = {index: entry for entry in _entries(call) for index in nodes_under(entry)}
    earliest: dict[int, dict[str | None, Call]] = {}  # for each node, the calls upstream of it
    for index in members:
        upstream: dict[str | None, Call] = {}
        entry = entry_of.get(index)
        for source, _ in recording.nodes[index].inputs:
            for module, earlier in earliest.get(source, {}).items():
                if entry is not None and module == entry.module and earlier is not entry:
                    return True
                upstream[module] = earlier
        if entry is not None:
            upstream[entry.module] = entry
        earliest[index] = upstream
    return False


def _entries(call: Call) -> list[Call]:
    """Return the outermost calls of the model's modules."""
    entries = []
    for child in call.children:
        if isinstance(child, Call):
            entries += [child] if child.module is not None else _entries(child)
    return entries


def _collapse(
    recording: Recording, call: Call, members: list[int], replaced: dict[int, int]
) -> int:
    inside = set(members)
    nodes = [recording.nodes[index] for index in members]
    inputs: list[Edge] = [edge for node in nodes for edge in node.inputs if edge[0] not in inside]
    last = next((node for node in reversed(nodes) if node.shapes), nodes[-1])
    metrics: dict[str, float] = {}
    for node in nodes:
        merge_into(metrics, node.metrics, recording.metrics)
    # It takes the last op's place, so that the recording stays in the order of its edges.
    recording.nodes[members[-1]] = RecordedNode(
        "generation",
        inputs=list(dict.fromkeys(inputs)),
        shapes=last.shapes[:1],
        dtypes=last.dtypes[:1],
        device=last.device,
        source=nodes[0].source,
        arguments=Arguments([Argument("function", call.name), Argument("ops", len(nodes))]),
        metrics=metrics,
        causes=tuple(dict.fromkeys(number for node in nodes for number in node.causes)),
        uncounted=any(node.uncounted for node in nodes),
        status=Status.FROZEN,
        site=call.site,
        grad_enabled=False,
        is_summary=True,
    )
    replaced.update(dict.fromkeys(members, members[-1]))
    return members[-1]
