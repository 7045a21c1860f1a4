"""Marks what a NaN or an infinity went on to spoil, in the pass in which it arose."""

from __future__ import annotations

from .._data.graph import Kind, Status, lineage
from .._data.recording import Condition, Recording, Role


def mark_spoiled(draft: Recording, recording: Recording, cause: int) -> None:
    """Call this only for a warning: a mask's -inf, or a NaN that is masked away, does no harm."""
    spoiled = _in_forward(recording, cause) or _in_backward(recording)
    for index in spoiled:
        node = draft.nodes[index]
        if not node.status.is_fault and node.status is not Status.NOT_RUN:
            node.status = Status.NOT_FINITE
    owners = {draft.nodes[index].module for index in spoiled}
    for name in {each for owner in owners if owner is not None for each in lineage(owner)}:
        info = draft.modules[name]
        if info.status in (Status.OK, Status.FROZEN):
            info.status = Status.NOT_FINITE


def _in_forward(recording: Recording, cause: int) -> set[int]:
    """Return what holds a NaN or the cause's infinity, and the weights that it ruins in return."""
    nodes = recording.nodes
    if not _is_spoiled(nodes[cause].values):
        return set()
    found = {cause}
    for index, node in enumerate(nodes):
        follows = any(source in found for source, _ in node.inputs)
        has_nan = node.values is Condition.NAN and node.role is not Role.UNINITIALISED
        if has_nan or (follows and (node.kind is Kind.OUTPUT or _is_spoiled(node.values))):
            found.add(index)
    if recording.losses and found.isdisjoint(index for index, _ in recording.losses):
        found |= _in_backward(recording)  # it was masked on its way to the loss, but not back
    operands = {source for index in found for source, _ in nodes[index].inputs}
    weights = (index for index in operands if nodes[index].kind is Kind.PARAMETER)
    return found | {index for index in weights if _is_spoiled(nodes[index].gradient)}


def _in_backward(recording: Recording) -> set[int]:
    weights = (i for i, node in enumerate(recording.nodes) if node.kind is Kind.PARAMETER)
    found = {index for index in weights if _is_spoiled(recording.nodes[index].gradient)}
    return found | {op.node for op in recording.backward_ops if _is_spoiled(op.produced)}


def _is_spoiled(condition: Condition | None) -> bool:
    return condition is not None and condition >= Condition.INFINITE
