"""`not synchronized`: the ranks of a job drift apart."""

from __future__ import annotations

from typing import Iterable

from .._data.findings import INFO, OPTIMIZER, WARNING
from .._data.recording import Recording
from .problems import Problem, StepProblem, check, merge_step_problems


@check("not synchronized", subject=OPTIMIZER)
def not_synchronized(recording: Recording) -> Iterable[Problem]:
    """Find the steps that update a distributed model with this rank's gradient alone."""
    problems = []
    for step in recording.observations.updates.steps:
        if step.skipped_reduction and not step.overflowed:
            message = (
                "{step} updated {weights} with gradients that DistributedDataParallel never "
                "averaged, so the ranks drift apart. "
            )
            if step.is_in_no_sync:
                message += "The step ran inside `no_sync()`, as it does in local SGD"
            else:
                message += (
                    "Call the wrapper itself, not its `.module`, with the last backward pass "
                    "outside `no_sync()`, and don't cast, move or replace weights after "
                    "wrapping them"
                )
            level = INFO if step.is_in_no_sync else WARNING
            problems.append(StepProblem(step, message, step.weights, level=level))
    return merge_step_problems(recording, problems)
