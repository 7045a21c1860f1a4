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
        old = before.get((kept.module, kept.attribute))
        if kept.is_buffer:
            yield _remark(recording, kept, WARNING)
        elif old is not None and kept.node and _grows_from(recording, old, kept.node):
            # An attribute that came without a history may be detached between the steps.
            yield _remark(recording, kept, WARNING if nodes[old].tracked else INFO)


def _grows_from(recording: Recording, old: int, new: int) -> bool:
    """Tell whether autograd would chain each step's value to that of the step before."""
    reached, pending = {old}, [old]
    while pending and new not in reached:
        for reader in recording.readers[pending.pop()]:
            node = recording.nodes[reader]
            is_cut = node.role in (Role.DETACH, Role.EXIT) or not node.grad_enabled
            if reader <= new and reader not in reached and not is_cut:
                reached.add(reader)
                pending.append(reader)
    return new in reached


def _remark(recording: Recording, kept: Kept, level: str) -> Remark:
    causes = () if kept.node is None else (kept.node,)
    place = culprit(recording, causes[0], in_backward=False) if causes else Culprit(kept.module)
    name = f"{kept.module}.{kept.attribute}".lstrip(".")
    through = f", by way of {place.text}" if place.op else ""
    message = (
        f"the {'buffer' if kept.is_buffer else 'attribute'} {name} holds on to the step's"
        f" autograd graph{through}. Detach what you store in it"
    )
    return Remark(place, message, causes, level)
