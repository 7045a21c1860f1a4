"""`no update`: an optimizer stepped, and the weights did not change.

A *ratio* is the RMS of the weights' change over that of the weights.
"""

from __future__ import annotations

from typing import Iterable, Tuple

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.recording import Recording
from .._data.updates import OptimizerStep, Updates
from .wording import StepProblem, merge_step_problems

_Reason = Tuple[str, str]  # the explanation with its advice, and the level

_TINY_RATE, _TINY_RATIO = 1e-8, 1e-6
_SLOWEST_WARM_UP = 1e-11  # a gain in each update: it takes 100,000 of them to reach 1e-6
_LAST_RATE = 1e-17  # a cosine schedule ends above this
_FLOAT32_EPSILON = 1.2e-7
# Rounding to the nearest value lets only small weights change. Stochastic rounding lets all.
_FEW_CHANGED, _ONLY_SMALL_CHANGED = 0.1, 1e-3
_MOMENTS = 2  # a further tensor in the state may hold what rounding loses
_USEFUL_RATE = 1e-6  # from here on, master weights show in the model's own within two updates


def check(recording: Recording) -> Iterable[Diagnosis]:
    updates, problems = recording.observations.updates, []
    for step in updates.steps:
        if step.ratio is not None and not step.overflowed and (reason := _reason(step, updates)):
            message = "{step} does not train {weights}: " + reason[0]
            problems.append(StepProblem(step, message, step.weights, reason[1]))
    return merge_step_problems(recording, "no update", problems)


def _reason(step: OptimizerStep, updates: Updates) -> _Reason | None:
    if step.rate is not None and step.rate < _TINY_RATE:
        return _tiny_rate(step, step.rate, updates)
    if step.gradient_ratio:
        return _rounded_away(step) or _stalled(step)
    if not _only_decayed(step) or step.has_master_weights:
        return None
    if step.got_gradient:
        # A loop may drop one bad batch in this way.
        is_lasting = step.previous is None or _only_decayed(step.previous)
        reason = "the gradients were cleared after the backward pass and before the step"
        return f"{reason}. Call `zero_grad()` after the step", WARNING if is_lasting else INFO
    if updates.ran_a_copy:
        reason = "the loss ran another copy of the model, and that got the gradients"
        return f"{reason}. Look for a reference to a model that was replaced or copied", WARNING
    return None


def _tiny_rate(step: OptimizerStep, rate: float, updates: Updates) -> _Reason | None:
    if (step.ratio or 0) >= _TINY_RATIO:  # the rate is not all that sets its steps' size
        return None
    reason = f"the learning rate is {rate:.2g}"
    before = None if step.previous is None else step.previous.rate
    if before is None:
        is_start = updates.earlier == 0
        return None if is_start else (f"{reason}. That is fine if a warm-up begins here", INFO)
    if rate - before >= _SLOWEST_WARM_UP or before > max(rate, _LAST_RATE):
        return None
    if any((other.ratio or 0) >= _TINY_RATIO for other in updates.steps):
        return f"{reason}. Freeze these weights if that is meant", INFO
    reason += f", and was {before:.2g} in the update before"
    return f"{reason}. Check the schedule, and what a checkpoint restored of it", WARNING


def _rounded_away(step: OptimizerStep) -> _Reason | None:
    if step.rounding is None or _is_warming_up(step):
        return None
    dtype, changed, changed_squares = step.rounding
    if changed >= _FEW_CHANGED or changed_squares >= _ONLY_SMALL_CHANGED:
        return None
    reason = (
        f"the update rounds away in {dtype}, and only {changed:.1%} of the elements with a "
        "gradient changed. Keep the weights in float32 and use autocast, or use master weights"
    )
    # One update alone cannot be told from the start of a warm-up.
    is_sure = step.previous is not None and step.state_tensors <= _MOMENTS
    return reason, WARNING if is_sure else INFO


def _stalled(step: OptimizerStep) -> _Reason | None:
    has_moved = step.ratio or (step.previous is not None and step.previous.ratio != 0)
    if has_moved or step.rate is None or step.searches:
        return None
    if step.has_master_weights:
        if step.previous is None or step.rate < _USEFUL_RATE or _is_warming_up(step):
            return None
        reason = "the optimizer holds master weights, and they never reach the model"
        return f"{reason}. Copy them back after each step", WARNING
    if step.rounding is not None or step.rate * step.gradient_ratio < _FLOAT32_EPSILON:
        return None  # a gradient this small is for `scale` to judge
    reason = f"{step.optimizer} has gradients and a rate of {step.rate:.2g}, yet changes nothing"
    # Some optimizers only gather statistics in their first steps.
    is_sure = step.previous is not None and not step.state_has_moved
    return f"{reason}. Look at what its `step` skips", WARNING if is_sure else INFO


def _only_decayed(step: OptimizerStep) -> bool:
    allowed = 2 * step.decay + _FLOAT32_EPSILON if step.decay else 0
    return step.ratio is not None and step.ratio <= allowed


def _is_warming_up(step: OptimizerStep) -> bool:
    """Tell whether the rate is rising, or far below the one that its schedule starts from."""
    rate, before = step.rate or 0, None if step.previous is None else step.previous.rate
    return (before is not None and rate > before) or 2 * rate < (step.scheduled_rate or 0)
