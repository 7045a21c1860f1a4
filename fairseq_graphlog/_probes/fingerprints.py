"""Salted hashes of a batch's examples. They need no wait for a device, and padding changes none."""

from __future__ import annotations

import functools
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._capture.compat import private
from .._capture.containers import find_tensors
from .bounds import real_values
from .summaries import has_happened, to_host

_MAX_TOKENS = 8192  # of an example. Of anything longer, and of floats, a sample is hashed
_SAMPLE, _SMALL, _STRIDE = 512, 1024, 61  # one stride for all sizes, so that padding moves nothing
_MAX_VALUES = 1 << 22  # of a batch
_MAX_TENSORS, _MAX_ITEMS = 4, 200
_MAX_IDS = 3  # a user and an item, or a triple of a knowledge graph
_SPARSE = 0.1  # of MovieLens-100K's ratings, 6% are given; of MNIST's pixels, 19% are not 0


class Snapshot(NamedTuple):
    """A few values of each example, on their way to the host."""

    parts: list[Tensor]
    events: list[Any]
    size: int  # of all the parts
    is_whole: bool  # all the batch's tensors have a row for each example, unlike a graph's

    @property
    def has_arrived(self) -> bool:
        return all(map(has_happened, self.events))


def snapshot(batch: object) -> Snapshot | None:
    """Return None if the batch has no values that can be read without a wait."""
    with private.disable_torch_function(), private.disable_torch_dispatch():
        found = [real_values(each) for _, each in find_tensors(batch, _MAX_ITEMS)]
        tensors = [
            x for x in found if x is not None and x.dim() and x.numel() and not x.is_quantized
        ]
        if not tensors or not all(x.is_cpu or x.is_cuda for x in tensors):
            return None
        size = len(max(tensors, key=Tensor.numel))
        rows = [each for each in tensors if len(each) == size]
        samples = [_sample(each) for each in rows[:_MAX_TENSORS]]
        if (values := sum(map(Tensor.numel, samples))) > _MAX_VALUES:
            return None
        sent = [to_host(x) if x.is_cuda else (x.clone(), None) for x in samples]
    is_whole = len(rows) == len(tensors) and all(each is not None for each in found)
    return Snapshot([x for x, _ in sent], [x for _, x in sent if x is not None], values, is_whole)


def may_be_users(batch: Snapshot) -> bool:
    """Tell ids and sparse rows, as of a recommender, whose labels alone may be held out."""
    with private.disable_torch_function(), private.disable_torch_dispatch():
        return all(
            (x.shape[1] <= _MAX_IDS and not x.is_floating_point())
            or int(x.count_nonzero()) < _SPARSE * x.numel()
            for x in batch.parts
        )


def _sample(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(len(tensor), -1)
    if rows.is_floating_point() or rows.shape[1] > _MAX_TOKENS:
        return rows[:, :: _STRIDE if rows.shape[1] > _SMALL else 1][:, :_SAMPLE].float()
    return rows.long()


class Hasher:
    """Two hashers give the same fingerprints only if they have the same `salt`."""

    def __init__(self, salt: str | None = None) -> None:
        self._salt = salt
        self._pads: dict[int, int] = {}  # for each of a batch's tensors

    @functools.cached_property
    def _factors(self) -> Tensor:
        draw = random.Random(self._salt).getrandbits
        return torch.tensor([draw(63) | 1 for _ in range(_MAX_TOKENS)], device="cpu")

    def of_examples(self, batch: Snapshot) -> list[int]:
        """Return a number of 64 bits for each example. It waits unless the batch has arrived."""
        for each in batch.events:
            each.synchronize()
        with private.disable_torch_function(), private.disable_torch_dispatch():
            total = self._of_rows(0, batch.parts[0])
            for number, part in enumerate(batch.parts[1:], 1):
                total = total * self._factors[-1] + self._of_rows(number, part)
            return list(map(int, total.tolist()))

    def _of_rows(self, number: int, rows: Tensor) -> Tensor:
        """Padding becomes 0, which adds nothing. Positions count from the first other token."""
        width = rows.shape[1]
        if rows.is_floating_point():
            return (rows.contiguous().view(torch.int32) * self._factors[:width]).sum(1)
        if number not in self._pads:  # to hide a wrong token does no harm, if it is always the same
            self._pads[number] = _likely_padding(rows) if width > 1 else 0
        is_kept = (rows > 1) & (rows != self._pads[number])
        is_past_start = is_kept.cummax(1).values
        return (rows * is_kept * self._factors[is_past_start.cumsum(1) - 1]).sum(1)


def _likely_padding(rows: Tensor) -> int:
    """Return the token that is most often repeated at an end, or else that most rows end in."""
    ends, beside = rows[:, [0, -1]], rows[:, [1, -2]]
    repeated = ends[ends == beside]
    return int((repeated if len(repeated) else rows[:, -1]).mode().values)
