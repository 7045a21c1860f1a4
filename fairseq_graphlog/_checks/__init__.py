"""One kind of finding to a file. A check is a pure function of the recording."""

from __future__ import annotations

from typing import Callable, Iterable

from .._data.findings import Diagnosis
from .._data.recording import Recording
from . import failed, nan, no_gradient, not_run, zero_gradient

Check = Callable[[Recording], Iterable[Diagnosis]]

# The order is that of the report, and changes nothing else.
CHECKS: tuple[Check, ...] = (
    nan.check,
    no_gradient.check,
    zero_gradient.check,
    not_run.check,
    failed.check,
)


def diagnose(recording: Recording) -> list[Diagnosis]:
    return [diagnosis for check in CHECKS for diagnosis in check(recording)]
