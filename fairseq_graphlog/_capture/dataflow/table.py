"""Which node's output each live tensor holds, and which writes to shared storage reach it."""

from __future__ import annotations

import bisect
import weakref
from typing import Any, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..._data.graph import Edge
from ..._data.recording import RecordedNode
from ..compat import private
from ..scopes.inventory import Inventory
from ..tensors import is_parameter

_FEW_WRITES = 16  # up to this many are scanned one by one, and more are indexed


class TensorEntry:
    """What was true of a tensor when it was last seen."""

    __slots__ = (
        "edge",
        "held",
        "identity_edge",
        "lasting_edge",
        "storage",
        "version",
        "writes_known",
    )

    def __init__(self, held: Any, edge: Edge, storage: Storage, version: int | None) -> None:
        self.held = held  # a parameter or a buffer itself, or a weak reference to any other tensor
        self.edge = edge
        self.storage = storage
        self.version = version
        self.writes_known = len(storage.writes)  # those that `edge` accounts for
        # If a module has just returned it unchanged, its next reader reads from that module.
        self.identity_edge: Edge | None = None
        # So do all its readers, if the code now holds it only as that module's result.
        self.lasting_edge: Edge | None = None

    @property
    def next_edge(self) -> Edge:
        """The output that its next reader reads."""
        return self.identity_edge or self.lasting_edge or self.edge


class TensorTable:
    """Looks tensors up by identity. It keeps none alive but parameters and buffers."""

    def __init__(self, nodes: Sequence[RecordedNode], inventory: Inventory) -> None:
        self.nodes = nodes
        self._inventory = inventory
        self._entries: dict[int, TensorEntry] = {}
        self._storages: dict[int, Storage] = {}  # by address

    def get(self, tensor: Tensor) -> TensorEntry | None:
        entry = self._entries.get(id(tensor))  # ids get reused
        return entry if entry and (entry.held is tensor or entry.held() is tensor) else None

    def bind(self, tensor: Tensor, edge: Edge, versioned: bool = True) -> TensorEntry:
        """Note that the tensor now holds this output."""
        version = private.version_of(tensor) if versioned else None
        untyped = private.storage_of(tensor)
        if untyped is None:
            storage = Storage(None, edge, version)
        else:
            address = private.address_of(untyped)
            known = self._storages.get(address)
            if known is None or private.is_freed(known.weak):
                known = self._storages[address] = Storage(untyped, edge, version)
            storage = known
        is_plain = type(tensor) is Tensor
        is_registered = id(tensor) in self._inventory.registered
        is_kept = is_registered or (not is_plain and is_parameter(tensor))
        held = tensor if is_kept else weakref.ref(tensor)
        entry = self._entries[id(tensor)] = TensorEntry(held, edge, storage, version)
        may_wrap = untyped is None or not (is_plain or type(tensor) is nn.Parameter)
        if may_wrap and (inner := private.inner_tensor(tensor)) is not tensor:
            self.bind(inner, edge)  # it will be unwrapped unseen
        return entry

    def forget(self, tensor: Tensor) -> None:
        self._entries.pop(id(tensor), None)

    def edge_of(self, tensor: Tensor) -> Edge | None:
        entry = self.get(tensor)
        return None if entry is None else entry.next_edge

    def storage_of(self, tensor: Tensor) -> Storage | None:
        """Return the tensor's storage, if any known tensor has lain in it."""
        untyped = private.storage_of(tensor)
        storage = None if untyped is None else self._storages.get(private.address_of(untyped))
        return None if storage is None or private.is_freed(storage.weak) else storage

    def is_weight(self, tensor: Tensor) -> bool:
        """Tell whether this is a parameter, or shares a parameter's storage."""
        if is_parameter(tensor):
            return True
        storage = self.storage_of(tensor)
        return storage is not None and self.nodes[storage.origin[0]].op == "parameter"

    def has_changed(self, tensor: Tensor) -> bool:
        """Tell whether the tensor was written to since it was last seen."""
        entry = self.get(tensor)
        return entry is not None and entry.version not in (None, private.version_of(tensor))

    def alive(self) -> list[TensorEntry]:
        """Return the tensors that have not been freed, and forget the others."""
        entries = self._entries.items()
        self._entries = {
            k: x for k, x in entries if isinstance(x.held, Tensor) or x.held() is not None
        }
        return list(self._entries.values())


class GradientTensors:
    """The `.grad` of each parameter that was asked for it, and all that was computed from those."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.is_empty = True

    def __contains__(self, tensor: Tensor) -> bool:
        return self._known.get(id(tensor)) is tensor

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.requires_grad:  # with create_graph, a gradient is part of the model
                self._known[id(tensor)] = tensor
                self.is_empty = False

    def forget(self, tensor: Tensor) -> None:
        self._known.pop(id(tensor), None)

    def are_operands(self, read: Sequence[Tensor], written: Sequence[Tensor]) -> bool:
        """Tell whether an op works on gradients, and autograd does not follow its result."""
        if torch.is_grad_enabled() and any(each.requires_grad for each in read):
            return False
        return any(each in self for each in (*read, *written))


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

    __slots__ = ("_index", "origin", "version", "weak", "writes")

    def __init__(self, storage: Any, origin: Edge, version: int | None) -> None:
        self.weak: Any = None if storage is None else private.weak_storage(storage)
        self.origin = origin
        self.version = version  # after the latest write that was seen
        self.writes: Sequence[Write] = ()  # most storages never need a list
        self._index: _WriteIndex | None = None

    def add_write(self, edge: Edge, tensor: Tensor) -> None:
        writes = self.writes = self.writes if isinstance(self.writes, list) else []
        writes.append(Write(edge, Region.of(tensor)))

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
