"""Links autograd's graph to the tape, and watches the gradients that pass through it."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator, Sequence

from torch import Tensor

from .._graph import Edge
from .._tape import BackwardStep, Level, Tape, TapeNode
from . import compat
from .levels import Probes


class AutogradWatch:
    """Hooks sit on autograd's nodes: `Tensor.register_hook` on a view can crash torch."""

    def __init__(self, tape: Tape, gradients: bool, nans: bool) -> None:
        self.probes = Probes(exact=nans)
        self.last_reached: int | None = None
        self._tape = tape
        self._gradients = gradients
        self._nans = nans
        # The marks live in the nodes' metadata, since holding a node would keep its
        # saved tensors alive.
        self._key = object()
        self._handles: list[Any] = []
        self._had_no_hooks: list[Tensor] = []

    def claim(self, grad_fn: Any, output_nr: int, edge: Edge, watch: bool = True) -> None:
        """Note that this output of an autograd node is that output of a tape node."""
        marks = grad_fn.metadata.get(self._key)
        if marks is None:
            if watch and self._nans:
                self._watch_steps(grad_fn, edge[0])
            marks = grad_fn.metadata[self._key] = {}
            if watch and self._gradients:
                hook = functools.partial(self._on_gradients, edge[0])
                self._handles.append(grad_fn.register_prehook(hook))
        marks.setdefault(output_nr, edge)

    def claimed(self, grad_fn: Any, output_nr: int) -> Edge | None:
        marks: dict[int, Edge] | None = grad_fn.metadata.get(self._key)
        return marks.get(output_nr, next(iter(marks.values()))) if marks else None

    def sources(self, grad_fn: Any) -> list[Edge | Tensor]:
        """Follow ops that were not seen back to recorded nodes and to leaf tensors."""
        found: list[Edge | Tensor] = []
        for unseen in self._unclaimed(grad_fn):
            if type(unseen).__name__ in ("IndexBackward0", "IndexPutBackward0"):
                found += _saved_indices(unseen)
            for previous, output_nr in unseen.next_functions:
                if previous is None:
                    continue
                if hasattr(previous, "variable"):
                    found.append(previous.variable)
                elif (edge := self.claimed(previous, output_nr)) is not None:
                    found.append(edge)
        return found

    def watch_parameter(self, parameter: Tensor, node: TapeNode) -> None:
        if self._gradients and parameter.requires_grad and parameter.is_leaf:
            if parameter._backward_hooks is None:
                self._had_no_hooks.append(parameter)
            hook = functools.partial(self._on_gradient, node)
            self._handles.append(parameter.register_hook(hook))  # type: ignore[no-untyped-call]

    def remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        while self._had_no_hooks:
            parameter = self._had_no_hooks.pop()
            if not parameter._backward_hooks:
                parameter._backward_hooks = None

    def _unclaimed(self, grad_fn: Any) -> Iterator[Any]:
        visited = {grad_fn}
        pending = [grad_fn]
        while pending:
            current = pending.pop()
            yield current
            for previous, _ in current.next_functions:
                if previous is None or previous in visited or hasattr(previous, "variable"):
                    continue
                visited.add(previous)
                if self._key not in previous.metadata:
                    pending.append(previous)

    def _watch_steps(self, grad_fn: Any, index: int) -> None:
        for step in self._unclaimed(grad_fn):
            self._handles.append(step.register_hook(functools.partial(self._on_step, index)))

    def _on_gradients(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        self.last_reached = index
        for gradient in gradients:
            self._on_gradient(self._tape.nodes[index], gradient)

    def _on_gradient(self, node: TapeNode, gradient: Tensor | None) -> None:
        if gradient is not None and (self._nans or node.gradient_level is not Level.FINITE):
            with compat.unobserved():
                self.probes.look(gradient, node, "gradient_level")

    def _on_step(
        self, index: int, produced: Sequence[Tensor | None], received: Sequence[Tensor | None]
    ) -> None:
        step = BackwardStep(index)
        self._tape.backward_steps.append(step)
        with compat.unobserved():
            for attribute, gradients in (("produced", produced), ("received", received)):
                for gradient in gradients:
                    if gradient is not None:
                        self.probes.look(gradient, step, attribute)


def _saved_indices(grad_fn: Any) -> list[Tensor]:
    """Return the index tensors of `x[i]`, which older torch hides from the mode."""
    indices = []

    def pack(index: Tensor) -> Tensor:
        indices.append(index)
        return index

    # Unpacking could make a checkpoint recompute. Packing refuses what is already packed.
    with contextlib.suppress(RuntimeError):
        for saved in grad_fn._raw_saved_indices:
            with contextlib.suppress(RuntimeError):
                saved.register_hooks(pack, lambda index: index)
    return indices
