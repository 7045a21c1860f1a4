"""Gives edges to a tensor that one call made out of torch's sight, and that other calls read."""

from __future__ import annotations

from .._data.graph import Kind
from .._data.recording import Call, Recording, calls_under, nodes_under


def draw_shared_tensors(draft: Recording, recording: Recording) -> None:
    """Make each an op of the call that made it. As a constant, it would join nothing."""
    nodes, readers = recording.nodes, recording.readers
    if not any(node.source and node.kind is Kind.CONSTANT for node in nodes):
        return
    calls = list(calls_under(draft.root))
    parents = {child: call for call in calls for child in call.children}
    for call in (each for each in calls if each.made):
        positions = {i: n for n, child in enumerate(call.children) for i in nodes_under(child)}
        added = []
        for index in call.made:
            inside = [each for each in readers[index] if each in positions]
            outside = {nodes[each].site for each in readers[index] if each not in positions}
            # If another call of the same code has it too, it comes from a cache.
            is_cached = any(nodes[each].site in outside for each in inside)
            homes = {parents[each] for each in readers[index] if each in parents}
            if len(homes) > 1 and not is_cached:
                node = draft.edit(index)
                node.kind, node.op, node.name, node.inferred = Kind.OP, "tensor", "", True
                node.module, node.site = _module_of(call, parents), hash((call.site, node.location))
                added.append((positions[inside[0]] if inside else len(call.children), index))
        for position, index in sorted(added, reverse=True):
            call.children.insert(position, index)


def _module_of(call: Call, parents: dict[Call | int, Call]) -> str | None:
    while call.module is None and call in parents:
        call = parents[call]
    return call.module
