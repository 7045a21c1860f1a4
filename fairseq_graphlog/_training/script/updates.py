"""Counts the updates of a hand-written training loop, and tells the step logger of each."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..._log import logger
from ..step_logger import StepLogger


@dataclass
class Update:
    """What has been seen of the present update."""

    passes: list[tuple[Any, int]] = field(default_factory=list)  # where each backward was called
    stepped: set[int] = field(default_factory=set)  # the optimizers' numbers
    idle: set[int] = field(default_factory=set)  # the sites of an evaluation
    has_call: bool = False
    is_recorded: bool = False
    is_timing: bool = False
    is_over: bool = False
    has_overflowed: bool = False

    def kind(self) -> object:
        """Return what must be the same for the losses of two updates to be comparable."""
        return self.passes, self.stepped


class Updates:
    """The present update and the one before it. One that overflowed does not count."""

    def __init__(self, steps: StepLogger) -> None:
        self.number = 0
        self.current, self.previous = Update(), Update()
        # Those of the last recorded step, by their names in its graph.
        self.models: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._steps = steps
        self._usual_kind: object = None
        self._begin()

    def advance(self) -> Update:
        """End the present update, and begin the next."""
        self.end()
        if not self.current.has_overflowed:
            self.number, self.previous = self.number + 1, self.current
        self.current = Update()
        self._begin()
        return self.current

    def _begin(self) -> None:
        self._steps.begin_update(self.number, lambda: dict(self.models))
        if not self.models:
            self._steps.updates.forget()

    def end(self) -> None:
        logger.disabled = False  # as a script's `dictConfig` leaves it
        steps, kind = self._steps, self.current.kind()
        if self.current.has_overflowed:
            steps.is_timed = False
            steps.spikes.set_norm(math.inf)  # no spike, but its loss may be a NaN
        elif self._usual_kind is None:
            self._usual_kind = kind
        elif kind != self._usual_kind:
            steps.spikes.skip()
            if kind == self.previous.kind():  # another training, or another phase
                self._usual_kind = kind
                steps.spikes.start_afresh()
        steps.end_update()
