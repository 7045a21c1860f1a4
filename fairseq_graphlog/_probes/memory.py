"""The bytes of each op's new outputs, and those that it keeps for the backward pass."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

from torch import Tensor, nn

from .._capture.compat import private
from .._capture.compat.private import CHECKPOINT, CheckpointCaches
from .._capture.ops import PendingOp, exact_names, tensors_in
from .._capture.probe import Context, Probe
from .._capture.scopes.code import local_variables
from .._capture.scopes.stack import StackFrame
from .._capture.tensors import short_name
from .._data.graph import Edge, Kind
from .._data.metrics import KEPT_BYTES, OUTPUT_BYTES
from .._data.recording import RecordedNode

_SAVE_THEIR_RESULT = exact_names(
    "relu relu_ sigmoid_ tanh_ exp_ sqrt_ rsqrt_ elu elu_ leaky_relu leaky_relu_"
)


class OutputSizes(Probe):
    """Counts the bytes of each output. A view, or a write in place, counts 0."""

    metrics = (OUTPUT_BYTES,)

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if not is_view and node.kind is Kind.OP and node.shapes[edge[1]] is not None:
            earlier = node.metrics.get(OUTPUT_BYTES.name, 0)
            node.metrics[OUTPUT_BYTES.name] = earlier + tensor.numel() * tensor.element_size()


class KeptBytes(Probe):
    """Counts each storage once, under the first op that saves it, and leaves weights out."""

    metrics = (KEPT_BYTES,)
    needs_real_step = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counted: dict[int, Any] = {}  # a weak reference to each storage, by its address
        self._is_packed = False  # the last op's saved tensors went into some hook's keeping
        self._saw_autograd = False
        self._caches = CheckpointCaches()

    def on_saved(self, index: int, saved: Sequence[Any]) -> None:
        self._saw_autograd = True
        if saved:
            tensors = tensors_in(saved)
            self._is_packed |= len(tensors) < len(saved)
            self._count(self.context.recording.nodes[index], tensors)

    def on_op(self, node: RecordedNode, pending: PendingOp, *_: Any) -> None:
        if pending.written and node.requires_grad:
            self._count(node, _saved_by_write(pending))
        # A checkpoint that is not reentrant keeps its arguments where autograd does not show them.
        frame: StackFrame | None = pending.place if self._is_packed else None
        self._is_packed, outermost = False, None
        while frame is not None:
            outermost = frame if frame.code.code is CHECKPOINT else outermost
            frame = frame.parent
        if outermost is not None:
            self._count(node, tensors_in(local_variables(outermost.frame).get("args", ()), 0))
        if private.has_dispatch_mode():
            self._count(node, self._caches.new_tensors())

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        if not self._saw_autograd:
            self.metrics = ()  # type: ignore[assignment]

    def _count(self, node: RecordedNode, tensors: Iterable[Tensor]) -> None:
        for whole in tensors:
            tensor = private.local_part(whole)
            storage = private.storage_of(tensor)
            if storage is None or short_name(tensor.device) != node.device:  # it was offloaded
                continue
            key = private.address_of(storage)
            if key in self._counted and not private.is_freed(self._counted[key]):
                continue
            self._counted[key] = private.weak_storage(storage)
            if not self.context.tensors.is_weight(whole):
                earlier = node.metrics.get(KEPT_BYTES.name, 0)
                node.metrics[KEPT_BYTES.name] = earlier + storage.nbytes()


def _saved_by_write(pending: PendingOp) -> list[Tensor]:
    """Return what a write to a view is known to save. Autograd hides that."""
    if private.base_of(pending.written[0]) is None:
        return []
    if pending.op.name in _SAVE_THEIR_RESULT:
        return pending.written
    return [each for each in pending.tensors if not each.is_floating_point()]  # masks and indices
