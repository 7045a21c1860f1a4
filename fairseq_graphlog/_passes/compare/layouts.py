"""Picks the same elements from two tensors that hold one result in different layouts."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Collection, Iterator, Mapping, Sequence, Tuple

import torch
from torch import Tensor

Shape = Tuple[int, ...]
ShapesBySize = Mapping[int, Collection[Shape]]

_PERMUTED_AXES = 4  # the first so many; the others stay behind them
_GOLDEN = (math.sqrt(5) - 1) / 2


def orders(shape: Shape) -> Iterator[tuple[int, ...]]:
    """Yield the orders of the axes that give different sequences of elements, its own first."""
    movable = [axis for axis, size in enumerate(shape) if size > 1][:_PERMUTED_AXES]
    for moved in itertools.permutations(movable):
        places = dict(zip(movable, moved))
        yield tuple(places.get(axis, axis) for axis in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def fits(one: Shape, other: Shape) -> bool:
    """Tell whether splitting axes and merging neighbours turns one shape into the other."""
    if math.prod(one) != math.prod(other):
        return False
    ends = sorted({end for x in (one, other) for end in itertools.accumulate(x, operator.mul)})
    return 0 in ends or all(not large % small for small, large in zip(ends, ends[1:]))


def positions(size: int, count: int) -> Tensor:
    """Return up to `count` flat indices. Any run of them is spread evenly along every axis."""
    step = next(x for x in itertools.count(int(size * _GOLDEN)) if math.gcd(x, size) == 1)
    return torch.arange(min(size, count), device="cpu") * step % size


class Plan:
    """Says which elements to sample of a result, in each layout that it could be compared in.

    The result may come in pieces, one for each step of a loop, to be joined along any axis.

    Attributes:
        shapes: The whole result's shape in each layout.
        piece_of: For each layout, the piece that each sampled element lies in.
        picks: For each piece, its flat indices to take, and their flat places in the sample.
    """

    def __init__(self, pieces: Sequence[Shape], count: int, targets: ShapesBySize | None) -> None:
        """With the reference's shapes as `targets`, take each order of axes that fits one."""
        size = sum(map(math.prod, pieces))
        picked = positions(size, count)
        self.shapes: list[Shape] = []
        rows: list[tuple[Tensor, Tensor]] = []
        for parts, axis in _joins(pieces):
            lengths = [part[axis] for part in parts]
            whole = (*parts[0][:axis], sum(lengths), *parts[0][axis + 1 :])
            for order in itertools.islice(orders(whole), 1 if targets is None else None):
                shape = tuple(whole[each] for each in order)
                if targets is None or any(fits(shape, x) for x in targets.get(size, ())):
                    self.shapes.append(shape)
                    rows.append(_split(_unpermuted(picked, whole, order), whole, axis, lengths))
        if rows:
            self.piece_of, indices = map(torch.stack, zip(*rows))
            owners, places = self.piece_of.flatten().sort(stable=True)
            counts = owners.bincount(minlength=len(pieces)).tolist()
            self.picks = [(indices.flatten()[x], x) for x in torch.split(places, counts)]


def _joins(pieces: Sequence[Shape]) -> Iterator[tuple[Sequence[Shape], int]]:
    """Yield each axis along which the pieces can be joined, with their shapes for that."""
    if len(set(pieces)) == 1:
        yield [(1, *piece) for piece in pieces], 0
    if len(pieces) > 1 and len(set(map(len, pieces))) == 1:
        for axis in range(len(pieces[0])):
            if len({(piece[:axis], piece[axis + 1 :]) for piece in pieces}) == 1:
                yield pieces, axis


def _unpermuted(indices: Tensor, shape: Shape, order: Sequence[int]) -> Tensor:
    """Turn flat indices into `tensor.permute(order)` into flat indices into the tensor."""
    flat = torch.zeros_like(indices)
    for axis in reversed(order):
        flat += indices % shape[axis] * math.prod(shape[axis + 1 :])
        indices = _divided(indices, shape[axis])
    return flat


def _split(indices: Tensor, shape: Shape, axis: int, lengths: list[int]) -> tuple[Tensor, Tensor]:
    """Return the piece that each flat index of the whole lies in, and the flat index there."""
    inner, sizes = math.prod(shape[axis + 1 :]), indices.new_tensor(lengths)
    ends = sizes.cumsum(0)
    outer, along = _divided(indices, inner * shape[axis]), _divided(indices, inner) % shape[axis]
    piece = torch.searchsorted(ends, along, right=True)
    return piece, ((outer + 1) * sizes[piece] + along - ends[piece]) * inner + indices % inner


def _divided(indices: Tensor, size: int) -> Tensor:
    return indices.div(size, rounding_mode="floor")
