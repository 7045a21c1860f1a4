"""The update: how far the weights moved, what each optimizer was given, and what none holds."""

from __future__ import annotations

import functools
from typing import Any, Mapping, Sequence

from torch import Tensor, nn

from ..._capture.compat.optimizers import hook_steps
from ..._capture.ops import PendingOp
from ..._capture.probe import Context, Probe
from ..._data.findings import OPTIMIZER
from ..._data.graph import Edge, Kind
from ..._data.metrics import UPDATE_RATIO
from ..._data.recording import RecordedNode
from .results import describe_updates
from .tracker import UpdateTracker
from .unoptimized import ReadWeights

_LOGGED_NUMBERS = 4  # a collective on no more than these is no reduction of gradients


class Updates(Probe):
    """Tells an `UpdateTracker` of the weights that are read, and of the backward passes.

    A trainer brings its own tracker, which lasts beyond the recorded micro-batch.
    """

    needs_real_step = True
    subjects = (OPTIMIZER,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tracker: UpdateTracker = context.step.update_tracker or UpdateTracker()
        self._tracker.models = [context.model, *context.inventory.extra_modules.values()]
        self._read = ReadWeights(context.recording, context.model, self._tracker.table)
        if context.inventory.managed:
            self._tracker.list_weights()  # now, since a forward pass swaps the shards out
        if context.step.update_tracker is None:
            hook_steps(self._tracker.after_step, context.undo)

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if (
            node.requires_grad and node.kind is Kind.CONSTANT
        ):  # as parameters are, until they get names
            self._read.add(edge[0], tensor)

    def before_backward(self, fills_gradients: bool) -> None:
        self._tracker.before_backward(fills_gradients)

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        self._tracker.on_gradient(weight, gradient)

    def after_backward(self) -> None:
        self._tracker.after_backward()

    def on_module_call(self, *_: Any) -> None:
        self._tracker.end_update_if_stepped()

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        if pending.op.is_collective and all(x.numel() <= _LOGGED_NUMBERS for x in pending.tensors):
            self._tracker.other_collectives += 1

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording, tracker = self.context.recording, self._tracker
        tracker.end_recording(modules)
        if recording.is_whole_step and tracker.is_on:
            self._read.note_waiting()
            managed = self.context.inventory.managed_nodes
            shards = {index for weight, index in managed.items() if weight.is_sharded}
            tracker.on_end.append(functools.partial(self._read.note_unoptimized, modules, shards))
        if self.context.step.update_tracker is None:
            tracker.end_update()
            describe_updates(tracker, recording)
            self.metrics = (UPDATE_RATIO,) if UPDATE_RATIO.name in recording.metrics else ()
