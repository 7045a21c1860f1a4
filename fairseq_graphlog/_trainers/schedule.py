"""Decides which of a trainer's steps are recorded."""

from __future__ import annotations

from typing import NamedTuple

from .._capture.settings import Timing
from .._log import logger

_WARM_STEP = 10  # counted from 1, in this process


class Look(NamedTuple):
    """One recording to make, and how its graph is filed."""

    update: int
    title: str
    tag: str | None = None
    is_default: bool = True  # TensorBoard opens the run with this graph
    timing: Timing = Timing.OFF
    is_post_mortem: bool = False  # a fatal batch, run again: of use only if it shows the cause


class Schedule:
    """The named updates, or else the first step and a warm one.

    A step that is due stays so until `done`: if it had no real batch, ran out of memory
    or was jumped over, the next one stands in for it.
    """

    def __init__(self, at: frozenset[int]) -> None:
        self._is_named = bool(at)
        self._waiting = set(at) if at else {1, _WARM_STEP}  # updates, or else counts of steps
        self._first_update = 0
        self._steps = 0
        self.update = 0

    def begin_step(self, update: int) -> None:
        self._steps += 1
        self.update = update
        if self._steps == 1:
            self._first_update = update
            if self._is_named and (passed := self._reached(update - 1)):
                self._waiting -= passed
                listed = ", ".join(map(str, sorted(passed)))
                logger.info("no graph of update %s: this run starts past it", listed)

    def due(self) -> Look | None:
        reached = self._reached()
        if not reached:
            return None
        look = self.look(f"update_{self.update}")
        if self._is_named:
            return look
        if 1 in reached:
            return look._replace(tag=None, timing=Timing.OFF)
        return look._replace(is_default=False, timing=Timing.WARM)

    def look(self, tag: str) -> Look:
        """Return a look at the current step, whether or not one is due."""
        timing = Timing.OFF if self.update == self._first_update else Timing.WARM
        return Look(self.update, f"update {self.update}", tag, timing=timing)

    def done(self) -> None:
        reached = self._reached()
        # A first look that came late has no times, so the warm one is still wanted.
        self._waiting -= reached if self._is_named else set(sorted(reached)[:1])

    def give_up(self) -> None:
        """After a fault of ours, take no look that the user did not name: it would only recur."""
        self._waiting -= self._reached() if self._is_named else set(self._waiting)

    def _reached(self, now: int | None = None) -> set[int]:
        if now is None:
            now = self.update if self._is_named else self._steps
        return {each for each in self._waiting if each <= now}
