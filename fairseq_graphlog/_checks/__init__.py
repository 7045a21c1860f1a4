"""The checks, one file for each subject. A check reads a recording and never changes it.

Importing this package registers the kinds of finding, and needs no torch.
"""

from __future__ import annotations

from .._data.findings import Diagnosis
from .._data.recording import Recording
from .._log import logger
from . import failed, forward, gradients, loss, nan, not_run, optimizer, scale, spike, targets
from .wording import Check

# Findings are reported in the order of these files, and of the checks in each. `spike` has none,
# since it judges a run and not a recording, and only registers its kind.
_FILES = (nan, gradients, optimizer, targets, loss, forward, scale, not_run, failed, spike)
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
