"""Marks the nodes that a NaN or an infinity reached, in the pass in which it arose."""

from __future__ import annotations

from .._data.graph import Kind, Status, lineage
from .._data.recording import Condition, Recording, Role


def mark_not_finite(draft: Recording, recording: Recording, cause: int) -> None:
    """Mark what the cause of a NaN warning reached. Without a warning, such values do no harm."""
    reached = _in_forward(recording, cause) or _in_backward(recording)
    for index in reached:
        node = draft.nodes[index]
        if not node.status.is_fault and node.status is not Status.NOT_RUN:
            node.status = Status.NOT_FINITE
    owners = {draft.nodes[index].module for index in reached}
    for name in {each for owner in owners if owner is not None for each in lineage(owner)}:
        info = draft.modules[name]
        if info.status in (Status.OK, Status.FROZEN):
            info.status = Status.NOT_FINITE


def _in_forward(recording: Recording, cause: int) -> set[int]:
    """Return the nodes with a NaN or the cause's infinity, and their weights with bad gradients."""
    nodes = recording.nodes
    if not _is_nan_or_inf(nodes[cause].values):
        return set()
    found = {cause}
    for index, node in enumerate(nodes):
        follows = any(source in found for source, _ in node.inputs)
        has_nan = node.values is Condition.NAN and node.role is not Role.UNINITIALISED
        if has_nan or (follows and (node.kind is Kind.OUTPUT or _is_nan_or_inf(node.values))):
            found.add(index)
    if recording.losses and found.isdisjoint(index for index, _ in recording.losses):
        found |= _in_backward(recording)  # it is masked away in the forward pass only
    operands = {source for index in found for source, _ in nodes[index].inputs}
    weights = (index for index in operands if nodes[index].kind is Kind.PARAMETER)
    return found | {index for index in weights if _is_nan_or_inf(nodes[index].gradient)}


def _in_backward(recording: Recording) -> set[int]:
    weights = (i for i, node in enumerate(recording.nodes) if node.kind is Kind.PARAMETER)
    found = {index for index in weights if _is_nan_or_inf(recording.nodes[index].gradient)}
    return found | {op.node for op in recording.backward_ops if _is_nan_or_inf(op.produced)}


def _is_nan_or_inf(condition: Condition | None) -> bool:
    return condition is not None and condition >= Condition.INFINITE
