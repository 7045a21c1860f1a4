"""Storage that several tensors share, and whether a write to one reaches another."""

from __future__ import annotations

import bisect
from typing import Any, NamedTuple, Sequence

from torch import Tensor

from ..._data.graph import Edge
from ..compat import private

_FEW_WRITES = 16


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
        """Tell whether they may share a byte. Slices along any one dimension are told apart."""
        for period in {0, *(stride for stride, _ in self.steps + other.steps if stride > 1)}:
            (start, end), (other_start, other_end) = self.span(period), other.span(period)
            wraps = period and max(end, other_end) >= period
            if not wraps and (end < other_start or other_end < start):
                return False
        return True

    def covers(self, other: Region) -> bool:
        """Tell whether each byte of the other region is surely one of this region's."""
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


class _WriteIndex:
    """Finds the writes that may reach a region, so that filling N rows does not cost N squared."""

    def __init__(self) -> None:
        self._latest: dict[Region | None, int] = {}  # it hides the earlier writes to that region
        # By the period in which regions are narrowest and their width there: where each begins.
        self._starts: dict[tuple[int, int], list[tuple[int, Region]]] = {}
        self._count = 0

    def near(self, region: Region, writes: Sequence[Write]) -> list[int]:
        """Return the positions in `writes` of those that may overlap the region, in order."""
        for number in range(self._count, len(writes)):
            self._add(writes[number].region, number)
        self._count = len(writes)
        found = [self._latest[None]] if None in self._latest else []
        for (period, width), starts in self._starts.items():
            first, last = region.span(period)
            if not period or last < period:
                low = bisect.bisect_left(starts, (first - width,))
                starts = starts[low : bisect.bisect_left(starts, (last + 1,))]
            found += [self._latest[each] for _, each in starts]
        return sorted(found)

    def _add(self, region: Region | None, number: int) -> None:
        if region is not None and region not in self._latest:
            shares = {0: 1.0}
            for stride, _ in region.steps:
                first, last = region.span(stride)
                if last < stride:
                    shares[stride] = (last - first + 1) / stride
            period = min(shares, key=shares.__getitem__)
            first, last = region.span(period)
            bisect.insort(self._starts.setdefault((period, last - first), []), (first, region))
        self._latest[region] = number


class Storage:
    """One storage: the value that it began with, and the in-place writes since."""

    __slots__ = ("_index", "_storage", "origin", "version", "writes")

    def __init__(self, storage: Any, origin: Edge, version: int | None) -> None:
        self._storage: Any = None if storage is None else private.weak_storage(storage)
        self.origin = origin
        self.version = version  # after the latest write that was seen
        self.writes: list[Write] = []
        self._index: _WriteIndex | None = None

    @property
    def is_freed(self) -> bool:
        """Tell whether another storage may have its address by now."""
        return private.is_freed(self._storage)

    def sources(self, tensor: Tensor, last: Edge, writes_known: int) -> list[Edge]:
        """Return what the tensor's values now come from, given that they were `last`."""
        region = Region.of(tensor)
        edges = [last]
        if region is None or len(self.writes) - writes_known <= _FEW_WRITES:
            later = self.writes[writes_known:]
        else:
            self._index = self._index or _WriteIndex()
            near = self._index.near(region, self.writes)
            later = [self.writes[number] for number in near if number >= writes_known]
        for edge, written in later:
            if region is None or written is None:
                edges.append(edge)
            elif written.covers(region):
                edges = [edge]
            elif written.overlaps(region):
                edges.append(edge)
        return edges
