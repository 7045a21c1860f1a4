"""What the checks of a run read: its recent numbers, and what has lasted. No tensors."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from statistics import median
from typing import Callable, Iterable, Mapping, NamedTuple

TINY_RATE = 1e-8  # no healthy run stays below it
NO_RATE = 1e-17  # a cosine schedule ends above this
_MOVED = 1e-6  # a weight's change over its size: healthy runs have 0.001 to 0.01
_UNMOVED = 1e-9  # only the elements that are near 0 have changed
_LEVEL_EVERY, _LEVEL_OF = 10, 20  # updates


class UpdateNumbers(NamedTuple):
    """What a trainer knows of one update. None stands for a number that it does not have."""

    update: int  # the number of earlier ones
    loss: float | None
    gradient_norm: float | None  # before clipping
    rates: tuple[float, ...] = ()  # the learning rate of each parameter group
    size: int = 0  # of its batches, in examples or tokens; 0 if unknown
    optimizers: tuple[int, ...] = ()  # tells a new training from the last
    is_skipped: bool = False  # by a loss scaler, as far as is known by its end
    loss_scale: float | None = None
    modes: tuple[tuple[str, bool], ...] = ()  # whether each model was in training mode


class WeightNumbers(NamedTuple):
    """One weight in a sampled update. The sizes are norms, of this rank's part."""

    module: str
    count: int  # type: ignore[assignment]
    norm: float
    gradient: float | None = None  # unscaled, and before clipping
    change: float | None = None
    is_shard: bool = False
    is_16_bit: bool = False
    # Only if it had not moved in the sample before, and an optimizer that holds it has stepped.
    applied: float = 0.0  # the gradient at that step
    rate: float = 0.0
    state_tensors: int = 0
    is_at_limit: bool = False  # the step did move it, and a clamp or a mask puts it back


class Level(NamedTuple):
    """The loss of the last few updates."""

    update: int  # the one in their middle
    median: float
    low: float  # these two are its quartiles
    high: float
    size: float  # of their batches


@dataclass
class Series:
    """The values that one number usually takes: those outside spikes."""

    values: deque[float] = field(default_factory=lambda: deque(maxlen=200))
    peak: float = 0.0  # the largest magnitude, also of those that are no longer in `values`
    of_new_task: float = 0.0  # the largest with which one began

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
    count: int = 0
    first_level: Level | None = None
    best_level: Level | None = None
    levels: deque[Level] = field(default_factory=lambda: deque(maxlen=2))  # the latest

    @property
    def has_new_level(self) -> bool:
        return self.count >= _LEVEL_OF and not self.count % _LEVEL_EVERY

    def add(self, numbers: UpdateNumbers) -> None:
        self.recent.append(numbers)
        if not self.is_in_spike:
            self.loss.add(numbers.loss)
            self.gradient_norm.add(numbers.gradient_norm)
        self.count += 1
        last = list(self.recent)[-_LEVEL_OF:] if self.has_new_level else []
        if losses := sorted(each.loss for each in last if each.loss is not None):
            middle, size = last[len(last) // 2].update, median(each.size for each in last)
            low, high = losses[len(losses) // 4], losses[len(losses) * 3 // 4]
            level = Level(middle, median(losses), low, high, size)
            self.levels.append(level)
            self.first_level = self.first_level or level
            self.best_level = min(self.best_level or level, level, key=lambda each: each.median)

    def begin_task(self, numbers: UpdateNumbers) -> None:
        for series, value in (
            (self.loss, numbers.loss),
            (self.gradient_norm, numbers.gradient_norm),
        ):
            series.of_new_task = max(series.of_new_task, value or 0)

    def adopt_level(self) -> None:
        """Take the recent values for the usual ones."""
        self.loss, self.gradient_norm, self.is_in_spike = Series(), Series(), False
        for each in self.recent:
            self.loss.add(each.loss)
            self.gradient_norm.add(each.gradient_norm)


class Stretch(NamedTuple):
    """Updates, or samples of them, in all of which something was so."""

    first: int
    last: int
    count: int  # type: ignore[assignment]


def _continued(stretch: Stretch | None, update: int) -> Stretch:
    return (
        Stretch(stretch.first, update, stretch.count + 1) if stretch else Stretch(update, update, 1)
    )


@dataclass
class WeightTrend:
    """What the samples have shown of one weight. -1 is an update that has not happened."""

    last: WeightNumbers
    last_gradient: int = -1
    silent: Stretch | None = None  # since then, its gradient has been zero or absent
    longest_pause: int = 0  # the most samples in an earlier such stretch
    has_moved: bool = False
    unmoved: Stretch | None = None  # it has had a gradient, and has not changed
    still: Stretch | None = None  # and its optimizer should have changed it


@dataclass
class Trends:
    """What has been so for some time, in all kinds of update. Each stretch reaches until now."""

    first_update: int = 0
    last_update: int = -1
    loss: float | None = None
    rate: float | None = None  # the largest
    optimizers: tuple[int, ...] = ()
    has_had_rate: bool = False  # with these
    last_rise: int = -1
    no_rate: Stretch | None = None
    loss_scale: float | None = None
    skipped: Stretch | None = None
    all_skipped: int = 0
    have_trained: set[str] = field(default_factory=set)  # these modules were in training mode
    in_eval: dict[str, Stretch] = field(default_factory=dict)  # and those of them no longer are
    depend_on_mode: set[str] = field(default_factory=set)  # they train, with dropout or batch norm
    weights: dict[str, WeightTrend] = field(default_factory=dict)
    last_move: int = -1
    zero_factors: dict[str, Stretch] = field(default_factory=dict)  # by line, in all recordings
    _was_skipped: bool = False

    def add(self, numbers: UpdateNumbers) -> None:
        update, scale, self.loss = numbers.update, numbers.loss_scale, numbers.loss
        if numbers.rates:
            rate = max(numbers.rates)
            self.has_had_rate &= numbers.optimizers == self.optimizers
            self.optimizers = numbers.optimizers
            self.last_rise = update if rate > (self.rate or 0) else self.last_rise
            self.rate, self.has_had_rate = rate, self.has_had_rate or rate >= TINY_RATE
            self.no_rate = _continued(self.no_rate, update) if rate <= NO_RATE else None
        # A fused optimizer skips on the device. That shows only in the next update's scale.
        has_fallen = scale is not None and (scale < (self.loss_scale or 0) or not scale)
        self.all_skipped += numbers.is_skipped or (has_fallen and not self._was_skipped)
        if numbers.is_skipped or has_fallen:
            begin = update if numbers.is_skipped or self.skipped else self.last_update
            self.skipped = _continued(self.skipped, begin)
        else:
            self.skipped = None
        self.last_update, self.loss_scale, self._was_skipped = update, scale, numbers.is_skipped
        for name, is_training in numbers.modes:
            if is_training:
                self.have_trained.add(name)
                self.in_eval.pop(name, None)
            elif name in self.have_trained:
                self.in_eval[name] = _continued(self.in_eval.get(name), update)

    def add_recording(self, update: int, zero_factors: Iterable[str]) -> None:
        self.zero_factors = {x: _continued(self.zero_factors.get(x), update) for x in zero_factors}

    def add_sample(
        self,
        update: int,
        weights: Mapping[str, WeightNumbers],
        stays_still: Callable[[WeightTrend | None, WeightNumbers], bool],
    ) -> None:
        earlier, self.weights = self.weights, {}
        if not weights:  # the model has been freed, and something else trains
            weights = {x: y.last._replace(gradient=None, change=None) for x, y in earlier.items()}
        for name, now in weights.items():
            trend = self.weights[name] = earlier.get(name) or WeightTrend(now)
            is_still = stays_still(earlier.get(name), now)
            trend.still = _continued(trend.still, update) if is_still else None
            is_tiny = now.change is not None and now.change <= _UNMOVED * now.norm
            is_unmoved = now.gradient and is_tiny and now.norm == trend.last.norm
            trend.unmoved = _continued(trend.unmoved, update) if is_unmoved else None
            trend.has_moved |= bool(now.change) or now.norm != trend.last.norm
            trend.last = now
            if now.gradient:
                pause = trend.silent.count if trend.silent else 0
                trend.longest_pause = max(trend.longest_pause, pause)
                trend.last_gradient, trend.silent = update, None
            else:
                trend.silent = _continued(trend.silent, update)
            if now.change and not now.change <= _MOVED * now.norm:
                self.last_move = update
