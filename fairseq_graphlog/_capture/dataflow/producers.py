"""Which node's output each live tensor holds, through views and in-place writes."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..._data.graph import Edge, Kind
from ..._data.recording import RecordedNode, Recording
from ..compat import private
from ..probes.probe import Probes
from ..scopes.inventory import Inventory
from ..scopes.stack import StackFrame
from ..tensors import describe, is_parameter, strong
from .autograd import AutogradWatch
from .storage import Region, Storage, Write


class Entry:
    """What was true of a tensor when it was last seen."""

    __slots__ = ("edge", "identity_edge", "memory", "tensor", "version", "writes_known")

    def __init__(
        self, tensor: Callable[[], Tensor | None], edge: Edge, memory: Storage, version: int | None
    ) -> None:
        self.tensor = tensor
        self.edge = edge
        self.memory = memory
        self.version = version
        self.writes_known = len(memory.writes)
        self.identity_edge: Edge | None = None  # a module that handed it back; for its next reader


class Producers:
    """Adds the nodes, and knows which of them produced each live tensor."""

    def __init__(
        self, recording: Recording, autograd: AutogradWatch, inventory: Inventory, probes: Probes
    ) -> None:
        self.recording = recording
        self.op_count = 0
        self._autograd = autograd
        self._inventory = inventory
        self._probes = probes
        self._entries: dict[int, Entry] = {}
        self._memories: dict[int, Storage] = {}

    def entry(self, tensor: Tensor) -> Entry | None:
        entry = self._entries.get(id(tensor))
        return entry if entry is not None and entry.tensor() is tensor else None  # ids get reused

    def forget(self, tensor: Tensor) -> None:
        self._entries.pop(id(tensor), None)

    def edge_of(self, tensor: Tensor) -> Edge | None:
        entry = self.entry(tensor)
        return None if entry is None else entry.identity_edge or entry.edge

    def is_weight(self, tensor: Tensor) -> bool:
        """Tell whether this is a parameter, or shares a parameter's storage."""
        memory = None if is_parameter(tensor) else self.memory(tensor)
        if memory is None:
            return is_parameter(tensor)
        return self.recording.nodes[memory.origin[0]].op == "parameter"

    def live_entries(self) -> list[Entry]:
        self._entries = {
            key: each for key, each in self._entries.items() if each.tensor() is not None
        }
        return list(self._entries.values())

    def has_changed(self, tensor: Tensor) -> bool:
        entry = self.entry(tensor)
        return entry is not None and entry.version not in (None, private.version_of(tensor))

    def memory(self, tensor: Tensor) -> Storage | None:
        return self._memory_of(private.storage_of(tensor))

    def _memory_of(self, storage: Any) -> Storage | None:
        memory = None if storage is None else self._memories.get(private.address_of(storage))
        return None if memory is None or memory.is_freed else memory

    def add_op(
        self, op: str, inputs: Iterable[Edge], place: StackFrame, variant: int = 0
    ) -> RecordedNode:
        """Append an op's node; it is the recording's last until the next is added."""
        node = RecordedNode(op, inputs=tuple(dict.fromkeys(inputs)))
        node.source, node.location = place.source()
        node.site = place.op_site(op, variant)
        node.block = place.block
        self.op_count += 1
        node.grad_enabled = torch.is_grad_enabled()
        place.call.children.append(len(self.recording.nodes))
        self.recording.nodes.append(node)
        return node

    def add_source(self, tensor: Tensor, kind: Kind, name: str) -> RecordedNode:
        """Append the node of a tensor that no op made."""
        node = RecordedNode(kind.value, kind, name, tracked=tensor.requires_grad)
        self.recording.nodes.append(node)
        self.bind_outputs([tensor], differentiate=False)
        return node

    def bind_outputs(
        self,
        outputs: Sequence[Tensor],
        written: Sequence[Tensor] = (),
        *,
        differentiate: bool = True,
        versioned: bool = True,
        is_ready: bool = True,
    ) -> None:
        """Make these tensors the outputs of the last node. A collective's may not be ready."""
        index = len(self.recording.nodes) - 1
        node = self.recording.nodes[index]
        describe(node, outputs)
        for slot, tensor in enumerate(outputs):
            edge = (index, slot)
            entry = self.bind(tensor, edge, versioned)
            memory = entry.memory
            is_written = written and any(tensor is each for each in written)
            if is_written:
                memory.writes.append(Write(edge, Region.of(tensor)))
                memory.version = entry.version
                entry.writes_known += 1
                node.writes = True
            if is_ready:
                self._probes.on_tensor(edge, tensor, memory.origin is not edge)
            if differentiate and node.grad_enabled and tensor.requires_grad:
                node.tracked = True
                # Asking a written view for its grad_fn would rebuild that too early,
                # which reorders the sums of the backward pass.
                base = private.base_of(tensor) if is_written else None
                self.claim(
                    tensor if base is None else base, edge, made_storage=memory.origin is edge
                )

    def bind(self, tensor: Tensor, edge: Edge, versioned: bool = True) -> Entry:
        version = private.version_of(tensor) if versioned else None
        storage = private.storage_of(tensor)
        memory = self._memory_of(storage)
        if memory is None:
            memory = Storage(storage, edge, version)
            if storage is not None:
                self._memories[private.address_of(storage)] = memory
        hold = strong if self._inventory.is_registered(tensor) else weakref.ref
        entry = self._entries[id(tensor)] = Entry(hold(tensor), edge, memory, version)
        is_wrapper = storage is None or type(tensor) is not Tensor
        if is_wrapper and (inner := private.inner_tensor(tensor)) is not tensor:
            self.bind(inner, edge)  # it will be unwrapped unseen
        return entry

    def claim(self, tensor: Tensor, edge: Edge, made_storage: bool = False) -> None:
        grad_fn = private.grad_fn_of(tensor)
        if grad_fn is None:
            return
        self._autograd.claim(grad_fn, tensor.output_nr, edge)
        # An op may return a view of a tensor of its own, where later writes would lead.
        base = private.base_of(tensor) if made_storage else None
        if base is not None and base.grad_fn is not None:
            self._autograd.claim(base.grad_fn, base.output_nr, edge, watch=False)
