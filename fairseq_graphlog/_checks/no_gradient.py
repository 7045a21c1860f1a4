"""`no gradient`: parameters that were used, but that the backward pass never reached."""

from __future__ import annotations

from typing import Iterator

from .._data.findings import INFO, Diagnosis
from .._data.recording import Recording, Role
from .._data.usage import is_under_no_grad, passes_gradient
from .cuts import Cut, is_closed, starved_by_cut, was_for_skipped_layers
from .wording import Blame, by_line

_UNCUT = "Remove the cut, or freeze these weights"


def check(recording: Recording) -> Iterator[Diagnosis]:
    blamed = [
        _blame(recording, cut, parameters)
        for cut, parameters in starved_by_cut(recording).items()
        if not was_for_skipped_layers(recording, cut)
    ]
    return by_line(recording, "no gradient", "no gradient reaches {}", blamed)


def _blame(recording: Recording, cut: Cut, parameters: list[int]) -> Blame:
    node = recording.nodes[cut.node]
    if cut.reaches_loss and is_closed(node) and passes_gradient(node):
        mend = "That code is closed to a recorded step; `trace` shows the inside"
        return Blame(cut.node, parameters, "it is unused, or cut off inside", mend, INFO)
    return Blame(cut.node, parameters, *_reason_and_mend(recording, cut))


def _reason_and_mend(recording: Recording, cut: Cut) -> tuple[str, str]:
    node = recording.nodes[cut.node]
    readers = (recording.nodes[each] for each in recording.consumers[cut.node])
    leaves_torch = any(reader.role is Role.EXIT for reader in readers)
    if not cut.reaches_loss:
        user = "only Python code" if leaves_torch else "nothing"
        return f"{user} uses the result of", "Let it count in the loss, or freeze these weights"
    if node.role is Role.EXIT or (node.role is Role.DETACH and leaves_torch):
        return "a tensor is rebuilt from the Python or numpy values taken at", "Stay in torch"
    if node.role is Role.DETACH:
        return "the path to the loss is cut by", _UNCUT
    if is_under_no_grad(node):
        return "the path to the loss is cut by no_grad, starting with", _UNCUT
    if node.block is not None and not node.block.differentiable:
        mend = "Hand it one that does, or checkpoint with `use_reentrant=False`"
        return "no input requires a gradient, so autograd skips", mend
    if passes_gradient(node):
        return "the path to the loss is cut inside", _UNCUT
    return "there is no derivative of", "Use a soft form of it, or a straight-through estimate"
