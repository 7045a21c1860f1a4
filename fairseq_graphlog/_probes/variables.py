"""What the code calls the tensors that a loop carries from one pass to the next."""

from __future__ import annotations

import collections
from typing import Any, Iterator

from .._capture.containers import Path, attributes_of, find_tensors
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._capture.scopes.code import local_variables
from .._capture.scopes.stack import ModuleCall, StackFrame
from .._data.graph import Edge
from .._data.recording import RecordedNode

_ITEMS_PER_VARIABLE = 300
_MAX_LOOKS = 16  # at one loop of the code, however often it is entered


class LoopVariables(Probe):
    """Reads a loop's variables as its second and third pass begin. Its state is what changed."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._nodes = context.recording.nodes
        self._first_run: dict[object, int] = {}  # the first node of each op of the code
        self._position = -1  # that of the latest op
        self._starts: dict[int, int] = {}  # by a loop's first node, where its latest pass began
        self._looks: collections.Counter[int] = collections.Counter()
        self._before: dict[tuple[int, int], dict[Path, Edge]] = {}  # by loop and module call

    def on_op(self, node: RecordedNode, pending: PendingOp, *_: Any) -> None:
        place = pending.place
        key = place.path, node.site, id(place.owner.module)
        position = self._first_run.setdefault(key, len(self._nodes) - 1)
        if position <= self._position and self._looks[position] < _MAX_LOOKS:
            self._begin_pass(position, place)
        self._position = position

    def _begin_pass(self, loop: int, place: StackFrame) -> None:
        owner, previous = place.owner, self._starts.get(loop, loop)
        self._starts[loop] = len(self._nodes) - 1
        while owner.parent is not None and owner.first_node > previous:
            owner = owner.parent
        before = self._before.get((loop, owner.first_node))
        if before is not None and not before:
            return
        self._looks[loop] += 1
        now = dict(self._variables(place, owner))
        self._before[loop, owner.first_node] = now if before is None else {}
        for path, edge in now.items():
            if before and before.get(path, edge) != edge:
                self.context.recording.observations.variables.setdefault(edge, _name(path))

    def _variables(self, place: StackFrame, owner: ModuleCall) -> Iterator[tuple[Path, Edge]]:
        """Yield the tensors that a module's call holds, in the order in which its code names them.

        State is set up before its loop, so it precedes any other name for the same tensor.
        """
        scopes = [{k: v for k, v in attributes_of(owner.module).items() if not k.endswith("hooks")}]
        frame = place.user_frame()
        while frame is not None and not frame.is_outside:
            if frame.owner is owner:
                scopes.append(local_variables(frame.frame))
            frame = frame.user
        for scope in reversed(scopes):
            for name, value in scope.items():
                for path, tensor in find_tensors(value, _ITEMS_PER_VARIABLE):
                    if (edge := self.context.tensors.edge_of(tensor)) is not None:
                        yield (name, *path), edge


def _name(path: Path) -> str:
    """Write a path from its last word on, as in `hidden[0]` or, from a cache, `prev_key`."""
    start = max((at for at, part in enumerate(path) if part.isidentifier()), default=0)
    return path[start] + "".join(f"[{part}]" for part in path[start + 1 :])
