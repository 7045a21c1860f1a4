"""Makes each new node the producer of its outputs, and finds a known tensor's producer.

That may be another by the time the tensor is read, after a write in place or a custom Function.
"""

from __future__ import annotations

import abc
from typing import Any, Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._data.graph import Edge, Kind
from ..._data.recording import UNSEEN_DETACH, RecordedNode, Recording, Role
from ..compat import private, wrappers
from ..probe import Probes
from ..scopes.stack import StackFrame
from ..tensors import describe, is_parameter
from .autograd import AutogradWatch
from .indexing import freed_unread_results, indexing_is_hidden
from .table import TensorEntry, TensorTable


class Producers:
    """A node is added in two steps: `add_op`, then `bind_outputs`."""

    def __init__(
        self, recording: Recording, tensors: TensorTable, autograd: AutogradWatch, probes: Probes
    ) -> None:
        self.nodes = recording.nodes
        self.tensors = tensors
        self.op_count = 0
        self._autograd = autograd
        self._probes = probes

    def add_op(
        self, op: str, inputs: Iterable[Edge], place: StackFrame, variant: int = 0
    ) -> RecordedNode:
        """Append an op's node. `variant` tells apart several ops of one expression."""
        node = RecordedNode(op, Kind.OP, "", tuple(dict.fromkeys(inputs)))
        node.site, node.source, node.location = place.op_position(op, variant)
        node.block, node.user_line = place.block, place.user_line
        node.grad_enabled = torch.is_grad_enabled()
        self.op_count += 1
        place.call.children.append(len(self.nodes))
        self.nodes.append(node)
        return node

    def add_cut(self, tensor: Tensor, sources: Iterable[Edge], place: StackFrame) -> Edge:
        """Append the node of a tensor that has got these values without their history."""
        self.add_op(UNSEEN_DETACH, sources, place).role = Role.DETACH
        self.bind_outputs([tensor], differentiate=False)
        return len(self.nodes) - 1, 0

    def add_source(self, tensor: Tensor, kind: Kind, name: str) -> RecordedNode:
        """Append the node of a tensor that no op made."""
        node = RecordedNode("input" if kind is Kind.INPUT else "constant", kind, name)
        node.requires_grad = tensor.requires_grad
        self.nodes.append(node)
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
        index = len(self.nodes) - 1
        node = self.nodes[index]
        describe(node, outputs)
        for number, tensor in enumerate(outputs):
            edge = (index, number)
            entry = self.tensors.bind(tensor, edge, versioned)
            storage = entry.storage
            is_written = written and any(tensor is each for each in written)
            if is_written:
                storage.add_write(edge, tensor)
                storage.version = entry.version
                entry.writes_known += 1
                node.writes = True
            if is_ready:
                self._probes.on_tensor(edge, tensor, storage.origin is not edge)
            if differentiate and node.grad_enabled and tensor.requires_grad:
                node.requires_grad = True
                # Asking a written view for its grad_fn would rebuild that too early,
                # which reorders the sums of the backward pass.
                base = private.base_of(tensor) if is_written else None
                self.link_history(tensor if base is None else base, edge, storage.origin is edge)

    def link_history(self, tensor: Tensor, edge: Edge, made_storage: bool = False) -> None:
        """Link the tensor's `grad_fn` to this output."""
        grad_fn = private.grad_fn_of(tensor)
        if grad_fn is None:
            return
        self._autograd.link(grad_fn, tensor.output_nr, edge)
        # An op may return a view of a tensor of its own, where later writes would lead.
        base = private.base_of(tensor) if made_storage else None
        if base is not None and base.grad_fn is not None:
            self._autograd.link(base.grad_fn, base.output_nr, edge, watch=False)


class TensorReader(abc.ABC):
    """Follows known tensors through writes in place and out of custom autograd Functions."""

    def __init__(self, producers: Producers, autograd: AutogradWatch) -> None:
        self._producers = producers
        self._tensors = producers.tensors
        self._nodes = producers.nodes
        self._autograd = autograd

    @abc.abstractmethod
    def _add_unknown(self, tensor: Tensor, place: StackFrame) -> TensorEntry:
        """Find or add the node of a tensor that is seen for the first time."""

    def read(self, tensor: Tensor, place: StackFrame) -> Edge:
        """Return the output that holds the tensor's present values."""
        entry = self.refresh(tensor, place)
        edge, entry.identity_edge = entry.next_edge, None
        return edge

    def unread(self, tensors: Sequence[Tensor], edges: Sequence[Edge]) -> None:
        """Undo `read` for an op that turned out to do nothing."""
        for tensor, edge in zip(tensors, edges):
            entry = self._tensors.get(tensor)
            if entry is not None and edge != entry.edge:
                entry.identity_edge = edge

    def is_current(self, tensor: Tensor) -> bool:
        """Tell whether `refresh` would add no node for this tensor."""
        entry = self._tensors.get(tensor)
        if entry is None or entry.writes_known < len(entry.storage.writes):
            return False
        node = self._nodes[entry.edge[0]]
        is_linked = node.block is None or node.requires_grad or not tensor.requires_grad
        return is_linked and entry.version in (None, private.version_of(tensor))

    def refresh(self, tensor: Tensor, place: StackFrame) -> TensorEntry:
        """Add nodes, in this place, for whatever happened to the tensor unseen."""
        entry = self._tensors.get(tensor) or self._add_unknown(tensor, place)
        node = self._nodes[entry.edge[0]]
        if node.block is not None and node.block is not place.block and tensor.requires_grad:
            entry = self._leave_function(tensor, entry, place)
        elif not node.requires_grad and node.op == "parameter" and tensor.requires_grad:
            node.requires_grad = True  # it was frozen for the first part of the step
            self._autograd.watch_parameter(tensor, entry.edge[0])
        version = private.version_of(tensor)
        if version != entry.version or entry.writes_known < len(entry.storage.writes):
            entry = self._apply_writes(tensor, entry, version, place)
        return entry

    def autograd_inputs(self, grad_fn: Any, place: StackFrame) -> list[Edge]:
        """Return the recorded outputs that autograd says this function's result was made from."""
        return [
            self.read(each, place) if isinstance(each, Tensor) else each
            for each in self._autograd.sources(grad_fn)
        ]

    def _has_history(self, edges: Iterable[Edge]) -> bool:
        return any(self._nodes[index].requires_grad for index, _ in edges)

    def _apply_writes(
        self, tensor: Tensor, entry: TensorEntry, version: int, place: StackFrame
    ) -> TensorEntry:
        """Account for the writes that reached this tensor through another view, or unseen."""
        storage = entry.storage
        edges = storage.sources(tensor, entry.edge, entry.writes_known)
        expected = (entry.version, storage.version)
        # An optimizer's writes are not recorded, and are no part of the model.
        if None not in expected and version not in expected and not is_parameter(tensor):
            base = private.base_of(tensor)
            grad_fn = private.grad_fn_of(tensor if base is None else base)
            if grad_fn is not None and self._autograd.linked(grad_fn, 0) is None:
                edges += self.autograd_inputs(grad_fn, place)
            guessed = []
            if grad_fn is None and indexing_is_hidden():
                guessed = freed_unread_results(self._tensors, tensor, entry.edge[0])
            node = self._producers.add_op("unseen write", edges + guessed, place)
            node.inferred = bool(guessed)
            self._producers.bind_outputs([tensor], [tensor], differentiate=False)
            if grad_fn is not None:
                self._autograd.link(grad_fn, 0, (len(self._nodes) - 1, 0))
        elif not tensor.requires_grad and self._has_history(set(edges) - {entry.edge}):
            # The write went through an alias that autograd takes for another tensor, as `.data`.
            node = self._nodes[self._producers.add_cut(tensor, edges, place)[0]]
            write = self._nodes[edges[-1][0]]
            node.source, node.location = write.source, write.location
            node.user_line = write.user_line
        elif len(edges) > 1:
            node = self._producers.add_op("updated", edges, place)
            self._producers.bind_outputs([tensor], differentiate=False)
        else:
            if edges[0] != entry.edge:
                entry.edge, entry.identity_edge, entry.lasting_edge = edges[0], None, None
            entry.version, entry.writes_known = version, len(storage.writes)
            return entry
        node.requires_grad, node.grad_enabled = tensor.requires_grad, True
        return self._tensors.get(tensor) or entry

    def _leave_function(self, tensor: Tensor, entry: TensorEntry, place: StackFrame) -> TensorEntry:
        """Note that a custom Function has returned this tensor, and given it a `grad_fn`."""
        node = self._nodes[entry.edge[0]]
        if node.block is None or node.requires_grad:
            return entry
        grad_fn = private.grad_fn_of(tensor)
        if not isinstance(grad_fn, BackwardCFunction):
            return entry
        node.block.differentiable = node.block.grad_enabled = True
        version = private.version_of(tensor)
        entry.version = entry.storage.version = version  # mark_dirty counts as a write
        entry = self._apply_writes(tensor, entry, version, place)
        # A kernel that fills an empty tensor hides its inputs, but autograd knows them.
        inputs, read = self.autograd_inputs(grad_fn, place), self._read_in_block(entry.edge[0])
        hidden = [edge for edge in inputs if edge[0] not in read]
        if hidden and not wrappers.is_wrapper_function(grad_fn):
            kernel = self._producers.add_op(node.block.name, [entry.edge, *hidden], place)
            kernel.role, kernel.uncounted, kernel.grad_enabled = Role.OPAQUE, True, True
            kernel.source, kernel.location = node.block.source, node.block.location
            kernel.user_line, node.block.is_kernel = node.block.user_line, True
            self._producers.bind_outputs([tensor])
            return self._tensors.get(tensor) or entry
        self._nodes[entry.edge[0]].requires_grad = True
        self._producers.link_history(tensor, entry.edge)
        return entry

    def _read_in_block(self, last: int) -> set[int]:
        """Return a node, and what the ops of its Function's call have read up to it."""
        nodes, read = self._nodes, {last}
        for index in range(last, -1, -1):
            if nodes[index].block is nodes[last].block:
                read.update(source for source, _ in nodes[index].inputs)
            elif nodes[index].kind is Kind.OP:
                break
        return read.union(nodes[i].inputs[0][0] for i in read if nodes[i].role is Role.IDENTITY)
