"""Measures each weight, its gradient and its change in one update. It needs no op and no wait."""

from __future__ import annotations

import math
from typing import Container, Hashable, Iterable, Mapping, NamedTuple, Sequence

from torch import Tensor
from torch.optim import Optimizer

from .._capture.compat import private
from .._data.history import WeightNumbers
from .summaries import Reading, Summariser, TensorStats
from .updates.optimizers import Sample, Weight, rate_of, state_tensors

_CLIP_EPSILON = 1e-6  # torch and fairseq add it to the norm


class Clip(NamedTuple):
    """A call that has clipped gradients by their norm."""

    norm: Reading
    limit: Reading
    weights: Iterable[Tensor] | None  # None for all

    def divisor(self) -> float:
        norm, limit = self.norm.value(), self.limit.value()
        return max((norm + _CLIP_EPSILON) / limit, 1) if norm and limit else 1


class _Size(NamedTuple):
    """A weight before the update."""

    stats: TensorStats
    is_shard: bool
    is_16_bit: bool


class _Gradient(NamedTuple):
    """A gradient as it was measured, and what had been done to it by then."""

    stats: TensorStats
    scale: Reading | None
    clips: Sequence[Clip]

    def norm(self) -> float:
        scale = self.scale and self.scale.value()
        return self.stats.norm * math.prod(each.divisor() for each in self.clips) / (scale or 1)


class _Step(NamedTuple):
    """What an optimizer had for a weight as it stepped."""

    gradient: TensorStats
    rate: float | None
    state_tensors: int


class LayerSample:
    """The numbers of one update, by each weight's key. It keeps no weight alive.

    Norms are exact. A change is estimated from evenly spaced elements, to copy little.
    """

    def __init__(self, update: int, step: int) -> None:
        self.update, self.step = update, step
        self.names: Mapping[Hashable, tuple[str, str]] = {}  # each weight's module and own name
        self._summariser = Summariser()
        self._norms: dict[Hashable, _Size] = {}
        self._before: dict[Hashable, Sample] = {}
        self._changes: dict[Hashable, TensorStats] = {}
        self._gradients: dict[Hashable, _Gradient] = {}
        self._steps: dict[Hashable, _Step] = {}

    def take_weights(self, weights: Iterable[Weight], may_change: bool = True) -> None:
        """Measure the weights that are new. Unless they `may_change`, their update is over."""
        for weight in weights:
            if weight.key not in self._norms and (stats := self._measure(weight, weight.parameter)):
                self._norms[weight.key] = _Size(stats, weight.select is not None, weight.is_16_bit)
                if may_change and (sample := weight.sample()) is not None:
                    self._before[weight.key] = sample

    def take_gradients(
        self, weights: Iterable[Weight], scale: Reading | None, clips: Sequence[Clip]
    ) -> None:
        """Measure the gradients, in place of an earlier measure."""
        covered = [(x._replace(weights=None), _ids(x.weights)) for x in clips]
        for weight in weights:
            self._gradients.pop(weight.key, None)
            if stats := self._measure(weight, weight.parameter.grad):
                own = [clip for clip, ids in covered if ids is None or id(weight.parameter) in ids]
                self._gradients[weight.key] = _Gradient(stats, scale, own)

    def take_step(
        self, weights: Iterable[Weight], optimizer: Optimizer, keys: Container[Hashable]
    ) -> None:
        """Note what an optimizer had for these weights. A script may have dropped a gradient."""
        groups = {id(x): group for group in optimizer.param_groups for x in group["params"]}
        for weight in weights:
            group = groups.get(id(weight.parameter)) if weight.key in keys else None
            if group is not None and (stats := self._measure(weight, weight.parameter.grad)):
                state = state_tensors(optimizer.state.get(weight.parameter))
                self._steps[weight.key] = _Step(stats, rate_of(group), state)

    def take_changes(self, weights: Iterable[Weight]) -> None:
        before, self._before = self._before, {}
        for weight in weights:
            old = before.get(weight.key)
            if old is None or (new := weight.sample()) is None or new.layout != old.layout:
                continue
            if stats := self._summariser.summarise(new.values.sub_(old.values)):
                self._changes[weight.key] = stats

    def send(self) -> None:
        """Start to bring what has been measured to the host."""
        self._summariser.send()

    @property
    def has_arrived(self) -> bool:
        return self._summariser.has_arrived

    def numbers(self) -> dict[str, WeightNumbers]:
        """Return what has been sent, by each weight's full name. It waits unless that is here."""
        self._summariser.receive()
        found = {}
        for key, (module, name) in self.names.items():
            if key in self._norms:
                stats, is_shard, is_16_bit = self._norms[key]
                gradient, change = self._gradients.get(key), self._changes.get(key)
                numbers = WeightNumbers(
                    module,
                    stats.count,
                    stats.norm,
                    gradient=None if gradient is None else gradient.norm(),
                    change=None if change is None else change.rms * math.sqrt(stats.count),
                    is_shard=is_shard,
                    is_16_bit=is_16_bit,
                )
                if (step := self._steps.get(key)) is not None:
                    numbers = numbers._replace(
                        applied=step.gradient.norm,
                        rate=step.rate or 0,
                        state_tensors=step.state_tensors,
                    )
                found[f"{module}.{name}" if module else name] = numbers
        return found

    def _measure(self, weight: Weight, tensor: Tensor | None) -> TensorStats | None:
        if tensor is None or not (tensor.is_cpu or (tensor.is_cuda and not tensor.is_sparse)):
            return None  # reading it would wait for the device
        if weight.select is not None:
            if private.is_partial(tensor) or tensor.shape != weight.parameter.shape:
                return None  # it has not been reduced to this rank's part
            tensor = weight.select(tensor)
        stats = self._summariser.summarise(tensor)
        return stats if stats and stats.count else None


def _ids(weights: Iterable[Tensor] | None) -> set[int] | None:
    return None if weights is None else set(map(id, weights))
