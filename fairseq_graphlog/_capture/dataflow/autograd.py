"""Links autograd's graph to the recording, and watches the gradients that pass through it."""

from __future__ import annotations

import functools
from typing import Any, Iterator, Sequence

from torch import Tensor

from ..._data.graph import Edge
from ..compat import private, saved
from ..compat.compiled import never_compiled
from ..compat.hooks import ParameterHook
from ..probes.probe import Probes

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
    """Hooks sit on autograd's nodes: `Tensor.register_hook` on a view can crash torch."""

    def __init__(self, probes: Probes) -> None:
        self.last_reached: int | None = None  # the node that the backward pass came to last
        self._probes = probes
        self._hooks = probes.context.hooks
        self._watches = probes.context.settings.is_real_step
        # The marks live in the nodes' metadata, since holding a node would keep its
        # saved tensors alive.
        self._key, self._offered = object(), object()

    def stop_watching(self) -> None:
        """Take every hook off autograd's graph, and add no more. Edges are still followed."""
        if self._watches:
            self._watches = False
            self._probes.close()
            recording = self._probes.context.recording
            recording.backward_is_unwatched = True
            recording.note_gap(_UNWATCHED)

    def claim(self, grad_fn: Any, output_nr: int, edge: Edge, watch: bool = True) -> None:
        """Note that this output of an autograd function is that output of a recorded node."""
        marks = grad_fn.metadata.get(self._key)
        if marks is None:
            if watch and self._watches:
                hook = functools.partial(self._on_gradients, edge[0])
                self._hooks.append(grad_fn.register_prehook(hook))
                for function in self._unclaimed(grad_fn):
                    is_idle = type(function).__name__ in _ONLY_RESTRIDE
                    if not is_idle and self._offered not in function.metadata:
                        function.metadata[self._offered] = True
                        self._probes.on_autograd_function(edge[0], function)
            else:
                private.predecessors(grad_fn)
            marks = grad_fn.metadata[self._key] = {}
        marks.setdefault(output_nr, edge)

    def claimed(self, grad_fn: Any, output_nr: int) -> Edge | None:
        marks: dict[int, Edge] | None = grad_fn.metadata.get(self._key)
        return marks.get(output_nr, next(iter(marks.values()))) if marks else None

    def sources(self, grad_fn: Any) -> list[Edge | Tensor]:
        """Follow ops that were not seen back to recorded nodes and to leaf tensors."""
        found: list[Edge | Tensor] = []
        for unseen in self._unclaimed(grad_fn):
            if type(unseen).__name__ in ("IndexBackward0", "IndexPutBackward0"):
                found += saved.saved_indices(unseen)
            for previous, output_nr in unseen.next_functions:
                if previous is None:
                    continue
                if hasattr(previous, "variable"):
                    found.append(previous.variable)
                elif (edge := self.claimed(previous, output_nr)) is not None:
                    found.append(edge)
        return found

    def watch_parameter(self, weight: Tensor, index: int) -> bool:
        """Watch a parameter or a view that stands for one, and tell whether a gradient can come."""
        if not (self._watches and weight.requires_grad):
            return False
        if weight.is_leaf:
            hook = ParameterHook(weight, functools.partial(self._on_weight_gradient, index, weight))
            self._hooks.append(hook)
            hook.attach()
        elif (grad_fn := private.grad_fn_of(weight)) is not None:
            self.claim(grad_fn, weight.output_nr, (index, 0), watch=False)
            pick = functools.partial(self._on_view_gradients, index, weight.output_nr)
            self._hooks.append(grad_fn.register_prehook(pick))
        return True

    def _unclaimed(self, grad_fn: Any) -> Iterator[Any]:
        visited = {grad_fn}
        pending = [grad_fn]
        while pending:
            current = pending.pop()
            yield current
            for previous, _ in private.predecessors(current):
                if previous is None or previous in visited or hasattr(previous, "variable"):
                    continue
                visited.add(previous)
                if self._key not in previous.metadata:
                    pending.append(previous)

    @never_compiled
    def _on_gradients(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        self.last_reached = index
        self._probes.on_gradients(index, gradients)

    @never_compiled
    def _on_view_gradients(self, index: int, slot: int, gradients: Sequence[Tensor | None]) -> None:
        self._probes.on_gradients(index, gradients[slot : slot + 1])

    @never_compiled
    def _on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            with private.disable_torch_function():
                self._probes.on_weight_gradient(index, weight, gradient)
