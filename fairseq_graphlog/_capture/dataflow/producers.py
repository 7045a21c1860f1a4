"""Adds nodes to the recording, and makes each the producer of its output tensors."""

from __future__ import annotations

from typing import Iterable, Sequence

import torch
from torch import Tensor

from ..._data.graph import Edge, Kind
from ..._data.recording import RecordedNode, Recording
from ..compat import private
from ..probe import Probes
from ..scopes.stack import StackFrame
from ..tensors import describe
from .autograd import AutogradWatch
from .storage import Region, Write
from .table import TensorTable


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
        node.block = place.block
        node.grad_enabled = torch.is_grad_enabled()
        self.op_count += 1
        place.call.children.append(len(self.nodes))
        self.nodes.append(node)
        return node

    def add_source(self, tensor: Tensor, kind: Kind, name: str) -> RecordedNode:
        """Append the node of a tensor that no op made."""
        node = RecordedNode(kind.value, kind, name)
        node.tracked = tensor.requires_grad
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
            tracked = self.tensors.bind(tensor, edge, versioned)
            storage = tracked.storage
            is_written = written and any(tensor is each for each in written)
            if is_written:
                storage.writes.append(Write(edge, Region.of(tensor)))
                storage.version = tracked.version
                tracked.writes_known += 1
                node.writes = True
            if is_ready:
                self._probes.on_tensor(edge, tensor, storage.origin is not edge)
            if differentiate and node.grad_enabled and tensor.requires_grad:
                node.tracked = True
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
