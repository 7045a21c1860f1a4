"""Which results the model's own code throws away.

A result that no op reads may well be returned, stored or tested. Only the bytecode can tell.
"""

from __future__ import annotations

from types import CodeType
from typing import Any, Iterator, Mapping, NamedTuple

from torch import nn

from ..._data.observations import Dropped
from ..._data.recording import RecordedNode, Role
from ..compat.bytecode import Fate, fate_of_result
from ..ops import Started
from ..scopes.stack import StackFrame
from .probe import Context, Probe


class _Caller(NamedTuple):
    """An expression of the model's own code that is being evaluated, and the one that waits."""

    code: CodeType
    offset: int
    place: tuple[str, str]
    outer: _Caller | None


class DroppedResults(Probe):
    """Notes the callers of each op as it runs, and reads their code only if it stays unread."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._callers: dict[int, _Caller | None] = {}  # by the site of a frame
        self._of_op: dict[int, _Caller | None] = {}  # by the site of a node
        self._in_torch: dict[int, list[tuple[CodeType, int]]] = {}  # likewise

    def is_wanted(self) -> bool:
        return self.context.settings.is_real_step

    def on_op(self, node: RecordedNode, started: Started, *_: Any) -> None:
        if node.site not in self._of_op and not (started.written or started.op.is_custom):
            self._of_op[node.site] = self._caller(started.place.own_code())
            if started.place.code.is_library:
                self._in_torch[node.site] = list(_helpers_of_torch(started.place))

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        nodes = recording.nodes
        read = {source for node in nodes for source, _ in node.inputs}
        for index, node in enumerate(nodes):
            if index in read or not node.inputs or node.module is None or node.role is Role.EXIT:
                continue
            helpers = self._in_torch.get(node.site, ())
            if any(fate_of_result(*each)[0] is not Fate.RETURNED for each in helpers):
                continue  # it never came to the model's code, as a loss scaler's sums do not
            caller = innermost = self._of_op.get(node.site)
            while caller is not None:
                fate, variable = fate_of_result(caller.code, caller.offset)
                if fate is Fate.DROPPED:
                    call = self._ops_of_call(index, caller)
                    dropped = Dropped(index, call, *caller.place, variable, caller is not innermost)
                    recording.observations.dropped.append(dropped)
                caller = caller.outer if fate is Fate.RETURNED else None

    def _caller(self, place: StackFrame | None) -> _Caller | None:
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
        nodes = self.context.recording.nodes
        found, pending = {last}, [last]
        while pending:
            for source, _ in nodes[pending.pop()].inputs:
                caller = None if source in found else self._of_op.get(nodes[source].site)
                while caller is not None and caller is not call:
                    caller = caller.outer
                if caller is not None:
                    found.add(source)
                    pending.append(source)
        return frozenset(found)


def _helpers_of_torch(place: StackFrame) -> Iterator[tuple[CodeType, int]]:
    """Yield torch's own calls between an op and the user's code, but for those of its layers."""
    user = place.own_code()
    current: StackFrame | None = place
    while user is not None and current is not None and current is not user:
        if current.owner is user.owner and not current.code.is_decorator:
            yield current.code.code, current.frame.f_lasti
        current = current.parent
