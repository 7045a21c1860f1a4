"""`graph kept`: a module's buffer or attribute keeps the step's autograd graph alive."""

from __future__ import annotations

from typing import Iterable

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Kind
from .._data.observations import Retained
from .._data.recording import Recording
from .._data.usage import detaches
from .._data.walk import downstream_of
from .wording import Culprit, OpProblem, culprit, merge_op_problems


def check(recording: Recording) -> Iterable[Diagnosis]:
    if not recording.observations.retained:
        return []
    nodes, problems = recording.nodes, []
    old_values = {(n.module, n.name): i for i, n in enumerate(nodes) if n.kind is Kind.CONSTANT}
    for kept in recording.observations.retained:
        old = old_values.get((kept.module, kept.attribute))
        if kept.is_buffer:
            problems.append(_describe(recording, kept, WARNING))
        elif old is not None and kept.node and _chains_to(recording, old, kept.node):
            # If the old value has no history, the user may detach it between steps.
            problems.append(_describe(recording, kept, WARNING if nodes[old].tracked else INFO))
    return merge_op_problems(recording, "graph kept", problems)


def _chains_to(recording: Recording, old: int, new: int) -> bool:
    """Tell whether autograd links the new value to the old, and so each step to the one before."""

    def keeps_history(index: int) -> bool:
        node = recording.nodes[index]
        return index <= new and node.grad_enabled and not detaches(node)

    return new in downstream_of(recording.readers, [old], keeps_history)


def _describe(recording: Recording, kept: Retained, level: str) -> OpProblem:
    causes = () if kept.node is None else (kept.node,)
    place = culprit(recording, causes[0]) if causes else Culprit(kept.module)
    name = f"{kept.module}.{kept.attribute}".lstrip(".")
    through = f", through {place.text}" if place.op else ""
    message = (
        f"the {'buffer' if kept.is_buffer else 'attribute'} {name} holds on to the step's"
        f" autograd graph{through}. Detach the value before you store it"
    )
    return OpProblem(place, message, causes, level)
