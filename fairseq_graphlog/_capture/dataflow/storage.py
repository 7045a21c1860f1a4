"""Storage that several tensors share, and whether a write to one reaches another."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ..._data.graph import Edge
from ..compat import private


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
    """An op's write in place."""

    edge: Edge
    region: Region | None


class Storage:
    """One storage: the value that it began with, and the in-place writes since."""

    __slots__ = ("_storage", "origin", "version", "writes")

    def __init__(self, storage: Any, origin: Edge, version: int | None) -> None:
        self._storage: Any = None if storage is None else private.weak_storage(storage)
        self.origin = origin
        self.version = version  # after the latest write that was seen
        self.writes: list[Write] = []

    @property
    def is_freed(self) -> bool:
        """Tell whether another storage may have its address by now."""
        return private.is_freed(self._storage)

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
