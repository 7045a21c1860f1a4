"""One kind of finding to a file. A check is a pure function of the recording."""

from __future__ import annotations

from typing import Callable, Iterable

from .._data.findings import Diagnosis
from .._data.recording import Recording
from . import (
    broadcast,
    discarded,
    failed,
    graph_kept,
    nan,
    no_gradient,
    not_optimized,
    not_run,
    scale,
    softmax_twice,
    wrong_mode,
    zero_gradient,
)

Check = Callable[[Recording], Iterable[Diagnosis]]

# The order is that of the report, and changes nothing else.
CHECKS: tuple[Check, ...] = (
    nan.check,
    no_gradient.check,
    zero_gradient.check,
    not_optimized.check,
    softmax_twice.check,
    broadcast.check,
    discarded.check,
    wrong_mode.check,
    graph_kept.check,
    scale.check,
    not_run.check,
    failed.check,
)


def diagnose(recording: Recording) -> list[Diagnosis]:
    return [diagnosis for check in CHECKS for diagnosis in check(recording)]
