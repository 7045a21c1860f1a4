"""`no gradient`: parameters that were used, but that the backward pass never reached."""

from __future__ import annotations

import collections
from typing import Iterator

from .._data.findings import INFO, Diagnosis
from .._data.recording import Recording, Role
from .._data.usage import is_under_no_grad, passes_gradient
from .cuts import Cut, is_closed, starved_by_cut, was_for_skipped_layers
from .wording import Blame, by_line

_UNCUT = "Remove the cut, or freeze these weights"
_WAITING = "They have an optimizer of their own, which took no step here, so that may be meant"


def check(recording: Recording) -> Iterator[Diagnosis]:
    blamed = []
    waiting = recording.observations.waiting
    for cuts in _by_cause(recording):
        first, *others = sorted(cuts, key=lambda cut: (not cut.reaches_loss, cut.node))
        starved = [index for parameters in cuts.values() for index in parameters]
        blame = _blame(recording, first, starved)._replace(further_causes=[e.node for e in others])
        if due := [index for index in starved if index not in waiting]:
            blamed.append(blame._replace(victims=due))
        if spared := [index for index in starved if index in waiting]:
            blamed.append(blame._replace(victims=spared, mend=_WAITING, level=INFO))
    return by_line(recording, "no gradient", "no gradient reaches {}", blamed)


def _by_cause(recording: Recording) -> list[dict[Cut, list[int]]]:
    """Put the cuts of one no_grad block together. Any other cut stands alone."""
    blocks = recording.observations.no_grad_blocks
    causes: dict[object, dict[Cut, list[int]]] = collections.defaultdict(dict)
    for cut, parameters in starved_by_cut(recording).items():
        if not was_for_skipped_layers(recording, cut):
            is_off = is_under_no_grad(recording.nodes[cut.node])
            causes[blocks.get(cut.node, cut) if is_off else cut][cut] = parameters
    return list(causes.values())


def _blame(recording: Recording, cut: Cut, parameters: list[int]) -> Blame:
    node = recording.nodes[cut.node]
    if cut.reaches_loss and is_closed(node) and passes_gradient(node):
        mend = "That code is closed to a recorded step; `trace` shows the inside"
        return Blame(cut.node, parameters, "it is unused, or cut off inside", mend, INFO)
    return Blame(cut.node, parameters, *_reason_and_mend(recording, cut))


def _reason_and_mend(recording: Recording, cut: Cut) -> tuple[str, str]:
    node = recording.nodes[cut.node]
    readers = (recording.nodes[each] for each in recording.readers[cut.node])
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
