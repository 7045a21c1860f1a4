"""`not synchronized`: a distributed model was updated with this rank's gradient alone."""

from __future__ import annotations

from typing import Iterable

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.recording import Recording
from .wording import StepProblem, merge_step_problems

_OPENING = (
    "{step} updated {weights} with gradients that DistributedDataParallel never averaged, "
    "so the ranks drift apart. "
)
_BYPASSED = (
    "Call the wrapper itself, not its `.module`, with the last backward pass outside `no_sync()`, "
    "and don't cast, move or replace weights after wrapping them"
)
_ON_PURPOSE = "The step ran inside `no_sync()`, as it does in local SGD"


def check(recording: Recording) -> Iterable[Diagnosis]:
    problems = []
    for step in recording.observations.updates.steps:
        if step.skipped_reduction and not step.overflowed:
            advice, level = (_ON_PURPOSE, INFO) if step.is_in_no_sync else (_BYPASSED, WARNING)
            problems.append(StepProblem(step, _OPENING + advice, step.weights, level))
    return merge_step_problems(recording, "not synchronized", problems)
