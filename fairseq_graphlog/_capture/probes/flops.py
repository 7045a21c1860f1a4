"""The FLOPs of each op's forward pass."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from ..._data.metrics import FLOPS
from ..._data.recording import RecordedNode
from ..ops import PendingOp
from . import formulas
from .probe import Probe


class Flops(Probe):
    """Counts the heavy ops, and marks those that have no formula."""

    metrics = (FLOPS,)

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        flops, node.uncounted = formulas.count(pending.op, pending.args, pending.kwargs, outputs[0])
        if flops is not None:
            node.metrics[FLOPS.name] = flops
