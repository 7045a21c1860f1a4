"""How the code keeps gradients from flowing, or lets them flow on into the next step.

It may switch autograd off for a block, throw a result away, or keep a tensor with its history.
"""

from __future__ import annotations

from types import CodeType
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from .._capture.compat import private
from .._capture.compat.bytecode import ResultUse, is_in_return, use_of_result, with_blocks
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._capture.scopes.code import HOOKED_METHODS
from .._capture.scopes.stack import StackFrame
from .._data.findings import GRADIENTS
from .._data.graph import Kind
from .._data.observations import Dropped, Retained, UserLine
from .._data.recording import Call, RecordedNode, Role
from .._data.walk import upstream_of

_Helpers = Sequence[Tuple[CodeType, int]]


class _Surroundings(NamedTuple):
    """The calls of modules and the `with` statements that an op is inside."""

    calls: set[int]
    statements: dict[tuple[int, int], int]  # with the call whose code each is in

    def has_own_statement(self, other: _Surroundings) -> bool:
        """Tell whether a call that both ops are in has a `with` around this op alone."""
        own = (call for key, call in self.statements.items() if key not in other.statements)
        return not other.calls.isdisjoint(own)


class NoGradBlocks(Probe):
    """Groups the ops that cut a gradient's path by their block of no_grad or inference mode.

    Entering such a block is no op, so it cannot be seen. Two ops are in different blocks if
    autograd was on between them, or if the code left one `with` statement and entered another.
    """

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
        if not any(each.requires_grad and each.kind is Kind.OP for each in sources):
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


class _Caller(NamedTuple):
    """An expression of the model's own code that is being evaluated, and the one that waits."""

    code: CodeType
    offset: int
    place: tuple[str, str]
    user_line: UserLine | None
    call: Call  # of the module that it is in
    outer: _Caller | None


class DroppedResults(Probe):
    """Finds the results that the model's own code throws away.

    A result that no op reads may well be returned, stored or tested, and only the bytecode can
    tell. So this notes the callers of each op, and reads their code if the result stays unread.
    """

    needs_real_step = True
    subjects = (GRADIENTS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._callers: dict[int, _Caller | None] = {}  # by the site of a frame
        self._known: dict[int, tuple[_Caller | None, _Helpers]] = {}  # likewise
        self._of_op: dict[int, tuple[_Caller | None, _Helpers]] = {}  # by node

    def on_op(self, node: RecordedNode, pending: PendingOp, *_: Any) -> None:
        if pending.written or pending.op.is_custom:
            return
        place = pending.place
        site = place.site()
        if site not in self._known:
            self._known[site] = self._caller(place.user_frame()), list(_helpers_of_torch(place))
        self._of_op[len(self.context.recording.nodes) - 1] = self._known[site]

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        nodes = recording.nodes
        for index, (node, readers) in enumerate(zip(nodes, recording.readers)):
            if readers or not node.inputs or node.module is None or node.role is Role.EXIT:
                continue
            innermost, helpers = self._of_op.get(index, (None, ()))
            if any(use_of_result(*each)[0] is not ResultUse.RETURNED for each in helpers):
                continue  # it never came to the model's code, as a loss scaler's sums do not
            caller = innermost
            while caller is not None:
                use, variable = use_of_result(caller.code, caller.offset)
                if use is ResultUse.DROPPED:
                    call = self._ops_of_call(index, caller)
                    dropped = Dropped(index, call, *caller.place, variable, caller is not innermost)
                    recording.observations.dropped.append(
                        dropped._replace(user_line=caller.user_line)
                    )
                elif use is ResultUse.USED and (module := _returning_module(caller)) is not None:
                    recording.observations.returned.setdefault(index, module)
                caller = caller.outer if use is ResultUse.RETURNED else None

    def _caller(self, place: StackFrame | None) -> _Caller | None:
        """Return the chain of the model's own expressions that led to this place."""
        new: list[tuple[int, StackFrame]] = []
        caller = None
        while place is not None and place.owner.module is not None:
            site = place.site()
            if site in self._callers:
                caller = self._callers[site]
                break
            new.append((site, place))
            place = place.user
        for site, each in reversed(new):
            expression = each.code.code, each.frame.f_lasti
            caller = _Caller(*expression, each.source(), each.user_line, each.owner.call, caller)
            self._callers[site] = caller
        return caller

    def _ops_of_call(self, last: int, call: _Caller) -> frozenset[int]:
        """Return the ops inside a call that led to its result."""

        def is_inside(index: int) -> bool:
            caller = self._of_op.get(index, (None, ()))[0]
            while caller is not None and caller is not call:
                caller = caller.outer
            return caller is not None

        return frozenset(upstream_of(self.context.recording.nodes, [last], is_inside))


def _returning_module(caller: _Caller) -> str | None:
    """Name the module that returns this result among others, from a method that no hook sees."""
    is_returned = caller.call.name not in HOOKED_METHODS and is_in_return(*caller[:2])
    return caller.call.module if is_returned else None


def _helpers_of_torch(place: StackFrame) -> Iterator[tuple[CodeType, int]]:
    """Yield torch's own calls between an op and the user's code, but for those of its layers."""
    user = place.user_frame()
    current: StackFrame | None = place
    while user is not None and current is not None and current is not user:
        if current.owner is user.owner and not current.code.is_decorator:
            yield current.code.code, current.frame.f_lasti
        current = current.parent


class RetainedGraphs(Probe):
    """Finds the tensors that modules still hold, with their history, once the step is over.

    It looks at the buffers, and at the plain attributes that the step found in place and read.
    """

    needs_real_step = True
    subjects = (GRADIENTS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        registered = context.inventory.registered.items()
        self._had_history = {key for key, (each, _, _) in registered if each.requires_grad}

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        for name, module in modules.items():
            for attribute, buffer in private.buffers_of(module).items():
                self._note(name, attribute, buffer, is_buffer=True)
        for node in recording.nodes:
            if node.kind is Kind.CONSTANT and node.module is not None and node.module in modules:
                value = vars(modules[node.module]).get(node.name)
                self._note(node.module, node.name, value, is_buffer=False)

    def _note(self, module: str, attribute: str, value: object, is_buffer: bool) -> None:
        if not isinstance(value, Tensor) or not value.requires_grad or value.is_leaf:
            return
        recording, edge = self.context.recording, self.context.tensors.edge_of(value)
        writer = edge[0] if edge and recording.nodes[edge[0]].kind is Kind.OP else None
        # A write through a view leaves no op of the buffer's own, only a history that is new.
        if writer is not None or (is_buffer and id(value) not in self._had_history):
            recording.observations.retained.append(Retained(writer, module, attribute, is_buffer))
