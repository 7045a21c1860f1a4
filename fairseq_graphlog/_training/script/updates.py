"""Decides when an update of a hand-written loop is over, by the optimizers that have stepped."""

from __future__ import annotations

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any, Iterable

from torch import nn
from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import held_by


@dataclass
class Update:
    """What has been seen of one update."""

    passes: list[tuple[Any, int]] = field(default_factory=list)  # where each backward was called
    optimizers: set[int] = field(default_factory=set)  # the numbers of those that have stepped
    moved: set[int] = field(default_factory=set)  # the ids of what they hold
    idle: set[int] = field(default_factory=set)  # the sites of an evaluation
    has_stepped: bool = False  # also by hand
    has_call: bool = False
    has_restarted: bool = False  # a recording was given up
    gave_up_gradients: bool = False  # and one of its calls had gradients on
    has_overflowed: bool = False


class Cycle:
    """A script's optimizers, and which of them make up an update. It keeps none of them alive."""

    def __init__(self) -> None:
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.have_stepped: set[int] = set()
        self.has_unseen_steps = False
        self._numbers = itertools.count()
        self._expected: set[int] | None = None  # the ids of what a whole update moves
        self._versions: dict[int, int] = {}

    @property
    def is_by_hand(self) -> bool:
        """Tell whether no step will be heard of, so that each backward pass counts as one."""
        return self.has_unseen_steps or not self.optimizers

    def add(self, optimizer: Optimizer) -> int:
        """Return the optimizer's number."""
        if optimizer not in self.optimizers:
            self.optimizers[optimizer] = next(self._numbers)
        return self.optimizers[optimizer]

    def note_step(self, optimizer: Optimizer, update: Update) -> None:
        self.have_stepped.add(number := self.add(optimizer))
        self.has_unseen_steps = False
        update.has_stepped = True
        update.optimizers.add(number)
        update.moved.update(map(id, held_by([optimizer])))

    def expect(self, models: Iterable[nn.Module]) -> None:
        """From now on, wait for the optimizers of these models, or for all if they hold copies."""
        held = set(map(id, held_by(self.optimizers)))
        self._expected = held.intersection(id(x) for m in models for x in m.parameters()) or held

    def expect_any(self) -> None:
        self._expected = set()

    def is_complete(self, update: Update) -> bool:
        if self._expected is None:
            self.expect(())
        return update.moved.issuperset(self._expected or ())

    def turns_to_other_weights(self, update: Update) -> bool:
        """If a finished update moved none of the expected weights, expect its own from now on."""
        is_other = bool(update.moved) and update.moved.isdisjoint(self._expected or ())
        if is_other:
            self._expected = update.moved
        return is_other

    def look_for_unseen_step(self) -> bool:
        """Tell whether a weight was written since the last call. A compiled step tells no hook."""
        last = (group["params"][-1:] for each in self.optimizers for group in each.param_groups)
        with private.disable_torch_function():
            versions = {id(x): private.version_of(x) for weights in last for x in weights}
        before, self._versions = self._versions, versions
        self.has_unseen_steps = any(before.get(key, new) != new for key, new in versions.items())
        return self.has_unseen_steps
