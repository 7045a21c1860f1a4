"""Decides which of a trainer's steps are recorded."""

from __future__ import annotations

import re
from typing import Any, Iterable, NamedTuple

from .._capture.step import Timing
from .._log import logger

_WARM_STEP = 10  # counted from 1, in this process


class RecordingRequest(NamedTuple):
    """A step to record, and the title and tag that its graph is written under."""

    update: int
    title: str
    tag: str | None = None
    is_run_graph: bool = True  # TensorBoard opens the run with this graph
    timing: Timing = Timing.OFF
    is_nan_rerun: bool = False  # fairseq's rerun of a batch: reported only if it shows the cause


class Schedule:
    """Selects the updates in `at`, or else the process's first step and one after warm-up.

    A recording stays due until `done` is called. So if its step has no real batch, runs out of
    memory or is skipped, the next step is recorded instead.
    """

    def __init__(self, at: frozenset[int]) -> None:
        self._has_named_steps = bool(at)
        self._waiting = set(at) if at else {1, _WARM_STEP}  # updates, or else counts of steps
        self._first_update = 0
        self._steps = 0
        self.update = 0

    def begin_step(self, update: int) -> None:
        self._steps += 1
        self.update = update
        if self._steps == 1:
            self._first_update = update
            if self._has_named_steps and (passed := self._reached(update - 1)):
                self._waiting -= passed
                listed = ", ".join(map(str, sorted(passed)))
                logger.info("no graph of update %s: this run starts after it", listed)

    def due(self) -> RecordingRequest | None:
        """Return the request for the current step, or None if it is not to be recorded."""
        reached = self._reached()
        if not reached:
            return None
        request = self.request(f"update_{self.update}")
        if self._has_named_steps:
            return request
        if 1 in reached:
            return request._replace(tag=None, timing=Timing.OFF)
        return request._replace(is_run_graph=False, timing=Timing.WARM)

    def is_next_due(self) -> bool:
        """Tell whether the step after this one may be recorded."""
        return bool(self._reached(1 + (self.update if self._has_named_steps else self._steps)))

    def request(self, tag: str) -> RecordingRequest:
        """Return a request for the current step, whether or not a recording is due."""
        timing = Timing.OFF if self.update == self._first_update else Timing.WARM
        return RecordingRequest(self.update, f"update {self.update}", tag, timing=timing)

    def done(self) -> None:
        reached = self._reached()
        # The first recording has no times even if it came late, so the warm one stays due.
        self._waiting -= reached if self._has_named_steps else set(sorted(reached)[:1])

    def give_up(self) -> None:
        """After an error of ours, which would recur, keep only later steps that the user named."""
        self._waiting -= self._reached() if self._has_named_steps else set(self._waiting)

    def _reached(self, now: int | None = None) -> set[int]:
        if now is None:
            now = self.update if self._has_named_steps else self._steps
        return {each for each in self._waiting if each <= now}


def parse_steps(value: Any, option: str) -> frozenset[int]:
    """Parse the steps that a user names: None, a number, numbers or text such as "0,10000"."""
    if value is None:
        return frozenset()
    is_list = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    text = ",".join(map(str, value)) if is_list else str(value)
    words = [word for word in re.split(r"[\s,]+", text.strip().strip("[]()")) if word]
    rule = f"{option} takes update numbers of 0 or more, such as 0,10000"
    bad = [word for word in words if not re.fullmatch(r"\+?[0-9]+(_[0-9]+)*", word)]
    if bad or not (words or is_list):
        raise ValueError(f"{rule}; {(bad[0] if bad else text)!r} is not one")
    if any(re.fullmatch("0[0-9]{2}", word) for word in words[1:]):
        raise ValueError(
            f"{rule}; in {text!r} a comma or a space would start a new number, "
            "so write thousands without one"
        )
    return frozenset(map(int, words))
