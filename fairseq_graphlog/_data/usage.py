"""Which weights a step trained, which it left frozen and which it never used."""

from __future__ import annotations

import collections

from .graph import Kind, Status, lineage
from .recording import RecordedNode, Recording, Role
from .weight_uses import WeightUses


def nodes_of_kind(recording: Recording, kind: Kind) -> list[int]:
    return [index for index, node in enumerate(recording.nodes) if node.kind is kind]


def parameter_usage(recording: Recording) -> dict[int, Status]:
    """Map each parameter's node to `OK`, `FROZEN` or `NOT_RUN`."""
    nodes, readers, uses = recording.nodes, recording.readers, WeightUses(recording)
    usage = dict.fromkeys(nodes_of_kind(recording, Kind.PARAMETER), Status.OK)
    used_under_no_grad, is_whole_step = {}, recording.is_whole_step
    for index in usage:
        node = nodes[index]
        if not node.tracked:
            usage[index] = Status.FROZEN
        # Settle the common case quickly: it got a gradient, or would have in a backward pass.
        is_trained = readers[index] and (
            node.gradient is not None or (not is_whole_step and nodes[readers[index][0]].tracked)
        )
        if is_trained or node.is_unseen:
            continue
        if not (users := uses.users_of(index)):
            usage[index] = Status.NOT_RUN if recording.cut_short_at is None else Status.OK
        elif all(is_under_no_grad(nodes[each]) for each in users):
            used_under_no_grad[index] = users
        elif uses.is_updated_by_hand(index):
            usage[index] = Status.FROZEN  # as a teacher that averages its student
    # A module under no_grad is frozen, unless it cuts off trainable layers before it.
    if used_under_no_grad and any(node.tracked and node.kind is Kind.OP for node in nodes):
        cutting = no_grad_entries(recording).keys()
        for index, users in used_under_no_grad.items():
            if cutting.isdisjoint(users):
                usage[index] = Status.FROZEN
    return usage


def modules_that_ran(recording: Recording, usage: dict[int, Status]) -> set[str]:
    """Return the modules that ran, but not those entered only to read weights, as `state_dict`."""
    nodes, not_run = recording.nodes, Status.NOT_RUN
    only_read = [i for i, status in usage.items() if status is not_run and recording.readers[i]]
    if not only_read:
        return set(recording.modules_run)
    used = {nodes[i].module for i, status in usage.items() if status is not not_run}
    busy = {m for name in used | WeightUses(recording).called_modules for m in lineage(name or "")}
    idle = {module for i in only_read for module in lineage(nodes[i].module or "")} - busy
    return recording.modules_run - idle


def no_grad_entries(recording: Recording) -> dict[int, int]:
    """Map each op under no_grad that reads trainable layers' output to the first op that did."""
    nodes = recording.nodes
    entries: dict[int, int] = {}
    trainable: set[int] = set()  # a gradient could flow from these back to a parameter
    for index, node in enumerate(nodes):
        sources = [source for source, _ in node.inputs]
        if node.kind is Kind.PARAMETER and node.tracked:
            trainable.add(index)
        elif passes_gradient(node):
            if not trainable.isdisjoint(sources):
                trainable.add(index)
        elif is_under_no_grad(node):
            if earlier := [entries[each] for each in sources if each in entries]:
                entries[index] = earlier[0]
            elif any(each in trainable and nodes[each].kind is Kind.OP for each in sources):
                entries[index] = index
    return entries


def is_under_no_grad(node: RecordedNode) -> bool:
    """Tell whether the user's code, and not a custom Function, switched autograd off for an op."""
    return not (node.tracked or (node.block or node).grad_enabled) and node.kind is Kind.OP


def passes_gradient(node: RecordedNode) -> bool:
    """Tell whether a gradient can flow back through a node, also as part of a custom Function."""
    if node.tracked or node.block is None or not node.block.differentiable:
        return node.tracked
    is_float = any(dtype.startswith(("float", "bfloat", "complex")) for dtype in node.dtypes)
    return is_float and not detaches(node)


def detaches(node: RecordedNode) -> bool:
    """Tell whether an op leaves autograd on purpose, as `detach`, `item` and `numpy` do."""
    return node.role in (Role.DETACH, Role.EXIT)


def modules_holding(recording: Recording) -> dict[int, tuple[str, ...]]:
    """Map each parameter's node to the modules whose statistics include it, through ties too."""
    sharers: dict[str, set[str]] = collections.defaultdict(set)
    for name, info in recording.modules.items():
        for weight in info.tied_to:
            sharers[weight].update(lineage(name))
    holders = {}
    for index, node in enumerate(recording.nodes):
        if node.parameter is not None:
            modules = lineage(node.module or "")
            if len(modules) > 1 and recording.modules[modules[-2]].is_companion:
                modules = modules[:-1]
            shared = sharers.get(node.parameter)
            holders[index] = tuple(shared.union(modules)) if shared else modules
    return holders
