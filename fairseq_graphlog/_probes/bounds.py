"""The range that a sigmoid or tanh confines a tensor to, through layout ops and scaling."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from .._capture.ops import PendingOp
from .._data.families import CONCATS, MOVES, SCALINGS, SUMS, names
from .._data.recording import RecordedNode
from .summaries import is_immediate, plain_values

_RANGES = {
    **dict.fromkeys(names("sigmoid special_expit"), (0.0, 1.0)),
    **dict.fromkeys(names("tanh"), (-1.0, 1.0)),
}
_ARITHMETIC = {
    **dict.fromkeys(SCALINGS, operator.truediv),
    **dict.fromkeys(names("mul multiply"), operator.mul),
    **dict.fromkeys(SUMS, operator.sub),
    **dict.fromkeys(names("add"), operator.add),
}
_NEGATIONS = names("neg negative")
_KEEP_RANGE = MOVES | names("mean interpolate")
_MAX_MOVES = 32  # or a loop that slices one tensor again and again would cost its square
OPS = frozenset({*_RANGES, *_ARITHMETIC, *_NEGATIONS, *CONCATS})


class Bound(NamedTuple):
    """The ends of a range. Each is a float, or a 0-d tensor that stays on its accelerator."""

    origin: int  # the sigmoid or tanh
    low: Any
    high: Any
    is_scaled: bool = False


class Bounds:
    """Knows the range of each trained tensor that has one."""

    def __init__(self, nodes: Sequence[RecordedNode]) -> None:
        self._nodes = nodes
        self._known: dict[int, Bound] = {}

    def of(self, index: int) -> Bound | None:
        """Return a node's range, unless that lies on a device which the values have left."""
        bound = self._known.get(source := source_of(self._nodes, index))
        has_moved = self._nodes[source].device != self._nodes[index].device
        return None if bound and has_moved and isinstance(bound.low, Tensor) else bound

    def follow(self, node: RecordedNode, pending: PendingOp) -> None:
        """Work out the range of the latest node, which is one of `OPS`."""
        index = len(self._nodes) - 1
        if node.op in _RANGES:
            self._known[index] = Bound(index, *_RANGES[node.op])
        elif self._known and (bound := self._derive(node, pending)):
            self._known[index] = bound

    def _derive(self, node: RecordedNode, pending: PendingOp) -> Bound | None:
        operands = zip(pending.tensors, pending.edges)
        trained = [self.of(edge[0]) for tensor, edge in operands if tensor.requires_grad]
        bounds = [each for each in trained if each is not None]
        if not bounds or len(bounds) < len(trained):
            return None
        first = bounds[0]
        if node.op in CONCATS:
            ends = [end for each in bounds for end in (each.low, each.high)]
            is_whole = len(bounds) == len(pending.tensors)
            is_scaled = any(each.is_scaled for each in bounds)
            return Bound(first.origin, *_extremes(ends), is_scaled) if is_whole else None
        if node.op in _NEGATIONS:
            return Bound(first.origin, -first.high, -first.low, True)
        if len(bounds) > 1 or len(pending.args) != 2 or pending.kwargs:
            return None
        apply = _ARITHMETIC[node.op]
        left, right = pending.args[::-1] if node.op.startswith("r") else pending.args
        is_left = isinstance(left, Tensor) and left.requires_grad
        constants = _constant_ends(right if is_left else left)
        is_zero = bool(constants) and isinstance(constants[0], float) and not constants[0]
        if not constants or (
            apply is operator.truediv and (is_zero or constants[1:] or not is_left)
        ):
            return None
        pairs = ((end, each) for end in (first.low, first.high) for each in constants)
        ends = [apply(*(pair if is_left else pair[::-1])) for pair in pairs]
        return Bound(first.origin, *_extremes(ends), True)


def source_of(nodes: Sequence[RecordedNode], index: int) -> int:
    """Return the node that computed the values which this one only moves or averages."""
    for _ in range(_MAX_MOVES):
        if nodes[index].op not in _KEEP_RANGE or not nodes[index].inputs:
            break
        index = nodes[index].inputs[0][0]
    return index


def real_values(tensor: Any) -> Tensor | None:
    """Return a dense tensor of real numbers without its history, or None for anything else."""
    is_dense = isinstance(tensor, Tensor) and tensor.layout is torch.strided
    return plain_values(tensor) if is_dense and not tensor.is_complex() else None


def _constant_ends(constant: Any) -> list[Any]:
    """Return a number, or the least and greatest of a tensor's, if they can be read."""
    if isinstance(constant, (int, float)):
        return [float(constant)]
    values = real_values(constant)
    if values is None or not values.numel():
        return []
    ends = [values.reshape(())] if values.numel() == 1 else [values.amin(), values.amax()]
    return [
        float(each) if is_immediate(each) else each.to(torch.float32, copy=True) for each in ends
    ]


def _extremes(ends: Sequence[Any]) -> tuple[Any, Any]:
    like = next((each for each in ends if isinstance(each, Tensor)), None)
    if like is None:
        return min(ends), max(ends)
    stacked = torch.stack(
        [x if isinstance(x, Tensor) else torch.zeros_like(like) + x for x in ends]
    )
    return stacked.min(), stacked.max()
