"""Keeps track of a script's optimizers, without keeping them alive."""

from __future__ import annotations

import itertools
import weakref
from typing import Iterable

from torch import nn
from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import held_by


class Optimizers:
    """Numbers the optimizers, and knows which of them step in the same update."""

    def __init__(self) -> None:
        self.numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._count = itertools.count()
        self._partners: dict[int, set[int]] = {}
        self._in_step: set[int] = set()  # the ids of the weights of the last recorded models
        self._versions: dict[int, int] = {}

    def number(self, optimizer: Optimizer) -> int:
        if optimizer not in self.numbers:
            self.numbers[optimizer] = next(self._count)
            self._partners = {}
        return self.numbers[optimizer]

    def set_models(self, models: Iterable[nn.Module]) -> None:
        self._in_step = {id(weight) for model in models for weight in model.parameters()}
        self._partners = {}

    def holds_own_weights(self, optimizer: Optimizer) -> bool:
        """Tell it from one that holds master copies."""
        return not self._in_step.isdisjoint(_weights(optimizer))

    def have_stepped_unseen(self) -> bool:
        """Tell whether a weight was written since the last call. A compiled step tells no hook."""
        last = (group["params"][-1:] for each in self.numbers for group in each.param_groups)
        with private.disable_torch_function():
            versions = {id(x): private.version_of(x) for weights in last for x in weights}
        before, self._versions = self._versions, versions
        return any(before.get(key, version) != version for key, version in versions.items())

    def of_models(self) -> list[Optimizer]:
        """Return those that hold a weight of the recorded models."""
        return [x for x in self.numbers if self.holds_own_weights(x)]

    def partners(self, optimizer: Optimizer) -> set[int]:
        """Return the numbers of those that train other weights of the step, as in a GAN."""
        if (number := self.number(optimizer)) not in self._partners:
            own = _weights(optimizer)
            others = [*self.numbers] if own.isdisjoint(self._in_step) else self.of_models()
            others = [each for each in others if own.isdisjoint(_weights(each))]
            self._partners[number] = {self.numbers[each] for each in others}
        return self._partners[number]


def _weights(optimizer: Optimizer) -> set[int]:
    return set(map(id, held_by([optimizer])))
