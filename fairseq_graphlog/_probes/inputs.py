"""Which tensors each module was given, and under which names."""

from __future__ import annotations

import inspect
from typing import Any, Mapping, Sequence

from torch import Tensor, nn

from .._capture.compat import private
from .._capture.containers import find_tensors
from .._capture.probe import Context, Probe
from .._data.graph import lineage

_ITEMS_PER_ARGUMENT = 64  # a list that grows with each call would otherwise cost its square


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
        for name, value in (*zip(_parameter_names(type(module)), args), *kwargs.items()):
            if isinstance(value, Tensor):
                if (edge := self.context.tensors.edge_of(value)) is not None:
                    nodes[name] = edge[0]
            elif value is not None:
                for path, tensor in find_tensors(value, _ITEMS_PER_ARGUMENT):
                    if (edge := self.context.tensors.edge_of(tensor)) is not None:
                        nodes["/".join((name, *path))] = edge[0]
        self._first.setdefault(key, nodes)
        children = private.children_of(module).values()
        if children and any(isinstance(each, nn.ModuleList) for each in children):
            self._all_inputs.setdefault(key, set()).update(nodes.values())

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        for name, module in modules.items():
            recording.modules[name].inputs = self._first.get(id(module), {})
            if isinstance(module, nn.ModuleList) and len(module) and name:
                owner = lineage(name)[1]
                if name not in recording.modules_run and id(modules.get(owner)) in self._all_inputs:
                    recording.idle_list_inputs[owner] = self._all_inputs[id(modules[owner])]


@private.cached_by_class
def _parameter_names(kind: type) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    names = code.co_varnames[1 : code.co_argcount] if code else ()
    return (*names, *(f"args/{position}" for position in range(16)))
