"""Which node's output each live tensor holds, and which storage it lies in."""

from __future__ import annotations

import weakref
from typing import Callable, Sequence

from torch import Tensor, nn

from ..._data.graph import Edge
from ..._data.recording import RecordedNode
from ..compat import private
from ..scopes.inventory import Inventory
from ..tensors import is_parameter, strong
from .storage import Storage


class TrackedTensor:
    """What was true of a tensor when it was last seen."""

    __slots__ = ("edge", "identity_edge", "storage", "tensor", "version", "writes_known")

    def __init__(
        self, tensor: Callable[[], Tensor | None], edge: Edge, storage: Storage, version: int | None
    ) -> None:
        self.tensor = tensor
        self.edge = edge
        self.storage = storage
        self.version = version
        self.writes_known = len(storage.writes)  # those that `edge` accounts for
        # If a module has just returned it unchanged, its next reader reads from that module.
        self.identity_edge: Edge | None = None


class TensorTable:
    """Looks tensors up by identity. It keeps none alive but parameters and buffers."""

    def __init__(self, nodes: Sequence[RecordedNode], inventory: Inventory) -> None:
        self.nodes = nodes
        self._inventory = inventory
        self._tracked: dict[int, TrackedTensor] = {}
        self._storages: dict[int, Storage] = {}  # by address

    def get(self, tensor: Tensor) -> TrackedTensor | None:
        tracked = self._tracked.get(id(tensor))
        return tracked if tracked and tracked.tensor() is tensor else None  # ids get reused

    def bind(self, tensor: Tensor, edge: Edge, versioned: bool = True) -> TrackedTensor:
        """Note that the tensor now holds this output."""
        version = private.version_of(tensor) if versioned else None
        untyped = private.storage_of(tensor)
        if untyped is None:
            storage = Storage(None, edge, version)
        else:
            address = private.address_of(untyped)
            known = self._storages.get(address)
            if known is None or known.is_freed:
                known = self._storages[address] = Storage(untyped, edge, version)
            storage = known
        is_plain = type(tensor) is Tensor
        is_registered = id(tensor) in self._inventory.registered
        hold = strong if is_registered or (not is_plain and is_parameter(tensor)) else weakref.ref
        tracked = self._tracked[id(tensor)] = TrackedTensor(hold(tensor), edge, storage, version)
        may_wrap = untyped is None or not (is_plain or type(tensor) is nn.Parameter)
        if may_wrap and (inner := private.inner_tensor(tensor)) is not tensor:
            self.bind(inner, edge)  # it will be unwrapped unseen
        return tracked

    def forget(self, tensor: Tensor) -> None:
        self._tracked.pop(id(tensor), None)

    def edge_of(self, tensor: Tensor) -> Edge | None:
        tracked = self.get(tensor)
        return None if tracked is None else tracked.identity_edge or tracked.edge

    def storage_of(self, tensor: Tensor) -> Storage | None:
        """Return the tensor's storage, if any tracked tensor has lain in it."""
        untyped = private.storage_of(tensor)
        storage = None if untyped is None else self._storages.get(private.address_of(untyped))
        return None if storage is None or storage.is_freed else storage

    def is_weight(self, tensor: Tensor) -> bool:
        """Tell whether this is a parameter, or shares a parameter's storage."""
        if is_parameter(tensor):
            return True
        storage = self.storage_of(tensor)
        return storage is not None and self.nodes[storage.origin[0]].op == "parameter"

    def has_changed(self, tensor: Tensor) -> bool:
        """Tell whether the tensor was written to since it was last seen."""
        tracked = self.get(tensor)
        return tracked is not None and tracked.version not in (None, private.version_of(tensor))

    def alive(self) -> list[TrackedTensor]:
        """Return the tensors that have not been freed, and forget the others."""
        self._tracked = {k: each for k, each in self._tracked.items() if each.tensor() is not None}
        return list(self._tracked.values())
