"""What the checks could not judge in a recorded training step, and why."""

from __future__ import annotations

from .._data.findings import OPTIMIZER, SUBJECTS
from .._data.recording import Recording


def unchecked(recording: Recording) -> dict[str, str]:
    """Map each subject that was not checked to its end, and each hidden part, to the reason."""
    if recording.failure is not None:
        return dict.fromkeys(SUBJECTS, "the step raised")
    if recording.cut_short_at is not None:
        return dict.fromkeys(SUBJECTS, f"recording stopped at {recording.cut_short_at:,} ops")
    if recording.backward_is_unwatched:
        found = dict.fromkeys(SUBJECTS, "autograd was compiled")
    elif not recording.losses:
        found = dict.fromkeys(SUBJECTS, "no backward pass was seen")
    else:
        found = {OPTIMIZER: why} if (why := _why_not_optimizer(recording)) else {}
    return {**found, **recording.unchecked}


def _why_not_optimizer(recording: Recording) -> str | None:
    seen = recording.observations
    if not seen.updates.steps:
        return "no torch optimizer was seen to step on the model's weights"
    if any(step.overflowed for step in seen.updates.steps):
        return "the gradients overflowed"
    if any(step.ratio is None for step in seen.updates.steps):
        return "the change of its weights could not be measured"
    if not seen.knows_held_weights:
        return "it holds copies or shards, so a weight that it lacks would not show"
    return None
