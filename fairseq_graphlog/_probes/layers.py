"""Measures each weight, its gradient and its change in one update. It needs no op and no wait."""

from __future__ import annotations

import math
from typing import Hashable, Iterable, Mapping, NamedTuple, Sequence

from torch import Tensor
from torch.optim import Optimizer

from .._capture.compat import private
from .._data.history import WeightNumbers
from .summaries import Reading, Summariser, TensorStats
from .updates.optimizers import Sample, Weight, rate_of, state_tensors

_ALIKE = 1.001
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
    change: TensorStats
    before: TensorStats | None

    @property
    def is_at_limit(self) -> bool:
        """Tell whether it moved a weight whose elements were all of one size, as after a clamp."""
        before = self.before
        return bool(self.change.norm and before and (before.peak or 0) <= _ALIKE * before.rms)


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
        new = ((each, each.parameter) for each in weights if each.key not in self._norms)
        for weight, stats in self._measure(new):
            self._norms[weight.key] = _Size(stats, weight.select is not None, weight.is_16_bit)
            if may_change and (sample := weight.sample_quickly()) is not None:
                self._before[weight.key] = sample

    def take_gradients(
        self, weights: Sequence[Weight], scale: Reading | None, clips: Sequence[Clip]
    ) -> None:
        """Measure the gradients, in place of an earlier measure."""
        covered = [(x._replace(weights=None), _ids(x.weights)) for x in clips]
        for weight in weights if self._gradients else ():
            self._gradients.pop(weight.key, None)
        for weight, stats in self._measure((each, each.parameter.grad) for each in weights):
            own = [clip for clip, ids in covered if ids is None or id(weight.parameter) in ids]
            self._gradients[weight.key] = _Gradient(stats, scale, own)

    def take_step(self, weights: Iterable[Weight], optimizer: Optimizer) -> None:
        """Note what an optimizer had for these weights. A script may have dropped a gradient."""
        groups = {id(x): group for group in optimizer.param_groups for x in group["params"]}
        held = [each for each in weights if id(each.parameter) in groups]
        changes = self._changes_of(held)
        for weight, stats in self._measure((each, each.parameter.grad) for each in held):
            if weight.key in changes:
                self._steps[weight.key] = _Step(
                    stats,
                    rate_of(groups[id(weight.parameter)]),
                    state_tensors(optimizer.state.get(weight.parameter)),
                    change=changes[weight.key],
                    before=self._summariser.summarise(self._before[weight.key].values, peak=True),
                )

    def take_changes(self, weights: Iterable[Weight]) -> None:
        self._changes, self._before = self._changes_of(weights), {}

    def _changes_of(self, weights: Iterable[Weight]) -> dict[Hashable, TensorStats]:
        added: dict[Hashable, Tensor] = {}
        for weight in weights:
            old = self._before.get(weight.key)
            if old is not None and (new := weight.sample_quickly()) and new.layout == old.layout:
                added[weight.key] = new.values.sub_(old.values)
        changes = zip(added, self._summariser.summarise_all([*added.values()]))
        return {key: stats for key, stats in changes if stats is not None}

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
                        is_at_limit=step.is_at_limit,
                    )
                found[f"{module}.{name}" if module else name] = numbers
        return found

    def _measure(
        self, tensors: Iterable[tuple[Weight, Tensor | None]]
    ) -> list[tuple[Weight, TensorStats]]:
        """Measure the tensor that is given for each weight, if it can be read."""
        parts = {x: part for x, tensor in tensors if (part := _own_part(x, tensor)) is not None}
        found = zip(parts, self._summariser.summarise_all([*parts.values()]))
        return [(weight, stats) for weight, stats in found if stats and stats.count]


def _own_part(weight: Weight, tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not (tensor.is_cpu or (tensor.is_cuda and not tensor.is_sparse)):
        return None  # reading it would wait for the device
    if weight.select is None:
        return tensor
    is_reduced = not private.is_partial(tensor) and tensor.shape == weight.parameter.shape
    return weight.select(tensor) if is_reduced else None


def _ids(weights: Iterable[Tensor] | None) -> set[int] | None:
    return None if weights is None else set(map(id, weights))
