"""Which results the model's own code throws away.

A result that no op reads may well be returned, stored or tested. Only the bytecode can tell.
"""

from __future__ import annotations

from types import CodeType
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Tuple

from torch import nn

from .._capture.compat.bytecode import ResultUse, use_of_result
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._capture.scopes.stack import StackFrame
from .._data.findings import GRADIENTS
from .._data.observations import Dropped
from .._data.recording import RecordedNode, Role
from .._data.walk import upstream_of

_Helpers = Sequence[Tuple[CodeType, int]]


class _Caller(NamedTuple):
    """An expression of the model's own code that is being evaluated, and the one that waits."""

    code: CodeType
    offset: int
    place: tuple[str, str]
    outer: _Caller | None


class DroppedResults(Probe):
    """Notes the callers of each op as it runs, and reads their code only if it stays unread."""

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
                    recording.observations.dropped.append(dropped)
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
            caller = _Caller(each.code.code, each.frame.f_lasti, each.source(), caller)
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


def _helpers_of_torch(place: StackFrame) -> Iterator[tuple[CodeType, int]]:
    """Yield torch's own calls between an op and the user's code, but for those of its layers."""
    user = place.user_frame()
    current: StackFrame | None = place
    while user is not None and current is not None and current is not user:
        if current.owner is user.owner and not current.code.is_decorator:
            yield current.code.code, current.frame.f_lasti
        current = current.parent
