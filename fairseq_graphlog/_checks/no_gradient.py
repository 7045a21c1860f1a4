"""`no gradient`: parameters that were used, but that the backward pass never reached."""

from __future__ import annotations

import collections
from typing import Iterable

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.recording import Recording, Role
from .._data.usage import is_under_no_grad, passes_gradient
from .cuts import Cut, feeds_skipped_layers, is_hidden_code, parameters_by_cut
from .wording import GradientProblem, merge_gradient_problems

_REMOVE_CUT = "Remove the cut, or freeze these weights"
_WAITING = "These weights have their own optimizer, which did not step, so this may be intended"
_HELPER = "No optimizer holds this model, so this may be intended"
_HIDDEN = "A recorded step cannot see inside compiled or scripted code: use `trace` to look there"


def check(recording: Recording) -> Iterable[Diagnosis]:
    problems, seen = [], recording.observations
    # The cuts of one no_grad block are one cause. Any other cut is a cause of its own.
    causes: dict[Cut | int, dict[Cut, list[int]]] = collections.defaultdict(dict)
    for cut, parameters in parameters_by_cut(recording).items():
        if not feeds_skipped_layers(recording, cut):
            is_no_grad = is_under_no_grad(recording.nodes[cut.node])
            causes[seen.no_grad_blocks.get(cut.node, cut) if is_no_grad else cut][cut] = parameters
    for cuts in causes.values():
        first, *others = sorted(cuts, key=lambda cut: (not cut.reaches_loss, cut.node))
        reason, advice = _explain(recording, first)
        level, further = INFO if advice is _HIDDEN else WARNING, [cut.node for cut in others]
        victims = [index for parameters in cuts.values() for index in parameters]
        if helpers := [index for index in victims if index in seen.in_helper_models]:
            problems.append(GradientProblem(first.node, helpers, reason, _HELPER, INFO, further))
            victims = [index for index in victims if index not in seen.in_helper_models]
        if due := [index for index in victims if index not in seen.awaiting_step]:
            problems.append(GradientProblem(first.node, due, reason, advice, level, further))
        if waiting := [index for index in victims if index in seen.awaiting_step]:
            problems.append(GradientProblem(first.node, waiting, reason, _WAITING, INFO, further))
    return merge_gradient_problems(recording, "no gradient", "no gradient reaches {}", problems)


def _explain(recording: Recording, cut: Cut) -> tuple[str, str]:
    """Return why no gradient passes a cut, and what to do."""
    node = recording.nodes[cut.node]
    leaves_torch = any(recording.nodes[i].role is Role.EXIT for i in recording.readers[cut.node])
    if not cut.reaches_loss:
        user = "only Python code" if leaves_torch else "nothing"
        return f"{user} uses the result of", "Use it in the loss, or freeze these weights"
    if is_hidden_code(node) and passes_gradient(node):
        return "the weights are unused, or cut off from the loss, inside", _HIDDEN
    if node.role is Role.EXIT or (node.role is Role.DETACH and leaves_torch):
        advice = "Compute it with torch ops, which autograd can follow"
        return "a tensor is rebuilt from the Python or numpy values taken at", advice
    if node.role is Role.DETACH:
        return "the path to the loss is cut by", _REMOVE_CUT
    if is_under_no_grad(node):
        return "the path to the loss is cut by no_grad, starting with", _REMOVE_CUT
    if node.block is not None and not node.block.differentiable:
        advice = "Pass it an input that does, or checkpoint with `use_reentrant=False`"
        return "no input requires a gradient, so autograd skips", advice
    if passes_gradient(node):
        return "the path to the loss is cut inside", _REMOVE_CUT
    advice = "Use a differentiable approximation, or a straight-through estimator"
    return "there is no derivative of", advice
