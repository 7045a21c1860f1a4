"""What the code calls the inputs of each module, and the state that a loop carries."""

from __future__ import annotations

import collections
import inspect
from typing import Any, Iterator, Mapping, Sequence

from torch import Tensor, nn

from .._capture.compat import private
from .._capture.containers import Path, attributes_of, find_tensors
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._capture.scopes.code import local_variables
from .._capture.scopes.stack import ModuleCall, StackFrame
from .._data.graph import Edge, lineage
from .._data.recording import RecordedNode

_ITEMS_PER_ARGUMENT = 64  # a list that grows with each call would otherwise cost its square
_MAX_UNNAMED = 16  # arguments that go to `*args`
_ITEMS_PER_VARIABLE = 300
_MAX_LOOKS = 16  # at one loop of the code, however often it is entered


class ModuleInputs(Probe):
    """Names a first call's inputs, and notes all that went to a module whose layers were idle."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._first: dict[int, dict[str, int]] = {}
        self._all_inputs: dict[int, set[int]] = {}  # only for modules that have a list of layers

    def on_module_call(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        key = id(module)
        if key in self._first and key not in self._all_inputs:
            return
        nodes = {}
        positional = zip(_parameter_names(type(module)), args)
        for name, value in (*positional, *kwargs.items()) if kwargs else positional:
            if isinstance(value, Tensor):
                if (edge := self.context.tensors.edge_of(value)) is not None:
                    nodes[name] = edge[0]
            elif value is not None:
                for path, tensor in find_tensors(value, _ITEMS_PER_ARGUMENT):
                    if (edge := self.context.tensors.edge_of(tensor)) is not None:
                        nodes["/".join((name, *path))] = edge[0]
        self._first.setdefault(key, nodes)
        children = private.children_of(module)
        if children and any(isinstance(each, nn.ModuleList) for each in children.values()):
            self._all_inputs.setdefault(key, set()).update(nodes.values())

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        for name, module in modules.items():
            if id(module) in self._first:
                recording.modules[name].inputs = self._first[id(module)]
            if isinstance(module, nn.ModuleList) and len(module) and name:
                owner = lineage(name)[1]
                if name not in recording.modules_run and id(modules.get(owner)) in self._all_inputs:
                    recording.idle_list_inputs[owner] = self._all_inputs[id(modules[owner])]


@private.cached_by_class
def _parameter_names(kind: type) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    return (*names, *(f"args/{position}" for position in range(_MAX_UNNAMED)))


class LoopVariables(Probe):
    """Reads a loop's variables as its second and third pass begin. Its state is what changed."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._nodes = context.recording.nodes
        self._first_run: dict[int, int] = {}  # the first node of each op of the code
        self._position = -1  # that of the latest op
        self._starts: dict[int, int] = {}  # by a loop's first node, where its latest pass began
        self._looks: collections.Counter[int] = collections.Counter()
        self._before: dict[tuple[int, int], dict[Path, Edge]] = {}  # by loop and module call

    def on_op(self, node: RecordedNode, pending: PendingOp, *_: Any) -> None:
        place = pending.place
        key = hash((place.path, node.site, id(place.owner.module)))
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
        attributes = attributes_of(owner.module).items()
        scopes = [{k: v for k, v in attributes if not k.endswith("hooks") and k != "_modules"}]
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
