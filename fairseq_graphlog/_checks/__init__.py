"""The checks, one file for each subject. A check reads a recording and never changes it.

Importing this package registers the kinds of finding, and needs no torch.
"""

from __future__ import annotations

from .._data.findings import OPTIMIZER, SUBJECTS, Diagnosis
from .._data.recording import Recording
from .._log import logger
from . import failed, forward, gradients, loss, nan, optimizer, ranks, scale, spike, targets
from .problems import Check

# Findings are reported in the order of these files, and of the checks in each. `spike` has none,
# since it judges a run and not a recording, and only registers its kind.
_FILES = (nan, gradients, optimizer, ranks, targets, loss, forward, scale, failed, spike)
CHECKS = tuple(each for file in _FILES for each in vars(file).values() if isinstance(each, Check))


def diagnose(recording: Recording, failures: dict[str, str] | None = None) -> list[Diagnosis]:
    """Run every check. One that raises is left out, and `failures` gets its kind and subject."""
    diagnoses: list[Diagnosis] = []
    for check in CHECKS:
        try:
            diagnoses += check(recording)
        except Exception as fault:  # noqa: BLE001 - the graph and the other findings still hold
            logger.warning("the check `%s` failed (%r), and is left out", check.kind, fault)
            logger.debug("the fault's traceback", exc_info=True)
            if failures is not None:
                failures[check.kind] = check.subject or f"`{check.kind}`"
    return diagnoses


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
