"""Finds the *gates* that hide a branch from a pass, and opens those that are weights.

A gate is a factor at or near zero, as in ReZero, LayerScale, adaLN-zero, LoRA's B or an output
projection that starts at zero. Training opens it, and any leak behind it with it.
"""

from __future__ import annotations

import contextlib
from typing import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..._capture.ops import PendingOp
from ..._capture.probe import Context, Probe
from ..._data.families import JOINS, REPEATS, SUMS, names
from ..._data.recording import RecordedNode
from ..sandbox import is_dense
from .scores import Flow

_PRODUCTS = names("mul multiply")
_NORMS = names("batch_norm layer_norm group_norm instance_norm rms_norm")
_SCALES = _PRODUCTS | _NORMS | names("lerp addcmul einsum")
_OPEN = 0.25  # the size of an open gate. That of a matrix is what the usual initialisers give it
_CLOSED = 0.1  # a weight is closed below this share of that size
_MIN_FACTOR = 2e-3  # 20 times the least change that counts, and below any 1 / sqrt(width)


class Factors:
    """The weights that a pass reads, and its products with a factor near zero."""

    def __init__(self) -> None:
        self.weights: dict[int, Tensor] = {}  # by their nodes
        self.managed: set[int] = set()  # those whose data a wrapper swaps, as sharding does
        self.closed: dict[int, int | None] = {}  # each product's node, and that factor's if any

    def probe(self, context: Context) -> Probe:
        return _FactorProbe(context, self)


class _FactorProbe(Probe):
    """Fills in `Factors`."""

    def __init__(self, context: Context, factors: Factors) -> None:
        super().__init__(context)
        self._factors, self._nodes = factors, context.recording.nodes

    def before_op(self, pending: PendingOp) -> None:
        for tensor, (source, _) in zip(pending.tensors, pending.edges):
            if self._nodes[source].op == "parameter":
                self._factors.weights.setdefault(source, tensor)

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        self._factors.managed.update(self.context.inventory.managed_nodes.values())

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        if node.op not in _PRODUCTS or not is_dense(outputs[0]):
            return
        index = len(self._nodes) - 1
        if any(type(x) in (int, float) and abs(x) < _MIN_FACTOR for x in pending.args):
            self._factors.closed[index] = None
        for factor, (source, _) in zip(pending.tensors, pending.edges):
            if 0 < factor.numel() < outputs[0].numel() and _peak(factor) < _MIN_FACTOR:
                self._factors.closed[index] = source


def closed_weights(flow: Flow, factors: Factors) -> dict[int, Tensor]:
    """Return the weights that are gates, by their nodes. A bias is none, and would drown a leak."""
    found = {}
    for index in flow.from_batch:
        op, used = flow.nodes[index].op, flow.weights_at(index)
        if op in _NORMS:
            used = sorted(used)[:1]  # the bias is read second
        if op not in SUMS | JOINS | REPEATS:
            weights = {i: factors.weights[i] for i in used if i in factors.weights}
            found.update({i: x for i, x in weights.items() if x.dim() > 1 or op in _SCALES})
    return {i: x for i, x in found.items() if i not in factors.managed and _is_closed(x)}


def _is_closed(weight: Tensor) -> bool:
    is_plain = type(weight) is nn.Parameter and is_dense(weight) and weight.numel() > 0
    return is_plain and weight.requires_grad and _peak(weight) < _CLOSED * _open_size(weight)


@contextlib.contextmanager
def opened(weights: Iterable[Tensor]) -> Iterator[None]:
    """Give these weights other data during the block. Their own is never written to."""
    generator = torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as undo:
        for weight in weights:
            values = weight.data
            undo.callback(setattr, weight, "data", values)
            if peak := _peak(values):  # scaling keeps any zeros that a mask holds in place
                values = values.to(torch.promote_types(values.dtype, torch.float32)) / peak
            else:
                values = torch.randn(values.shape, generator=generator, device="cpu").sign()
            weight.data = (values * _open_size(weight)).to(weight)
        yield


def _open_size(weight: Tensor) -> float:
    if sum(size > 1 for size in weight.shape) < 2:
        return _OPEN
    return float(max(len(weight), weight.numel() // len(weight)) ** -0.5)


def _peak(tensor: Tensor) -> float:
    return float(tensor.any() if tensor.dtype is torch.bool else tensor.detach().abs().max())
