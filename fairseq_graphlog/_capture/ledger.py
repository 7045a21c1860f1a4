"""Which node's output each live tensor holds, through views and in-place writes."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

from .._graph import Edge, Kind
from .._tape import Tape, TapeNode
from . import compat
from .autograd import AutogradWatch
from .frames import Place
from .inventory import Inventory
from .memory import Memory, Region, Write
from .tensors import describe, strong


class Entry:
    """What was true of a tensor when it was last seen."""

    __slots__ = ("detour", "edge", "memory", "tensor", "version", "writes_known")

    def __init__(
        self, tensor: Callable[[], Tensor | None], edge: Edge, memory: Memory, version: int | None
    ) -> None:
        self.tensor = tensor
        self.edge = edge
        self.memory = memory
        self.version = version
        self.writes_known = len(memory.writes)
        self.detour: Edge | None = None  # a module that handed it back; for its next reader


class Ledger:
    def __init__(self, tape: Tape, autograd: AutogradWatch, inventory: Inventory, nans: bool):
        self.tape = tape
        self.op_count = 0
        self._autograd = autograd
        self._inventory = inventory
        self._nans = nans
        self._entries: dict[int, Entry] = {}
        self._memories: dict[int, Memory] = {}

    def entry(self, tensor: Tensor) -> Entry | None:
        entry = self._entries.get(id(tensor))
        return entry if entry is not None and entry.tensor() is tensor else None  # ids get reused

    def live_entries(self) -> list[Entry]:
        self._entries = {
            key: each for key, each in self._entries.items() if each.tensor() is not None
        }
        return list(self._entries.values())

    def has_changed(self, tensor: Tensor) -> bool:
        entry = self.entry(tensor)
        return entry is not None and entry.version not in (None, compat.version_of(tensor))

    def memory(self, tensor: Tensor) -> Memory | None:
        return self._memory_of(compat.storage_of(tensor))

    def _memory_of(self, storage: Any) -> Memory | None:
        memory = None if storage is None else self._memories.get(storage._cdata)
        return None if memory is None or memory.is_freed else memory

    def add_op(self, op: str, inputs: Iterable[Edge], place: Place, variant: int = 0) -> TapeNode:
        """Append an op's node; it is the tape's last until the next is added."""
        node = TapeNode(op, inputs=list(dict.fromkeys(inputs)), source=place.source())
        node.site = hash((place.site(), op, variant))
        node.block = place.block
        self.op_count += 1
        node.grad_enabled = torch.is_grad_enabled()
        place.call.children.append(len(self.tape.nodes))
        self.tape.nodes.append(node)
        return node

    def add_source(self, tensor: Tensor, kind: Kind, name: str) -> TapeNode:
        """Append the node of a tensor that no op made."""
        node = TapeNode(kind.value, kind, name, tracked=tensor.requires_grad)
        self.tape.nodes.append(node)
        self.bind_outputs([tensor], differentiate=False)
        return node

    def bind_outputs(
        self,
        outputs: Sequence[Tensor],
        written: Sequence[Tensor] = (),
        *,
        differentiate: bool = True,
        versioned: bool = True,
    ) -> None:
        """Make these tensors the outputs of the last node."""
        index = len(self.tape.nodes) - 1
        node = self.tape.nodes[index]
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
            elif memory.origin is edge and node.kind is Kind.OP and node.shapes[slot] is not None:
                node.output_bytes += tensor.numel() * tensor.element_size()
            if self._nans:
                self._autograd.probes.look(tensor, node, "value_level")
            if differentiate and node.grad_enabled and tensor.requires_grad:
                node.tracked = True
                # Asking a written view for its grad_fn would rebuild that too early,
                # which reorders the sums of the backward pass.
                whole = tensor._base if is_written and tensor._base is not None else tensor
                self.claim(whole, edge, made_storage=memory.origin is edge)

    def bind(self, tensor: Tensor, edge: Edge, versioned: bool = True) -> Entry:
        version = compat.version_of(tensor) if versioned else None
        storage = compat.storage_of(tensor)
        memory = self._memory_of(storage)
        if memory is None:
            memory = Memory(storage, edge, version)
            if storage is not None:
                self._memories[storage._cdata] = memory
        hold = strong if self._inventory.is_registered(tensor) else weakref.ref
        entry = self._entries[id(tensor)] = Entry(hold(tensor), edge, memory, version)
        if storage is None and compat.is_transformed(tensor):  # vmap will unwrap it unseen
            self.bind(compat.untransformed(tensor), edge)
        return entry

    def claim(self, tensor: Tensor, edge: Edge, made_storage: bool = False) -> None:
        grad_fn = compat.grad_fn_of(tensor)
        if grad_fn is None:
            return
        self._autograd.claim(grad_fn, tensor.output_nr, edge)
        # An op may return a view of a tensor of its own, where later writes would lead.
        base = tensor._base if made_storage else None
        if base is not None and base.grad_fn is not None:
            self._autograd.claim(base.grad_fn, base.output_nr, edge, watch=False)
