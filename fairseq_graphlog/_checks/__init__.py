"""The checks, one file for each kind of finding. A check reads a recording and never changes it."""

from __future__ import annotations

from typing import Callable, Iterable

from .._data.findings import GRADIENTS, LOSS, MODES, OPTIMIZER, SCALE, Diagnosis
from .._data.recording import Recording
from .._log import logger
from . import (
    bad_target,
    broadcast,
    discarded,
    failed,
    graph_kept,
    nan,
    no_gradient,
    no_update,
    not_optimized,
    not_run,
    not_synchronized,
    scale,
    softmax_twice,
    stale_gradient,
    wrong_mode,
    zero_gradient,
)

Check = Callable[[Recording], Iterable[Diagnosis]]

# Findings are reported in this order. No check depends on another. Each is part of a subject.
_SUBJECTS: dict[Check, str] = {
    nan.check: SCALE,
    no_gradient.check: GRADIENTS,
    zero_gradient.check: GRADIENTS,
    not_optimized.check: OPTIMIZER,
    no_update.check: OPTIMIZER,
    stale_gradient.check: OPTIMIZER,
    not_synchronized.check: OPTIMIZER,
    bad_target.check: LOSS,
    softmax_twice.check: LOSS,
    broadcast.check: LOSS,
    discarded.check: GRADIENTS,
    wrong_mode.check: MODES,
    graph_kept.check: GRADIENTS,
    scale.check: SCALE,
    not_run.check: GRADIENTS,
}
CHECKS: tuple[Check, ...] = (*_SUBJECTS, failed.check)


def diagnose(recording: Recording, failures: dict[str, str] | None = None) -> list[Diagnosis]:
    """Run every check. One that raises is left out, and `failures` gets its name and subject."""
    diagnoses: list[Diagnosis] = []
    for check in CHECKS:
        try:
            diagnoses += list(check(recording))
        except Exception as fault:  # noqa: BLE001 - the graph and the other findings still hold
            name = check.__module__.rpartition(".")[2].replace("_", " ")
            logger.warning("the check `%s` failed (%r), and is left out", name, fault)
            logger.debug("the fault's traceback", exc_info=True)
            if failures is not None:
                failures[name] = _SUBJECTS.get(check, f"`{name}`")
    return diagnoses
