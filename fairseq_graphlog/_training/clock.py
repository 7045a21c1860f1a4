"""Times a whole step, and words the line on its time, its padding and its memory."""

from __future__ import annotations

import time
from typing import Any, Mapping

import torch

from .._data.metrics import Unit, format_value
from .._log import stops_on_error

_guarded = stops_on_error("time the step")


class StepClock:
    """Measures one update, from its first micro-batch to its last optimizer's step.

    On a GPU both ends are events in the stream, which are read only after the next recording.
    """

    def __init__(self, update: int, device: torch.device) -> None:
        self.is_on = True
        self.update, self._device = update, device
        self._begin: Any = None
        self._end: Any = None
        self._wait: float | None = None  # these two are in seconds
        self._wait_before_begin = 0.0
        self._peak = 0

    @property
    def has_stopped(self) -> bool:
        return self._end is not None

    def add_wait(self, seconds: float) -> None:
        self._wait = (self._wait or 0) + seconds
        if self._begin is None:
            self._wait_before_begin += seconds

    @_guarded
    def start(self) -> None:
        if self._begin is None:
            self._begin = self._now()

    @_guarded
    def stop(self) -> None:
        """Mark the end, or move it to now."""
        if self._begin is not None:
            self._end = self._now()
        backend: Any = getattr(torch, self._device.type, None)
        if hasattr(backend, "max_memory_allocated"):  # now, since a trainer may reset it next
            self._peak = backend.max_memory_allocated(self._device)

    def describe_time(self) -> str:
        if isinstance(self._end, float):
            milliseconds = (self._end - self._begin) * 1e3
        else:
            self._end.synchronize()
            milliseconds = self._begin.elapsed_time(self._end)
        whole = _as_text(milliseconds + self._wait_before_begin * 1e3)
        wait = "without the wait for data, which is unknown"
        if self._wait is not None:
            wait = f"of which {_as_text(self._wait * 1e3)} is waiting for data"
        return f"A whole step takes {whole}, {wait} (update {self.update}, not recorded)."

    def describe_memory(self) -> str:
        if not self._peak:
            return ""
        size = format_value(self._peak, Unit.BYTES)
        return f"The peak memory of {self._device}, since its last reset, is {size}."

    def _now(self) -> Any:
        """Return a mark of the present, or None for a device whose work we cannot time."""
        if self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(
                torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            )
        return time.perf_counter() if self._device.type == "cpu" else None


def step_line(timed: StepClock | None, recorded: StepClock, padding: Mapping[str, float]) -> str:
    """Describe a step by the last that was `timed` without the recorder, and by the `recorded`."""
    sentences = [] if timed is None else [timed.describe_time()]
    if padding:
        shares = ", ".join(f"{share:.0%} of {name}" for name, share in padding.items())
        sentences.append(f"In the recorded batch, padding is {shares}.")
    sentences.append((timed or recorded).describe_memory())
    return " ".join(filter(None, sentences))


def _as_text(milliseconds: float) -> str:
    return format_value(milliseconds, Unit.MILLISECONDS)
