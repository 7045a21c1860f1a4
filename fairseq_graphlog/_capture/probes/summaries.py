"""Sums up a tensor's values, with no copy of it and without making a GPU wait."""

from __future__ import annotations

import collections
import math

import torch
from torch import Tensor

from ..._data.recording import Condition
from ..compat import private

_CHUNK = 1 << 20  # elements: a float32 sum stays accurate, and a converted copy small
_SQUARES_ARE_SAFE = (1e-12, 1e15)  # float32 holds the sum of squares of values that peak here


class Summary:
    """A tensor's numbers. On an accelerator they arrive with `Summariser.settle`."""

    __slots__ = ("count", "nonzero", "norm", "peak")

    def __init__(self, count: int) -> None:
        self.count = count
        self.norm = 0.0
        self.peak: float | None = None  # the largest magnitude
        self.nonzero: float | None = None

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(self.count or 1)

    @property
    def condition(self) -> Condition:
        size = self.norm if self.peak is None else self.peak
        if math.isfinite(size):
            return Condition.FINITE if size else Condition.ZERO
        return Condition.NAN if math.isnan(size) else Condition.INFINITE


class Summariser:
    """Works at once on a CPU. Elsewhere it leaves the results on the device, to fetch together."""

    def __init__(self) -> None:
        self._pending: list[tuple[Summary, str, Tensor]] = []

    def look(self, tensor: Tensor, peak: bool = False, zeros: bool = False) -> Summary | None:
        """Return None for a tensor that has no real values to look at."""
        if not (tensor.is_floating_point() or tensor.is_complex()) or private.is_partial(tensor):
            return None
        with private.undispatched():
            values = _plain_values(tensor)
            if values is None:
                return None
            summary = Summary(private.local_part(tensor).numel())
            try:
                if not values.numel():
                    summary.peak = summary.nonzero = 0.0
                elif is_immediate(values):
                    _look_now(summary, values, peak, zeros)
                else:
                    self._look_later(summary, values, zeros)
            except (RuntimeError, TypeError):  # a dtype that lacks these kernels, or no memory
                return None
        return summary

    def settle(self) -> None:
        """Fetch all the results, with one transfer for each device and dtype."""
        groups = collections.defaultdict(list)
        for each in self._pending:
            groups[each[2].device, each[2].dtype].append(each)
        self._pending = []
        for group in groups.values():
            results = torch.stack([result for _, _, result in group]).tolist()
            for (summary, name, _), value in zip(group, results):
                setattr(summary, name, value)

    def _look_later(self, summary: Summary, values: Tensor, zeros: bool) -> None:
        wide = torch.promote_types(values.dtype, torch.float32)
        orders = {"norm": 2, "peak": math.inf, **({"nonzero": 0} if zeros else {})}
        for name, order in orders.items():
            result = torch.linalg.vector_norm(values, order, dtype=wide)
            self._pending.append((summary, name, result))


def is_immediate(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _plain_values(tensor: Tensor) -> Tensor | None:
    tensor = private.local_part(tensor)
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_nested:
        return None
    # Autograd would no longer add in place to a gradient whose storage Python has seen.
    if not (private.has_storage(tensor) or tensor.is_sparse) or private.is_transformed(tensor):
        return None
    if tensor.is_cuda and private.is_capturing_cuda_graph():
        return None
    if tensor.requires_grad:
        tensor = tensor.data  # unlike detach(), this leaves a view's history alone
    if tensor.is_sparse:
        tensor = private.sparse_values(tensor.coalesce())
    elif not private.is_allocated(tensor):
        return None
    return tensor.abs() if tensor.is_complex() else tensor


def _look_now(summary: Summary, values: Tensor, peak: bool, zeros: bool) -> None:
    chunks = _chunks(values)
    squares = 0.0
    for chunk in chunks:
        chunk = chunk if chunk.element_size() >= 4 else chunk.float()
        squares += chunk.dot(chunk).item()
    summary.norm = math.sqrt(squares)
    is_safe = _SQUARES_ARE_SAFE[0] < summary.rms < _SQUARES_ARE_SAFE[1]
    if math.isnan(squares):
        summary.peak = math.nan
    elif peak or not is_safe:
        wide = (chunk if chunk.element_size() >= 4 else chunk.float() for chunk in chunks)
        summary.peak = max(abs(bound.item()) for chunk in wide for bound in torch.aminmax(chunk))
        if not is_safe and 0 < summary.peak < math.inf:
            scaled = (chunk.double() / summary.peak for chunk in chunks)
            summary.norm = summary.peak * math.sqrt(sum(each.dot(each).item() for each in scaled))
    if zeros:
        summary.nonzero = values.count_nonzero().item()


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    """Return the values flat and in any order; only a tensor with gaps is copied."""
    if not values.is_contiguous():
        strides = values.stride()
        values = values.permute(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))
    flat = values.reshape(-1)
    return (flat,) if flat.numel() <= _CHUNK else flat.split(_CHUNK)  # type: ignore[no-untyped-call]
