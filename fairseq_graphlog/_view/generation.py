"""Draws generation inside a training step, such as a beam search, as one node."""

from __future__ import annotations

from .._data.graph import Argument, Arguments, Edge, Status
from .._data.metrics import merge_into
from .._data.recording import Call, RecordedNode, Recording, nodes_under


def collapse_generation(recording: Recording) -> None:
    """Make one node of each innermost function that feeds the model its own output, untracked."""
    replaced: dict[int, int] = {}
    if recording.losses:  # otherwise the generation is what the user wants to see
        _visit(recording, recording.root, replaced)
    if replaced:
        for node in map(recording.edit, range(len(recording.nodes))):
            edges = [(replaced[s], 0) if s in replaced else (s, slot) for s, slot in node.inputs]
            node.inputs = tuple(dict.fromkeys(edges))


def _visit(recording: Recording, call: Call, replaced: dict[int, int]) -> None:
    for position, child in enumerate(call.children):
        if isinstance(child, int) or child.module is not None:
            continue
        _visit(recording, child, replaced)
        members = nodes_under(child)
        if _runs_without_autograd(recording, members) and _feeds_back(recording, child, members):
            call.children[position] = summary = _collapse(recording, child, members)
            replaced.update(dict.fromkeys(members, summary))


def _runs_without_autograd(recording: Recording, members: list[int]) -> bool:
    """Tell whether autograd is off for these ops, and none has a fault that must stay in sight."""
    return not any(
        node.requires_grad
        or node.block is not None
        or (node.grad_enabled and node.module is not None)
        or node.status.rank > Status.NOT_FINITE.rank
        for node in map(recording.nodes.__getitem__, members)
    )


def _feeds_back(recording: Recording, call: Call, members: list[int]) -> bool:
    """Tell whether a module is given what was made of its own result. A cache does not count."""
    call_of = {index: outer for outer in _module_calls(call) for index in nodes_under(outer)}
    # For each node, the modules upstream of it, and whether the path has run outside all modules.
    reached: dict[int, set[tuple[str | None, bool]]] = {}
    for index in members:
        sources = (reached.get(source, ()) for source, _ in recording.nodes[index].inputs)
        upstream = {each for source in sources for each in source}
        if (outer := call_of.get(index)) is None:
            reached[index] = {(module, True) for module, _ in upstream}
        elif (outer.module, True) in upstream:
            return True
        else:
            reached[index] = upstream | {(outer.module, False)}
    return False


def _module_calls(call: Call) -> list[Call]:
    """Return the outermost calls of the model's modules."""
    calls = []
    for child in call.children:
        if isinstance(child, Call):
            calls += [child] if child.module is not None else _module_calls(child)
    return calls


def _collapse(recording: Recording, call: Call, members: list[int]) -> int:
    """Replace a call's ops by one node, and return its index."""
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
    return members[-1]
