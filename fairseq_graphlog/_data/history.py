"""A few numbers for each recent update of a run: plain data, no tensors."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple


class UpdateNumbers(NamedTuple):
    """What a trainer knows of one update. None stands for a number that it does not have."""

    update: int  # the number of earlier ones
    loss: float | None
    gradient_norm: float | None  # before clipping
    rates: tuple[float, ...] = ()  # the learning rate of each parameter group
    size: int = 0  # of its batches, in examples or tokens; 0 if unknown


@dataclass
class Series:
    """The values that one number usually takes: those outside spikes."""

    values: deque[float] = field(default_factory=lambda: deque(maxlen=200))
    peak: float = 0.0  # the largest magnitude, also of those that are no longer in `values`

    def add(self, value: float | None) -> None:
        if value is not None:
            self.values.append(value)
            self.peak = max(self.peak, abs(value))


@dataclass
class History:
    """A run so far, as this process has seen it."""

    is_resumed: bool = False
    recent: deque[UpdateNumbers] = field(default_factory=lambda: deque(maxlen=100))  # spikes too
    loss: Series = field(default_factory=Series)
    gradient_norm: Series = field(default_factory=Series)
    spikes: list[int] = field(default_factory=list)  # the updates at which they began
    is_in_spike: bool = False  # the numbers have not come back since the last
    traced_nans: set[int] = field(default_factory=set)  # the updates whose graphs show a NaN

    def add(self, numbers: UpdateNumbers) -> None:
        self.recent.append(numbers)
        if not self.is_in_spike:
            self.loss.add(numbers.loss)
            self.gradient_norm.add(numbers.gradient_norm)

    def adopt_level(self) -> None:
        """Take the recent values for the usual ones."""
        self.loss, self.gradient_norm, self.is_in_spike = Series(), Series(), False
        for each in self.recent:
            self.loss.add(each.loss)
            self.gradient_norm.add(each.gradient_norm)
