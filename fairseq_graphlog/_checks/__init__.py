"""The checks, one file for each kind of finding. A check reads a recording and never changes it."""

from __future__ import annotations

from typing import Callable, Iterable

from .._data.findings import GRADIENTS, LOSS, MODES, OPTIMIZER, SCALE, Diagnosis
from .._data.recording import Recording
from .._log import logger
from . import failed, nan, not_run, scale
from . import forward as discarded
from . import forward as graph_kept
from . import forward as wrong_mode
from . import gradients as no_gradient
from . import gradients as zero_gradient
from . import loss as broadcast
from . import loss as softmax_twice
from . import optimizer as no_update
from . import optimizer as not_optimized
from . import optimizer as not_synchronized
from . import optimizer as stale_gradient
from . import targets as bad_target

Check = Callable[[Recording], Iterable[Diagnosis]]

# Findings are reported in this order. No check depends on another. Each is part of a subject.
_SUBJECTS: dict[Check, str] = {
    nan.check_nan: SCALE,
    no_gradient.check_no_gradient: GRADIENTS,
    zero_gradient.check_zero_gradient: GRADIENTS,
    not_optimized.check_not_optimized: OPTIMIZER,
    no_update.check_no_update: OPTIMIZER,
    stale_gradient.check_stale_gradient: OPTIMIZER,
    not_synchronized.check_not_synchronized: OPTIMIZER,
    bad_target.check_bad_target: LOSS,
    softmax_twice.check_softmax_twice: LOSS,
    broadcast.check_broadcast: LOSS,
    discarded.check_discarded: GRADIENTS,
    wrong_mode.check_wrong_mode: MODES,
    graph_kept.check_graph_kept: GRADIENTS,
    scale.check_scale: SCALE,
    not_run.check_not_run: GRADIENTS,
}
CHECKS: tuple[Check, ...] = (*_SUBJECTS, failed.check_failed)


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
