"""The FLOPs of each op's forward pass."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from .._capture.ops import PendingOp
from .._capture.probe import Probe
from .._data.metrics import FLOPS
from .._data.recording import RecordedNode
from . import formulas


class Flops(Probe):
    """Counts the heavy ops, and marks those that have no formula."""

    metrics = (FLOPS,)

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        flops, node.uncounted = formulas.count(pending.op, pending.args, pending.kwargs, outputs[0])
        if flops is not None:
            node.metrics[FLOPS.name] = flops
