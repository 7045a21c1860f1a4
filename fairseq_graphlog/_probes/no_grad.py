"""Which ops ran in the same block without autograd, such as no_grad or inference mode.

Entering such a block is no op, so it cannot be seen. Two ops are in different blocks if autograd
was on between them, or if the code left one `with` statement and entered another.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .._capture.compat.bytecode import with_blocks
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._capture.scopes.stack import StackFrame
from .._data.findings import GRADIENTS
from .._data.graph import Kind
from .._data.recording import RecordedNode


class _Surroundings(NamedTuple):
    """The calls of modules and the `with` statements that an op is inside."""

    calls: set[int]
    statements: dict[tuple[int, int], int]  # with the call whose code each is in

    def has_own_statement(self, other: _Surroundings) -> bool:
        """Tell whether a call that both ops are in has a `with` around this op alone."""
        own = (call for key, call in self.statements.items() if key not in other.statements)
        return not other.calls.isdisjoint(own)


class NoGradBlocks(Probe):
    """Looks only at the ops that cut a gradient's path, which most steps have none of."""

    needs_real_step = True
    subjects = (GRADIENTS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._last: tuple[int, _Surroundings] | None = None  # with the first op of its block

    def on_module_call(self, *_: Any) -> None:
        if self._last is not None and torch.is_grad_enabled():
            self._last = None

    def on_op(self, node: RecordedNode, pending: PendingOp, *_: Any) -> None:
        if node.grad_enabled:
            self._last = None
            return
        recording = self.context.recording
        sources = (recording.nodes[source] for source, _ in node.inputs)
        if not any(each.tracked and each.kind is Kind.OP for each in sources):
            return
        index = first = len(recording.nodes) - 1
        now = _surroundings(pending.place)
        if self._last is not None:
            earlier, before = self._last
            if not (before.has_own_statement(now) and now.has_own_statement(before)):
                first = earlier
        recording.observations.no_grad_blocks[index] = first
        self._last = first, now


def _surroundings(innermost: StackFrame) -> _Surroundings:
    found = _Surroundings(set(), {})
    place: StackFrame | None = innermost
    while place is not None and not place.is_outside:
        found.calls.add(id(place.owner))
        for statement in with_blocks(place.code.code, place.frame.f_lasti):
            found.statements[place.path, statement] = id(place.owner)
        place = place.parent
    return found
