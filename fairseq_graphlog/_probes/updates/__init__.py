"""The update: how far the weights moved, and what each optimizer was given."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor, nn

from ..._capture.compat.optimizers import StepHook
from ..._capture.ops import PendingOp
from ..._capture.probe import Context, Probe
from ..._data.findings import OPTIMIZER
from ..._data.metrics import UPDATE_RATIO
from ..._data.recording import RecordedNode
from .results import describe_updates
from .watch import UpdateWatch

__all__ = ["UpdateWatch", "Updates", "describe_updates"]

_LOGGED_NUMBERS = 4  # a collective on no more than these is no reduction of gradients


class Updates(Probe):
    """Tells an `UpdateWatch` of the backward passes.

    A trainer brings its own watch, which lasts beyond the recorded micro-batch.
    """

    needs_real_step = True
    subjects = (OPTIMIZER,)

    def __init__(self, context: Context, watch: UpdateWatch | None = None) -> None:
        super().__init__(context)
        self._is_own = watch is None
        self._watch = watch or UpdateWatch([context.model])
        if context.inventory.managed and self.is_wanted():
            _ = self._watch.weights  # list them now: a forward pass swaps the shards out
        if self._is_own and self.is_wanted():
            StepHook(self._watch.after_step, context.hooks)

    def is_wanted(self) -> bool:
        return not (self._is_own and self.context.step.is_micro_batch)

    def before_backward(self, fills_gradients: bool) -> None:
        self._watch.before_backward(fills_gradients)

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        self._watch.on_gradient(weight, gradient)

    def after_backward(self) -> None:
        self._watch.after_backward()

    def on_module_call(self, *_: Any) -> None:
        self._watch.end_update_if_stepped()

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        if pending.op.is_collective and all(x.numel() <= _LOGGED_NUMBERS for x in pending.tensors):
            self._watch.other_collectives += 1

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        self._watch.end_recording(modules)
        if self._is_own:
            describe_updates(self._watch, recording)
            self.metrics = (UPDATE_RATIO,) if UPDATE_RATIO.name in recording.metrics else ()
