"""`graph kept`: a module's state holds on to the step's autograd graph."""

from __future__ import annotations

from typing import Iterator

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Kind
from .._data.observations import Kept
from .._data.recording import Recording, Role
from .wording import Culprit, Remark, culprit, once_per_line


def check(recording: Recording) -> Iterator[Diagnosis]:
    remarks = _remarks(recording) if recording.observations.kept else ()
    return once_per_line(recording, "graph kept", remarks)


def _remarks(recording: Recording) -> Iterator[Remark]:
    nodes = recording.nodes
    before = {(n.module, n.name): i for i, n in enumerate(nodes) if n.kind is Kind.CONSTANT}
    for kept in recording.observations.kept:
        node, old = nodes[kept.node], before.get((kept.module, kept.attribute))
        if node.kind is not Kind.OP:
            if not node.tracked:  # else its history is older than the step
                yield _remark(kept, Culprit(kept.module), WARNING)  # written through a view
        elif kept.is_buffer:
            yield _remark(kept, culprit(recording, kept.node, in_backward=False), WARNING)
        elif old is not None and _grows_from(recording, old, kept.node):
            # An attribute that came without a history may be detached between the steps.
            level = WARNING if nodes[old].tracked else INFO
            yield _remark(kept, culprit(recording, kept.node, in_backward=False), level)


def _grows_from(recording: Recording, old: int, new: int) -> bool:
    """Tell whether autograd would chain each step's value to that of the step before."""
    reached, pending = {old}, [old]
    while pending and new not in reached:
        for reader in recording.consumers[pending.pop()]:
            node = recording.nodes[reader]
            is_cut = node.role in (Role.DETACH, Role.EXIT) or not node.grad_enabled
            if reader <= new and reader not in reached and not is_cut:
                reached.add(reader)
                pending.append(reader)
    return new in reached


def _remark(kept: Kept, place: Culprit, level: str) -> Remark:
    name = f"{kept.module}.{kept.attribute}".lstrip(".")
    through = f", by way of {place.text}" if place.op else ""
    message = (
        f"the {'buffer' if kept.is_buffer else 'attribute'} {name} holds on to the step's"
        f" autograd graph{through}. Detach what you store in it"
    )
    return Remark(place, message, (kept.node,), level)
