"""Whether the gradients that an optimizer applies were averaged over the ranks."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from ..._capture.compat import ranks
from ..._capture.ops import PendingOp
from ..._data.updates import OptimizerStep
from ..._patching import Undo

_LOGGED_NUMBERS = 4  # a collective on no more than these is no reduction of gradients


class Reductions:
    """Follows the collectives from a recorded backward pass to the optimizer's step."""

    def __init__(self) -> None:
        self._others = 0  # collectives that are known to carry no gradient
        self._at_start: int | None = None  # of the present backward pass
        self._at_arrival: dict[int, int | None] = {}  # by the parameter's id

    def listen(self, undo: Undo) -> None:
        """Hook what must be heard during an update, until `undo` closes."""

    def on_op(self, pending: PendingOp) -> None:
        if pending.op.is_collective and all(x.numel() <= _LOGGED_NUMBERS for x in pending.tensors):
            self._others += 1

    def before_backward(self) -> None:
        self._at_start = self._count()

    def on_gradient(self, parameter: Tensor) -> None:
        self._at_arrival.setdefault(id(parameter), self._at_start)

    def forget(self) -> None:
        self._at_arrival = {}

    def describe(self, step: OptimizerStep, tensors: Sequence[Tensor]) -> None:
        """Fill in a step that has just moved these tensors."""
        keys = self._at_arrival.keys() & map(id, tensors)
        counts = {self._at_arrival.pop(key) for key in keys}
        if None not in counts and counts == {self._count()}:
            wrapper = ranks.wrapper_of(keys)
            step.skipped_reduction = wrapper is not None
            step.is_in_no_sync = wrapper is not None and not wrapper.require_backward_grad_sync

    def _count(self) -> int | None:
        count = ranks.collectives_so_far()
        return None if count is None else count - self._others
