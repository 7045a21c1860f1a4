"""Storage that several tensors share, and whether a write to one reaches another."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .._graph import Edge
from . import compat


def _storages_keep_their_object() -> bool:
    tensor = torch.empty(0, device="cpu")
    return weakref.ref(compat.storage_of(tensor))() is not None


_CAN_REFER_WEAKLY = _storages_keep_their_object()


class Region(NamedTuple):
    """The bytes of a storage that a tensor covers."""

    start: int
    steps: tuple[tuple[int, int], ...]  # (stride, count); the last is one element's bytes

    @staticmethod
    def of(tensor: Tensor) -> Region | None:
        try:
            width = tensor.element_size()
            steps = [(stride * width, size) for stride, size in zip(tensor.stride(), tensor.shape)]
            return Region(int(tensor.storage_offset()) * width, (*steps, (1, width)))
        except RuntimeError:  # sparse and nested tensors have no strides
            return None

    def span(self, period: int = 0) -> tuple[int, int]:
        """Return the first and last byte, counted within rows of `period` bytes if given."""
        start = self.start % period if period else self.start
        steps = [(s, n) for s, n in self.steps if not period or s % period]
        return start, start + sum(stride * (count - 1) for stride, count in steps)

    def overlaps(self, other: Region) -> bool:
        """Err on the side of True; slices along any one dimension are told apart."""
        for period in {0, *(stride for stride, _ in self.steps + other.steps if stride > 1)}:
            (start, end), (other_start, other_end) = self.span(period), other.span(period)
            wraps = period and max(end, other_end) >= period
            if not wraps and (end < other_start or other_end < start):
                return False
        return True

    def covers(self, other: Region) -> bool:
        filled = 1
        for stride, count in sorted(self.steps):
            if count > 1 and stride != filled:
                return self == other
            filled *= count
        start, end = other.span()
        return self.start <= start and end < self.start + filled


class Write(NamedTuple):
    edge: Edge
    region: Region | None


class Memory:
    """One storage: the value that it began with, and the in-place writes since."""

    __slots__ = ("_storage", "origin", "version", "writes")

    def __init__(self, storage: Any, origin: Edge, version: int | None) -> None:
        # StorageWeakRef frees the data as usual, but stops the address from being reused.
        refer: Any = weakref.ref if _CAN_REFER_WEAKLY else StorageWeakRef
        self._storage: Any = None if storage is None else refer(storage)
        self.origin = origin
        self.version = version  # after the latest write that was seen
        self.writes: list[Write] = []

    @property
    def is_freed(self) -> bool:
        """Tell whether another storage may have its address by now."""
        return _CAN_REFER_WEAKLY and self._storage() is None

    def sources(self, tensor: Tensor, last: Edge, writes_known: int) -> list[Edge]:
        """Return what the tensor's values now come from, given that they were `last`."""
        region = Region.of(tensor)
        edges = [last]
        for edge, written in self.writes[writes_known:]:
            if region is None or written is None:
                edges.append(edge)
            elif written.covers(region):
                edges = [edge]
            elif written.overlaps(region):
                edges.append(edge)
        return edges
