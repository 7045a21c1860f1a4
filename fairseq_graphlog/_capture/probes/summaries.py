"""Sums up a tensor's values, with no copy of it and without making a GPU wait."""

from __future__ import annotations

import collections
import contextlib
import math
from typing import Iterator

import torch
from torch import Tensor

from ..._data.recording import Condition
from ..compat import private

_CHUNK = 1 << 19  # elements: they stay in the cache, and a float32 sum of them is accurate
_SQUARES_ARE_SAFE = (1e-12, 1e15)  # float32 holds the sum of squares of values of such an RMS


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

    def look(self, tensor: Tensor, peak: bool = False) -> Summary | None:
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
                    summary.peak = 0.0
                elif is_immediate(values):
                    _look_now(summary, values, peak)
                else:
                    self._look_later(summary, values, norm=2, peak=math.inf)
            except (RuntimeError, TypeError):  # a dtype that lacks these kernels, or no memory
                return None
        return summary

    def count_nonzero(self, summary: Summary, tensor: Tensor) -> None:
        """Complete the summary that `look` gave for this tensor."""
        with private.undispatched(), contextlib.suppress(RuntimeError, TypeError):
            values = _plain_values(tensor)
            if values is None:
                return
            if not is_immediate(values):
                self._look_later(summary, values, nonzero=0)
            elif summary.condition is Condition.NAN:  # which has no sign
                summary.nonzero = values.count_nonzero().item()
            else:  # several times quicker
                signs = (chunk.sign() for chunk in _chunks(values))
                summary.nonzero = sum(each.dot(each).item() for each in signs)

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

    def _look_later(self, summary: Summary, values: Tensor, **orders: float) -> None:
        wide = torch.promote_types(values.dtype, torch.float32)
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


def _look_now(summary: Summary, values: Tensor, peak: bool) -> None:
    squares = largest = 0.0
    for chunk in _chunks(values):
        squares += chunk.dot(chunk).item()
        if peak:
            largest = max(largest, _largest(chunk))
    summary.norm = math.sqrt(squares)
    summary.peak = largest if peak else None
    if math.isnan(squares):
        summary.peak = math.nan
    elif not _SQUARES_ARE_SAFE[0] < summary.rms < _SQUARES_ARE_SAFE[1]:
        largest = summary.peak = largest if peak else max(map(_largest, _chunks(values)))
        if 0 < largest < math.inf:
            scaled = (chunk.double() / largest for chunk in _chunks(values))
            summary.norm = largest * math.sqrt(sum(each.dot(each).item() for each in scaled))


def _largest(chunk: Tensor) -> float:
    low, high = torch.aminmax(chunk)
    return max(-low.item(), high.item())


def _chunks(values: Tensor) -> Iterator[Tensor]:
    """Yield the values flat, in any order and at least as float32. Only gaps force a copy."""
    if not values.is_contiguous():
        strides = values.stride()
        values = values.permute(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))
    flat = values.reshape(-1)
    count, is_narrow = flat.numel(), flat.element_size() < 4
    for start in range(0, count, _CHUNK):
        chunk = flat if count <= _CHUNK else flat[start : start + _CHUNK]
        yield chunk.float() if is_narrow else chunk
