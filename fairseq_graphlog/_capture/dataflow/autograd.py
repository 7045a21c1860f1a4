"""Links autograd's graph to the recording, and watches the gradients that pass through it."""

from __future__ import annotations

import functools
from typing import Any, Optional, Sequence

from torch import Tensor

from ..._data.graph import Edge
from ..compat import compiled, private
from ..compat.compiled import never_compiled
from ..compat.hooks import hook_gradient
from ..probe import BackwardFunction, Probes

_Gradients = Sequence[Optional[Tensor]]

# These take no time, save nothing and change no value. So no probe is told of them.
_ONLY_RESTRIDE = frozenset(
    f"{name}Backward{form}"
    for name in ("T", "Transpose", "Permute", "Unsqueeze", "Squeeze", "Alias", "Clone")
    for form in "012"
)
_UNWATCHED = (
    "Under compiled autograd, the backward pass and the gradients are not measured or checked."
)


class AutogradWatch:
    """Knows which recorded output each `grad_fn` differentiates, and hooks it for the probes.

    The hooks sit on autograd's functions, since `Tensor.register_hook` on a view can crash torch.
    """

    def __init__(self, probes: Probes) -> None:
        self.last_reached: int | None = None  # the node that the backward pass came to last
        self._probes = probes
        self._undo = probes.context.undo
        self._watches = probes.context.step.is_training
        # Keys into the functions' own metadata: holding a function would keep its tensors alive.
        self._edges, self._is_hooked = object(), object()

    def stop_if_compiled(self) -> None:
        """Take every hook off autograd's graph if compiled autograd is on, and add no more."""
        if self._watches and compiled.compiles_backward():
            self._watches = False
            self._undo.close()
            recording = self._probes.context.recording
            recording.backward_is_unwatched = True
            recording.note_gap(_UNWATCHED)

    def link(self, grad_fn: Any, output_nr: int, edge: Edge, watch: bool = True) -> None:
        """Note that this output of an autograd function is that output of a recorded node."""
        metadata = grad_fn.metadata
        if self._edges in metadata:
            metadata[self._edges].setdefault(output_nr, edge)
            return
        if watch and self._watches:
            for function in self._unlinked(grad_fn):
                self._hook(function, edge[0], is_first=function is grad_fn)
        else:
            private.predecessors(grad_fn)
        metadata[self._edges] = {output_nr: edge}

    def linked(self, grad_fn: Any, output_nr: int) -> Edge | None:
        edges: dict[int, Edge] | None = grad_fn.metadata.get(self._edges)
        return edges.get(output_nr, next(iter(edges.values()))) if edges else None

    def sources(self, grad_fn: Any) -> list[Edge | Tensor]:
        """Follow ops that were not seen back to recorded nodes and to leaf tensors."""
        found: list[Edge | Tensor] = []
        indices: list[Tensor] = []  # they come last, as among the arguments
        for unseen in self._unlinked(grad_fn):
            if type(unseen).__name__ in ("IndexBackward0", "IndexPutBackward0"):
                indices += private.saved_indices(unseen)
            for previous, output_nr in unseen.next_functions:
                if previous is None:
                    continue
                if hasattr(previous, "variable"):
                    found.append(previous.variable)
                elif (edge := self.linked(previous, output_nr)) is not None:
                    found.append(edge)
        return [*found, *indices]

    def watch_parameter(self, weight: Tensor, index: int) -> bool:
        """Watch a parameter or a view that stands for one, and tell whether a gradient can come."""
        if not (self._watches and weight.requires_grad):
            return False
        if weight.is_leaf:
            hook = functools.partial(self._on_weight_gradient, index, weight)
            hook_gradient(weight, hook, self._undo)
        elif (grad_fn := private.grad_fn_of(weight)) is not None:
            self.link(grad_fn, weight.output_nr, (index, 0), watch=False)
            pick = functools.partial(self._on_view_gradients, index, weight.output_nr)
            self._undo.add(grad_fn.register_prehook(pick).remove)
        return True

    def _unlinked(self, grad_fn: Any) -> list[Any]:
        """Return a function, and those before it up to any that a node already stands for."""
        found, visited, pending = [], {grad_fn}, [grad_fn]
        while pending:  # not `reachable`: the order of a node's inputs depends on this one
            found.append(current := pending.pop())
            for previous, _ in private.predecessors(current):
                if previous is None or previous in visited or hasattr(previous, "variable"):
                    continue
                visited.add(previous)
                if self._edges not in previous.metadata:
                    pending.append(previous)
        return found

    def _hook(self, function: Any, index: int, is_first: bool) -> None:
        """Hook one of a node's functions. The first to run gets the gradients of its outputs."""
        name = type(function).__name__
        if name in _ONLY_RESTRIDE or self._is_hooked in function.metadata:
            if is_first:
                hook = functools.partial(self._before_function, index, None)
                self._undo.add(function.register_prehook(hook).remove)
            return
        function.metadata[self._is_hooked] = True
        described = BackwardFunction(index, name)
        before = functools.partial(self._before_function, index if is_first else None, described)
        after = functools.partial(self._after_function, described)
        self._undo.add(function.register_prehook(before).remove)
        self._undo.add(function.register_hook(after).remove)
        may_unpack = self._probes.context.recording.nodes[index].may_unpack
        self._probes.on_saved(index, private.saved_by(function, may_unpack))

    @never_compiled
    def _before_function(
        self, index: int | None, function: BackwardFunction | None, gradients: _Gradients
    ) -> None:
        if index is not None:
            self.last_reached = index
            self._probes.on_gradients(index, gradients)
        if function is not None:
            self._probes.before_backward_function(function)

    @never_compiled
    def _after_function(
        self, function: BackwardFunction, produced: _Gradients, received: _Gradients
    ) -> None:
        self._probes.after_backward_function(function, produced, received)

    @never_compiled
    def _on_view_gradients(self, index: int, output_nr: int, gradients: _Gradients) -> None:
        self._probes.on_gradients(index, gradients[output_nr : output_nr + 1])

    @never_compiled
    def _on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            with private.disable_torch_function():
                self._probes.on_weight_gradient(index, weight, gradient)
