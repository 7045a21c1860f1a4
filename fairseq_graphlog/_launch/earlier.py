"""The adapter for a block of a process that has built optimizers before."""

from __future__ import annotations

import collections
import weakref

from torch import nn, optim

from .._capture.compat.optimizers import held_by, live_instances
from .._data.updates import Line
from .._training.script.loop import Host, ScriptAdapter


class BlockAdapter(ScriptAdapter):
    """Tells the block's optimizers from those that a notebook's other experiments have left.

    Until the first step, any of them may be the one that steps. But an update waits only for one
    whose model is called in training mode, and whose weights are in no other optimizer.
    """

    def __init__(self, host: Host) -> None:
        # The slow search comes first: an interrupt in it would leave an update's hooks behind.
        self._doubtful = weakref.WeakSet(live_instances(optim.Optimizer))
        super().__init__(host)
        for each in self._doubtful:
            self._cycle.optimizers[each] = self._cycle.built
            self._cycle.built += 1

    def await_optimizers_of(self, model: nn.Module) -> None:
        if not (self._doubtful and model.training):
            return
        cycle, weights = self._cycle, set(map(id, nn.Module.parameters(model)))
        holders = collections.Counter(map(id, held_by(cycle.optimizers)))
        for each in list(self._doubtful):
            held = set(map(id, held_by([each])))
            if held & weights and all(holders[x] == 1 for x in held):
                self._forget(each)
                cycle.add(each)
                del cycle.unstepped[each]  # this is not the line that built it
                if isinstance(each, (optim.Adam, optim.AdamW)) and not each.state:
                    cycle.unstepped[each] = Line(type(each).__name__)  # SGD keeps no sign of a step

    def optimizer_stepped(self, optimizer: optim.Optimizer, is_in_backward: bool) -> None:
        self._doubtful.discard(optimizer)
        while self._doubtful:
            self._forget(self._doubtful.pop())
        super().optimizer_stepped(optimizer, is_in_backward)

    def _forget(self, optimizer: optim.Optimizer) -> None:
        """If it steps after all, it counts as a new one."""
        self._doubtful.discard(optimizer)
        self._cycle.optimizers.pop(optimizer, None)
