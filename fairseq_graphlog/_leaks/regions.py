"""The part of any tensor that belongs to some examples and positions, and how two differ."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Callable, Iterator, Mapping, Sequence, Tuple

import torch
from torch import Tensor

from .keys import Key
from .passes import Pass

Axes = Mapping[Key, Tuple[int, ...]]
# From an axis's length in the first pass and in this one, to each place where the positions may be.
Positions = Callable[[int, int], Sequence[range]]

_CHUNK = 1 << 22  # elements that are compared at a time
_MASKED = 1e4  # a value this large that never moves was put there by a mask


def axes_that_follow(base: Pass, resized: Pass) -> Axes:
    """Find the batch axes, or the time axes, by seeing which sizes changed with the input's."""
    return {
        key: tuple(axis for axis, size in enumerate(shape) if size != other[axis])
        for key, shape in base.shapes.items()
        if len(other := resized.shapes.get(key, ())) == len(shape)
    }


def axes_of_size(base: Pass, size: int) -> Axes:
    """Guess them, for a model that takes only one size. Of the results, trust only the main one."""
    return {
        key: tuple(axis for axis, each in enumerate(shape) if each == size)
        for key, shape in base.shapes.items()
        if key not in list(base.results)[1:]
    }


@dataclass(frozen=True)
class Region:
    """The elements that a change to the batch must leave alone."""

    shapes: Mapping[Key, tuple[int, ...]]  # in the first pass
    batch_size: int
    batch_axes: Axes
    examples: range
    time_axes: Axes = field(default_factory=dict)
    positions: Positions | None = None
    # Only the length changed, so a tensor in which the examples can't be told apart counts whole.
    covers_all: bool = False

    def views(self, key: Key, tensor: Tensor) -> list[Tensor]:
        """Return the region under each possible layout, or nothing if it cannot be found."""
        shape = self.shapes.get(key)
        batch, time = self.batch_axes.get(key, ()), self.time_axes.get(key, ())
        is_placed = time if self.positions is not None else batch
        if shape is None or len(shape) != tensor.dim() or not (is_placed or self.covers_all):
            return []
        views = [tensor]
        for axis in sorted({*batch, *time}, reverse=True):
            is_guess = axis in time and shape[axis] == self.batch_size  # both are as long
            cut = self._examples if axis in batch and not is_guess else self._positions
            views = [each for view in views for each in cut(view, axis, shape[axis], axis in time)]
        return [view for view in views if view.numel()]

    def _examples(self, view: Tensor, axis: int, first: int, is_time: bool) -> Iterator[Tensor]:
        size, rows = self.batch_size, self.examples
        if first == size == view.shape[axis]:
            yield view.narrow(axis, rows.start, len(rows))
        elif first and not first % size and not view.shape[axis] % size:
            for sizes, here, other in (((size, -1), axis, axis + 1), ((-1, size), axis + 1, axis)):
                part = view.unflatten(axis, sizes).narrow(here, rows.start, len(rows))  # type: ignore[no-untyped-call]
                yield from self._positions(part, other, first // size, is_time)
        elif self.covers_all and not is_time:
            yield view

    def _positions(self, view: Tensor, axis: int, first: int, is_time: bool) -> Iterator[Tensor]:
        if not is_time or self.positions is None:
            yield view
            return
        for span in self.positions(first, view.shape[axis]):
            if span and span.start >= 0 and span.stop <= view.shape[axis]:
                yield view.narrow(axis, span.start, len(span))


def least_difference(ones: Sequence[Tensor], others: Sequence[Tensor]) -> float | None:
    """Compare a region in two passes, under the layout that is kindest to the model."""
    if not ones or [each.shape for each in ones] != [each.shape for each in others]:
        return None
    return min(map(difference, ones, others))


def difference(one: Tensor, other: Tensor) -> float:
    """Return the largest change, as a share of the largest value."""
    if one.shape != other.shape:
        return math.inf
    gap = scale = 0.0
    for a, b in zip(chunks(one), chunks(other)):
        moved = (a != b) & ~(a.isnan() & b.isnan())
        sizes = a.abs().maximum(b.abs())
        gaps = (a - b).abs().masked_fill(~moved, 0).nan_to_num(math.inf, math.inf)
        counts = sizes.isfinite() & (moved | (sizes < _MASKED))
        gap = max(gap, float(gaps.max()))
        scale = max(scale, float(sizes.masked_fill(~counts, 0).max()))
    return gap and (gap / scale if scale else math.inf)


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yield small parts in full precision, since logits may fill much of the device."""
    if tensor.numel() > _CHUNK:
        for half in tensor.chunk(2, tensor.shape.index(max(tensor.shape))):
            yield from chunks(half)
    elif tensor.numel():
        yield tensor.to(torch.promote_types(tensor.dtype, torch.float32))
