"""The checks, one file for each subject. A check reads a recording and never changes it.

Importing this package registers the kinds of finding, and needs no torch.
"""

from __future__ import annotations

from .._data.findings import LOSS, MODES, OPTIMIZER, SCALE, SUBJECTS, Diagnosis
from .._data.recording import Recording, Role
from .._data.walk import upstream_of
from .._log import logger
from . import beside, failed, forward, gradients, loss, nan, optimizer, ranks, scale, spike, targets
from .dataflow import elements_of
from .problems import Check, owners_text

# Findings are reported in the order of these files, and of the checks in each. The last two have
# none, since they judge a run and not a recording, and only register their kinds.
_FILES = (nan, gradients, optimizer, ranks, targets, loss, forward, scale, failed, spike, beside)
CHECKS = tuple(each for file in _FILES for each in vars(file).values() if isinstance(each, Check))


def diagnose(
    recording: Recording, failures: list[tuple[str, str]] | None = None
) -> list[Diagnosis]:
    """Run every check. One that raises is left out, and `failures` gets its kind and subject."""
    diagnoses: list[Diagnosis] = []
    for check in CHECKS:
        try:
            diagnoses += check(recording)
        except Exception as fault:  # noqa: BLE001 - the graph and the other findings still hold
            logger.warning("the check `%s` failed (%r), and is left out", check.kind, fault)
            logger.debug("the fault's traceback", exc_info=True)
            if failures is not None:
                failures.append((check.kind, check.subject or f"`{check.kind}`"))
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
        found.update(_hidden_subjects(recording))
    return {**found, **recording.unchecked}


def _why_not_optimizer(recording: Recording) -> str | None:
    seen = recording.observations
    if not seen.updates.steps:
        return "nothing was seen to step on the model's weights"
    if any(step.overflowed for step in seen.updates.steps):
        return "the gradients overflowed"
    if any(step.ratio is None for step in seen.updates.steps):
        return "the change of its weights could not be measured"
    if not (seen.knows_held_weights or all(step.is_by_hand for step in seen.updates.steps)):
        return "it holds copies or shards, so a weight that it lacks would not show"
    return None


def _hidden_subjects(recording: Recording) -> dict[str, str]:
    """Return what cannot be judged because weights or the loss lie in code that hides its ops."""
    nodes, found = recording.nodes, {}
    hidden = {index for index, node in enumerate(nodes) if node.role is Role.OPAQUE}
    if not hidden:
        return {}
    hiding = (nodes[i] for i in hidden if not ((block := nodes[i].block) and block.is_kernel))
    read = {index for node in hiding if node.module is not None for index, _ in node.inputs}
    if weights := sorted(i for i in read if nodes[i].parameter and nodes[i].requires_grad):
        owners = owners_text(recording, weights)
        found = dict.fromkeys((MODES, SCALE), f"seen for all but {owners}, whose ops are hidden")
    losses = (index for index, _ in recording.losses)
    if hidden & upstream_of(nodes, losses, lambda index: elements_of(nodes[index]) == 1):
        found[LOSS] = "it is computed in code that hides its ops"
    return found
