"""Whether the gradients that an optimizer applies were averaged over the ranks."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import torch.distributed as dist
from torch import Tensor

from ..._capture.compat import private, ranks
from ..._capture.containers import find_tensors
from ..._capture.tensors import shape_of
from ..._data.updates import OptimizerStep
from ..._log import stops_on_error
from ..._patching import Undo


class _Sent(NamedTuple):
    """A tensor that Python code gave to a collective."""

    address: int
    shape: tuple[int, ...]
    size: int


class Reductions:
    """Follows each weight's gradient from a recorded backward pass to the optimizer's step.

    It was averaged if the reducer of its own DistributedDataParallel has run since. It may have
    been, by hand, if collectives were given enough numbers that could be those of the gradients.
    """

    def __init__(self) -> None:
        self.is_on = True  # until a fault
        self._undo = Undo()
        self._reducers: list[ranks.Reducer] | None = None
        self.forget()

    def listen(self, undo: Undo) -> None:
        """Hook what must be heard during an update, until `undo` closes."""
        self._undo, self._reducers = undo, None
        undo.add(self.forget)

    def forget(self) -> None:
        self._sent: list[_Sent] = []
        self._weights: dict[int, Tensor] = {}  # all that got a gradient, by id
        self._local: dict[int, int] = {}  # for those not yet averaged, the length of `_sent` then
        self._averaged: set[int] = set()
        self._known: int | None = None  # collectives: all until the last pass, and Python's since

    def before_backward(self) -> None:
        if self._reducers is None:  # a script builds its wrapper after its first update has begun
            self._reducers = ranks.live_reducers()
            if self._reducers:
                ranks.hook_collectives(self._on_collective, self._undo)
        self._note_runs()

    def after_backward(self) -> None:
        self._known = ranks.collectives_made() if self._local else None

    def on_gradient(self, parameter: Tensor) -> None:
        if not self._reducers:
            return
        key = id(parameter)
        self._weights[key] = parameter
        # Any other pass after the reducing one may be the same on all ranks, as a penalty's is.
        reducers = self._reducers_of(key)
        if any(key not in self._averaged or each.is_in_no_sync for each in reducers):
            self._local.setdefault(key, len(self._sent))

    def describe(self, step: OptimizerStep, tensors: Sequence[Tensor]) -> None:
        """Fill in a step that has just moved these tensors."""
        self._note_runs()
        keys = set(map(id, tensors))
        self._averaged -= keys
        local = {key: self._local.pop(key) for key in keys if key in self._local}
        if local and self.is_on and not (self._has_unheard() or self._may_have_been_sent(local)):
            step.skipped_reduction = True
            step.has_other_channel = ranks.has_other_channel()
            step.is_in_no_sync = all(x.is_in_no_sync for k in local for x in self._reducers_of(k))

    def _reducers_of(self, weight: int) -> list[ranks.Reducer]:
        return [each for each in self._reducers or () if weight in each.weights]

    def _note_runs(self) -> None:
        for reducer in self._reducers or ():
            if reducer.may_have_run():
                for key in reducer.weights & self._local.keys():
                    del self._local[key]
                    self._averaged.add(key)

    @stops_on_error("watch the collectives")
    def _on_collective(self, sent: object, can_sum: bool) -> None:
        if self._known is not None:
            self._known += 1
        with private.disable_torch_function():
            for _, each in find_tensors(sent) if self._local and can_sum else ():
                if each.is_floating_point() or each.is_complex():
                    shape = shape_of(each) or ()
                    self._sent.append(_Sent(private.data_address(each), shape, each.numel()))

    def _has_unheard(self) -> bool:
        """Tell whether C++ has made a collective since the last pass, as a functional one does."""
        return self._known is not None and (ranks.collectives_made() or 0) > self._known

    def _may_have_been_sent(self, local: dict[int, int]) -> bool:
        """Tell whether as many numbers were sent as most of these weights' gradients have.

        Other weights' gradients don't count. Nor do features: a copy of gradients is flat, has
        their shape, or has a row for each rank.
        """
        gradients = {key: x.grad for key, x in self._weights.items() if x.grad is not None}
        own = [each for key, each in gradients.items() if key in local]
        others = {private.data_address(x) for key, x in gradients.items() if key not in local}
        matrices = {each.shape[-2:] for each in own}
        sizes = (
            size
            for address, shape, size in self._sent[min(local.values()) :]
            if address not in others
            and (len(shape) < 2 or shape[-2:] in matrices or shape[0] == dist.get_world_size())
        )
        return 2 * sum(sizes) >= sum(each.numel() for each in own)
