"""Tells the ops that apply a weight from those that only look at it, to log or to average it.

The model's *work* is all that leads to a result, or to an activation. An *activation* is computed
from the batch, or from noise. A norm, a `state_dict()` or a moving average leads to neither.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, Iterable, Sequence

from .graph import Kind
from .recording import RecordedNode, Recording, Role
from .walk import parameters_of, upstream_of


class Work:
    """Answers for one recording, and walks it only when first asked."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._nodes = recording.nodes

    def is_in_doubt(self, weight: int) -> bool:
        """Tell whether this is a trainable weight that got no gradient. No other needs a walk."""
        node = self._nodes[weight]
        return node.tracked and node.gradient is None and self._recording.is_whole_step

    def readers_of(self, weight: int) -> list[int]:
        """Return the ops through which a weight takes part in the model's work."""
        readers = self._recording.readers[weight]
        if not (readers and self.is_in_doubt(weight)):
            return list(readers)
        if direct := [each for each in readers if each in self._direct]:
            return direct
        # Being averaged into a teacher's weights is no use of a layer that was skipped.
        was_called = self._nodes[weight].module in self.called_modules
        return [each for each in readers if was_called and each in self._indirect]

    def is_applied_without_grad(self, weight: int) -> bool:
        """Tell whether a weight was written to, and met the batch only with autograd off."""
        is_rewritten = self._direct.isdisjoint(self._recording.readers[weight])
        return is_rewritten and weight not in self._applied_with_grad

    @property
    def called_modules(self) -> set[str]:
        """The modules whose `forward` ran."""
        return self._forward[1]

    @functools.cached_property
    def _direct(self) -> set[int]:
        """The work, without what only reaches it by being copied into another weight."""
        nodes, stores = self._nodes, _stores(self._nodes) - self._activations
        found = self._upstream(self._ends, lambda i: i not in stores)
        # What `forward` makes of weights alone is work too, unless it only sums them up.
        tracked = (index for index in self._forward[0] - stores if nodes[index].tracked)
        ends = (i for i in tracked if not self._recording.readers[i] or _is_layer(nodes, i))
        return found | self._upstream(ends, lambda i: not self._is_summary(i))

    @functools.cached_property
    def _indirect(self) -> set[int]:
        return upstream_of(self._nodes, self._ends)

    @functools.cached_property
    def _applied_with_grad(self) -> set[int]:
        ops = (self._nodes[each] for each in self._activations)
        operands = (i for op in ops if op.grad_enabled or op.block for i, _ in op.inputs)
        return self._upstream(operands, lambda i: i not in self._activations)

    @functools.cached_property
    def _ends(self) -> list[int]:
        return [*self._results, *self._activations]

    @functools.cached_property
    def _results(self) -> list[int]:
        return [index for index, node in enumerate(self._nodes) if node.kind is Kind.OUTPUT]

    @functools.cached_property
    def _activations(self) -> set[int]:
        # Any tensor from outside is drawn as an input, a moving average too.
        fed = upstream_of(self._nodes, [*self._results, *self._forward[0]])
        found: set[int] = set()
        carriers: set[int] = set()  # a number, such as the loss, may be logged beside a norm
        for index, node in enumerate(self._nodes):
            is_origin = node.kind in (Kind.INPUT, Kind.OP) and not node.inputs and index in fed
            if is_origin or any(source in carriers for source, _ in node.inputs):
                found.add(index)
                if not _is_number(node):
                    carriers.add(index)
        return found

    @functools.cached_property
    def _forward(self) -> tuple[set[int], set[str]]:
        """The ops that ran inside the `forward` of any of the model's modules, and those."""
        ops, modules = set(), set()
        pending = [(self._recording.root, False)]
        while pending:
            call, is_inside = pending.pop()
            if call.through_forward and call.module is not None:
                modules.add(call.module)
                is_inside = True
            for child in call.children:
                if not isinstance(child, int):
                    pending.append((child, is_inside))
                elif is_inside:
                    ops.add(child)
        return ops, modules

    def _is_summary(self, index: int) -> bool:
        node = self._nodes[index]
        return _is_number(node) and not all(_is_number(self._nodes[i]) for i, _ in node.inputs)

    def _upstream(self, seeds: Iterable[int], passes: Callable[[int], bool]) -> set[int]:
        """Return the nodes that pass, and lead to a seed through others that do."""
        reached = set(filter(passes, seeds))
        pending = list(reached)
        while pending:
            for source, _ in self._nodes[pending.pop()].inputs:
                if source not in reached and passes(source):
                    reached.add(source)
                    pending.append(source)
        return reached


def _stores(nodes: Sequence[RecordedNode]) -> set[int]:
    """Return the ops that write, past autograd, to a tensor that was there before the step."""
    held, found = set(), set()
    for index, node in enumerate(nodes):
        is_write = node.writes and not node.tracked and node.block is None
        is_alias = is_write or node.role is Role.DETACH or node.op == "updated"
        # The target of these two is not among their inputs.
        overwrites = node.op == "set_data" or (is_write and node.op == "copy_")
        is_held = is_alias and any(source in held for source, _ in node.inputs[:1])
        if node.kind is not Kind.OP or overwrites or is_held:
            held.add(index)
        if overwrites or (is_write and is_held):
            found.add(index)
    return found


def _is_layer(nodes: Sequence[RecordedNode], index: int) -> bool:
    """Tell whether an op applies a weight to something."""
    return len(nodes[index].inputs) > 1 and bool(parameters_of(nodes, index))


def _is_number(node: RecordedNode) -> bool:
    return all(shape is not None and math.prod(shape) == 1 for shape in node.shapes)
