"""The axis along which each softmax sums to one."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from .._capture.ops import PendingOp
from .._capture.probe import Probe
from .._data.findings import LOSS
from .._data.recording import RecordedNode

_SOFTMAXES = frozenset({"softmax", "log_softmax", "softmin", "gumbel_softmax"})


class SoftmaxAxes(Probe):
    """Notes each axis, counted from the end, since views mostly join or split the leading axes."""

    needs_real_step = True
    subjects = (LOSS,)

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        if node.op in _SOFTMAXES and (shape := node.shapes[0]):
            axis = pending.kwargs.get("dim", pending.args[1] if pending.args[1:] else None)
            if type(axis) is int:
                recording = self.context.recording
                from_end = axis % len(shape) - len(shape)
                recording.observations.softmax_axes[len(recording.nodes) - 1] = from_end
