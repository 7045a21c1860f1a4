"""Times the phases of a whole step, and words the line that says where its time went."""

from __future__ import annotations

import collections
import time
from enum import Enum
from typing import Any, Callable, Mapping, NamedTuple

import torch

from .._data.metrics import Unit, format_value
from .._log import stops_on_error

_guarded = stops_on_error("time the step")


class Phase(Enum):
    """A part of a step."""

    DATA = "waiting for data"
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class StepTimes(NamedTuple):
    """The milliseconds of one step, by phase."""

    update: int
    phases: Mapping[Phase, float]
    peak_bytes: int | None


class StepClock:
    """Runs during a recorded step and the one before it. Time outside any phase is not counted.

    On a GPU, the phases are bounded by events in the stream, which are read after the recording.
    """

    def __init__(self, device: torch.device | None) -> None:
        self.is_on = device is not None
        self.is_running = False
        self.device = device or torch.device("cpu")
        self._marks: list[tuple[Phase | None, Any]] = []  # each begins a phase
        self._wait: float | None = None
        self._peak: int | None = None
        self._unrecorded: Callable[[], StepTimes] | None = None

    @_guarded
    def enter(self, phase: Phase | None) -> None:
        if not self.is_running:
            return
        if self.device.type == "cuda":
            event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            event.record(torch.cuda.current_stream(self.device))
            self._marks.append((phase, event))
        elif self.device.type == "cpu":
            self._marks.append((phase, time.perf_counter()))
        backend = getattr(torch, self.device.type, None)
        if hasattr(backend, "max_memory_allocated"):  # at each mark, since trainers reset it
            peak = backend.max_memory_allocated(self.device)  # type: ignore[union-attr]
            self._peak = max(self._peak or 0, peak)

    def timed(
        self,
        phase: Phase | None,
        then: Phase | None,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Call a function in one phase, and go on in another."""
        self.enter(phase)
        try:
            return function(*args, **kwargs)
        finally:
            self.enter(then)

    def set_wait(self, seconds: float | None) -> None:
        """Give the wait for data, if that was timed elsewhere."""
        self._wait = seconds

    def reset(self, run: bool) -> None:
        self.is_running = run and self.is_on
        self._marks, self._wait, self._peak = [], None, None

    def keep(self, update: int) -> None:
        """Keep the marks of a warm, unrecorded step for the next recording's line."""
        if self._marks:
            marks, wait, peak = self._marks, self._wait, self._peak
            self._unrecorded = lambda: StepTimes(update, _phases(marks, wait), peak)

    def line(self, is_cold: bool, padding: Mapping[str, float]) -> str:
        """Describe the last step that was kept or, failing that, the present, recorded one."""
        sentences, peak = [], self._peak
        if self.is_on and self._unrecorded is not None:
            times = self._unrecorded()
            sentences, peak = [_split(times)], times.peak_bytes
        elif self.is_on and not is_cold:
            wait = _phases(self._marks, self._wait).get(Phase.DATA)
            reason = "no warm step before it ran without the recorder"
            if self.device.type not in ("cpu", "cuda"):
                reason = f"there is no clock for {self.device.type}"
            sentences.append(f"The whole step's time is unknown: {reason}.")
            if wait is not None:
                sentences.append(f"It spent {_milliseconds(wait)} {Phase.DATA.value}.")
        if padding:
            shares = ", ".join(f"{share:.0%} of {name}" for name, share in padding.items())
            sentences.append(f"In the recorded batch, padding is {shares}.")
        if peak:
            size = format_value(peak, Unit.BYTES)
            sentences.append(f"The peak memory of {self.device}, since its last reset, is {size}.")
        return " ".join(sentences)


def _phases(marks: list[tuple[Phase | None, Any]], wait: float | None) -> dict[Phase, float]:
    phases: dict[Phase, float] = collections.defaultdict(float)
    if wait is not None:
        phases[Phase.DATA] = wait * 1e3
    backwards = [index for index, (phase, _) in enumerate(marks) if phase is Phase.BACKWARD]
    for index, ((phase, begin), (_, end)) in enumerate(zip(marks, marks[1:])):
        if phase is Phase.FORWARD and backwards and index > backwards[-1]:
            phase = Phase.UPDATE  # no further micro-batch came
        if phase is not None and isinstance(end, float):
            phases[phase] += (end - begin) * 1e3
        elif phase is not None:
            end.synchronize()
            phases[phase] += begin.elapsed_time(end)
    return dict(phases)


def _split(times: StepTimes) -> str:
    phases = times.phases
    parts = [f"{each.value} {_milliseconds(phases[each])}" for each in Phase if each in phases]
    if Phase.BACKWARD not in phases:
        rest = sum(value for phase, value in phases.items() if phase is not Phase.DATA)
        parts = parts[:1] if Phase.DATA in phases else []
        parts.append(f"forward, backward and update together {_milliseconds(rest)}")
    if Phase.DATA not in phases:
        parts.append(f"without the time spent {Phase.DATA.value}, which is unknown")
    whole = _milliseconds(sum(phases.values()))
    return f"A whole step takes {whole}: {', '.join(parts)} (update {times.update}, not recorded)."


def _milliseconds(value: float) -> str:
    return format_value(value, Unit.MILLISECONDS)
