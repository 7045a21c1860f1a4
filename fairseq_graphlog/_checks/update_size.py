"""`scale`, in the update: it is as large as the weights, or makes them NaN."""

from __future__ import annotations

import math
import statistics
from typing import Iterable, Mapping

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Kind
from .._data.recording import Condition, Recording
from .._data.updates import OptimizerStep
from .._data.usage import nodes_of_kind
from .wording import StepProblem, merge_step_problems

# The RMS of a weight's change over its own. Healthy runs have 0.01, and a fresh weight gives 1.4.
_LARGE = 0.7
_MIN_MATRICES = 2  # a linear model may well be solved in one step


def large_update(recording: Recording) -> Iterable[Diagnosis]:
    updates = recording.observations.updates
    for ratios in updates.ratios if updates.steps else ():
        ruined = [index for index, ratio in ratios.items() if not math.isfinite(ratio)]
        problem = _not_finite(recording, ruined) if ruined else _too_large(recording, ratios)
        if problem is not None:
            return merge_step_problems(recording, "scale", [problem])
    return []


def _too_large(recording: Recording, ratios: Mapping[int, float]) -> StepProblem | None:
    parameters = nodes_of_kind(recording, Kind.PARAMETER)
    shapes = {index: recording.nodes[index].shapes[0] or () for index in parameters}
    large = [index for index, ratio in ratios.items() if ratio >= _LARGE]
    is_most = 2 * sum(math.prod(shapes[i]) for i in large) > sum(map(math.prod, shapes.values()))
    if not is_most or sum(len(shapes[index]) > 1 for index in large) < _MIN_MATRICES:
        return None
    steps = recording.observations.updates.steps
    step = next((each for each in steps if large[0] in each.weights), steps[-1])
    if step.searches:
        return None
    advice = "Lower the learning rate, and check that nothing overwrites the weights"
    if step.has_master_weights:
        advice = "If a checkpoint was loaded, refresh the optimizer's master weights from it"
    level = WARNING
    if len(recording.observations.updates.ratios) == 1 and _is_one_large_gradient(step):
        advice, level = "The gradient was that large: if it often is, clip it", INFO
    size = statistics.median(ratios[index] for index in large)
    message = f"{{step}} changed the weights of {{weights}} by {size:.2g} times their own size"
    return StepProblem(step, f"{message} in one update. {advice}", large, level)


def _is_one_large_gradient(step: OptimizerStep) -> bool:
    """Tell whether plain SGD at an ordinary rate gives this change, and gave no such one before."""
    is_repeated = step.previous is not None and (step.previous.ratio or 0) >= _LARGE
    if is_repeated or step.rate is None or step.rate >= 1 or step.has_master_weights:
        return False
    return (step.ratio or 0) <= 2 * step.rate * step.gradient_ratio


def _not_finite(recording: Recording, ruined: list[int]) -> StepProblem | None:
    """Blame the optimizer if all gradients were finite. Otherwise `NaN` has the cause."""
    steps = recording.observations.updates.steps
    step = next((each for each in steps if ruined[0] in each.weights), None)
    if step is None or step.overflowed or not step.gradient_ratio:
        return None
    if any((recording.nodes[i].gradient or 0) > Condition.FINITE for i in step.weights):
        return None
    message = (
        "{step} turned weights of {weights} into NaN or infinity, from finite gradients. "
        "Check the learning rate, and keep the weights and the optimizer's state in float32"
    )
    return StepProblem(step, message, ruined)
