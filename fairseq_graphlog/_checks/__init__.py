"""The checks, one file for each kind of finding. A check reads a recording and never changes it."""

from __future__ import annotations

from typing import Callable, Iterable

from .._data.findings import Diagnosis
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

# Findings are reported in this order. No check depends on another.
CHECKS: tuple[Check, ...] = (
    nan.check,
    no_gradient.check,
    zero_gradient.check,
    not_optimized.check,
    no_update.check,
    stale_gradient.check,
    not_synchronized.check,
    bad_target.check,
    softmax_twice.check,
    broadcast.check,
    discarded.check,
    wrong_mode.check,
    graph_kept.check,
    scale.check,
    not_run.check,
    failed.check,
)


def diagnose(recording: Recording, notes: list[str] | None = None) -> list[Diagnosis]:
    """Run every check. One that raises is left out, with a warning and a line in `notes`."""
    diagnoses: list[Diagnosis] = []
    for check in CHECKS:
        try:
            diagnoses += list(check(recording))
        except Exception as fault:  # noqa: BLE001 - the graph and the other findings still hold
            name = check.__module__.rpartition(".")[2].replace("_", " ")
            logger.warning("the check `%s` failed (%r), and is left out", name, fault)
            logger.debug("the fault's traceback", exc_info=True)
            if notes is not None:
                notes.append(f"The check `{name}` failed, and is left out.")
    return diagnoses
