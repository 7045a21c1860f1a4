"""`stale gradient`: an optimizer applies a gradient that it has applied before."""

from __future__ import annotations

from typing import Iterable

from .._data.findings import Diagnosis
from .._data.recording import Recording
from .wording import StepProblem, merge_step_problems


def check(recording: Recording) -> Iterable[Diagnosis]:
    problems = []
    for step in recording.observations.updates.steps:
        # An optimizer that accumulates by itself applies nothing until it has enough.
        if step.stale and step.previous is not None and step.previous.ratio:
            advice = "Call `zero_grad()` for these weights after each step"
            if step.has_master_weights:
                advice = "The optimizer holds master weights, so call the model's `zero_grad()` too"
            message = (
                "the gradient of {weights} is not cleared between updates, so {step} applies the "
                f"previous one again. {advice}"
            )
            problems.append(StepProblem(step, message, step.stale))
    return merge_step_problems(recording, "stale gradient", problems)
