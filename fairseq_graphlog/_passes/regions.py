"""Finds some examples and positions in a tensor of any layout, and compares them in two passes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Callable, Iterator, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from .passes import Key, Pass

Axes = Mapping[Key, Tuple[int, ...]]
# Takes a time axis's size in the original pass and in this one. Returns where the positions may be.
Positions = Callable[[int, int], Sequence[range]]

_CHUNK = 1 << 22  # elements that are compared at a time
_MASKED = 1e4  # a value this large that stays the same was put there by a mask


def resized_axes(base: Pass, resized: Pass) -> Axes:
    """Return each tensor's axes that changed size with the input: its batch or its time axes."""
    return {
        key: tuple(axis for axis, size in enumerate(shape) if size != other[axis])
        for key, shape in base.shapes.items()
        if len(other := resized.shapes.get(key, ())) == len(shape)
    }


def axes_of_size(base: Pass, size: int) -> Axes:
    """Return the axes of this size, in each op's results and the main output, as a guess."""
    return {
        key: tuple(axis for axis, each in enumerate(shape) if each == size)
        for key, shape in base.shapes.items()
        if key not in list(base.outputs)[1:]
    }


@dataclass(frozen=True)
class Region:
    """The examples and positions that must stay the same when the batch is changed."""

    shapes: Mapping[Key, tuple[int, ...]]  # in the original pass
    batch_size: int
    batch_axes: Axes
    examples: range
    time_axes: Axes = field(default_factory=dict)
    positions: Positions | None = None
    # Only padding was added, so a tensor whose examples cannot be told apart is compared whole.
    covers_all: bool = False

    def views(self, key: Key, tensor: Tensor) -> list[Tensor]:
        """Return the region under each possible layout, or nothing if it cannot be found."""
        shape = self.shapes.get(key)
        batch, time = self.batch_axes.get(key, ()), self.time_axes.get(key, ())
        is_found = time if self.positions is not None else batch
        if shape is None or len(shape) != tensor.dim() or not (is_found or self.covers_all):
            return []
        views = [tensor]
        for axis in sorted({*batch, *time}, reverse=True):
            is_ambiguous = axis in time and shape[axis] == self.batch_size  # time or batch?
            narrow = self._examples if axis in batch and not is_ambiguous else self._positions
            views = [x for view in views for x in narrow(view, axis, shape[axis], axis in time)]
        return [view for view in views if view.numel()]

    def _examples(self, view: Tensor, axis: int, old_size: int, is_time: bool) -> Iterator[Tensor]:
        size, rows = self.batch_size, self.examples
        if old_size == size == view.shape[axis]:
            yield view.narrow(axis, rows.start, len(rows))
        elif old_size and not old_size % size and not view.shape[axis] % size:
            # The batch axis is merged with another, and may be the outer or the inner one.
            for sizes, here, other in (((size, -1), axis, axis + 1), ((-1, size), axis + 1, axis)):
                part = view.unflatten(axis, sizes).narrow(here, rows.start, len(rows))  # type: ignore[no-untyped-call]
                yield from self._positions(part, other, old_size // size, is_time)
        elif self.covers_all and not is_time:
            yield view

    def _positions(self, view: Tensor, axis: int, old_size: int, is_time: bool) -> Iterator[Tensor]:
        if not is_time or self.positions is None:
            yield view
            return
        for span in self.positions(old_size, view.shape[axis]):
            if span and span.start >= 0 and span.stop <= view.shape[axis]:
                yield view.narrow(axis, span.start, len(span))


def least_difference(ones: Sequence[Tensor], others: Sequence[Tensor]) -> float | None:
    """Compare a region in two passes, under the layout in which it differs least."""
    if not ones or [each.shape for each in ones] != [each.shape for each in others]:
        return None
    return min(map(difference, ones, others))


def difference(one: Tensor, other: Tensor) -> float:
    """Return the largest change, as a share of the largest value."""
    if one.shape != other.shape:
        return math.inf
    gap = scale = 0.0
    for a, b in zip(chunks(one), chunks(other)):
        differs = (a != b) & ~(a.isnan() & b.isnan())
        sizes = a.abs().maximum(b.abs())
        gaps = (a - b).abs().masked_fill(~differs, 0).nan_to_num(math.inf, math.inf)
        counts = sizes.isfinite() & (differs | (sizes < _MASKED))
        gap = max(gap, float(gaps.max()))
        scale = max(scale, float(sizes.masked_fill(~counts, 0).max()))
    return gap and (gap / scale if scale else math.inf)


def chunks(tensor: Tensor, size: int = _CHUNK) -> Iterator[Tensor]:
    """Yield small parts in full precision, since logits may fill much of the device."""
    if tensor.numel() > size:
        for half in tensor.chunk(2, tensor.shape.index(max(tensor.shape))):
            yield from chunks(half, size)
    elif tensor.numel():
        yield tensor.to(torch.promote_types(tensor.dtype, torch.float32))
