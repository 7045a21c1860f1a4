"""The names of a model's modules and tensors."""

from __future__ import annotations

import collections
from typing import Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..._data.graph import Kind, ModuleInfo, Shape, lineage
from ..._data.recording import RecordedNode, Recording
from ..compat import private
from ..tensors import describe, is_parameter, reference, size_of, strong
from .stack import ModuleCall

_NEVER_TENSORS = frozenset({collections.OrderedDict, dict, set, bool, int, float, type(None)})


class _Held(NamedTuple):
    """A tensor that a module had before the step began."""

    tensor: Callable[[], Tensor | None]
    module: str
    attribute: str
    is_registered: bool


class Inventory:
    """Names are given out at the end, so that what the call itself creates has one too."""

    def __init__(self, model: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        self._model = model
        self._companions = companions
        self._held: dict[int, _Held] = {}
        self._drawn: dict[int, tuple[Tensor, RecordedNode]] = {}
        devices: collections.Counter[torch.device] = collections.Counter()
        for name, module in self._modules().items():
            for attribute, tensor in (
                *private.parameters_of(module).items(),
                *private.buffers_of(module).items(),
            ):
                if tensor is not None:
                    self._held.setdefault(id(tensor), _Held(strong(tensor), name, attribute, True))
                    devices[tensor.device] += 1
            if _NEVER_TENSORS.issuperset(map(type, vars(module).values())):
                continue
            for attribute, value in vars(module).items():
                if type(value) not in _NEVER_TENSORS and isinstance(value, Tensor):
                    # An attribute that the step replaces must be free to go.
                    held = _Held(reference(value), name, attribute, False)
                    self._held.setdefault(id(value), held)
        self.home_device = str(max(devices, key=devices.__getitem__, default=""))

    def was_held(self, tensor: Tensor) -> bool:
        """Tell whether the model had this tensor before the step began."""
        held = self._held.get(id(tensor))
        return held is not None and held.tensor() is tensor

    def is_registered(self, tensor: Tensor) -> bool:
        """Tell whether this is a parameter or a buffer."""
        held = self._held.get(id(tensor))
        return is_parameter(tensor) or (held is not None and held.is_registered)

    def name_held(self, tensor: Tensor, node: RecordedNode) -> None:
        """Have the node of a parameter, buffer or attribute named."""
        if self.is_registered(tensor):
            self._drawn[id(tensor)] = (tensor, node)
        if self.was_held(tensor):
            _, node.module, node.name, _ = self._held[id(tensor)]

    def label(
        self,
        recording: Recording,
        calls: Sequence[ModuleCall],
        shapes: Mapping[int, Shape],
    ) -> dict[str, nn.Module]:
        """Name the calls and parameters, add the unused ones, and return the modules."""
        modules = self._modules()
        names = {id(module): name for name, module in modules.items()}
        companions = set(map(id, self._companions.values()))
        owned: dict[int, str] = {}  # the full name of each parameter
        for name, module in modules.items():
            if name.rpartition(".")[0] not in recording.modules:  # setattr allows dots in a name
                for ancestor in lineage(name)[:0:-1]:
                    recording.modules.setdefault(ancestor, ModuleInfo(""))
            info = recording.modules[name] = ModuleInfo(
                type(module).__name__, shapes.get(id(module))
            )
            info.is_companion = id(module) in companions
            for attribute, parameter in private.parameters_of(module).items():
                if parameter is None or id(parameter) in owned:
                    info.tied_to += () if parameter is None else (owned[id(parameter)],)
                    continue
                size = size_of(parameter)
                info.parameters += size
                info.trainable += size * parameter.requires_grad
                if id(parameter) in self._drawn:
                    node = self._drawn[id(parameter)][1]
                else:
                    node = RecordedNode("parameter", tracked=parameter.requires_grad)
                    describe(node, [parameter])
                    recording.nodes.append(node)
                node.kind, node.module, node.name = Kind.PARAMETER, name, attribute
                node.parameter = owned[id(parameter)] = f"{name}.{attribute}" if name else attribute
            for child in private.children_of(module).values():  # it may have an earlier parent
                if child is not None and names.get(id(child), name).rpartition(".")[0] != name:
                    info.tied_to += tuple(
                        owned[id(p)] for p in child.parameters() if id(p) in owned
                    )
            if not (
                private.parameters_of(module) or private.children_of(module) or _can_run(module)
            ):
                recording.modules_run.add(name)
        routes: dict[tuple[int, int], tuple[str, ...]] = {}
        for each in calls:
            self._label_call(each, names, routes, recording)
        return modules

    def _label_call(
        self,
        entry: ModuleCall,
        names: Mapping[int, str],
        routes: dict[tuple[int, int], tuple[str, ...]],
        recording: Recording,
    ) -> None:
        module, call = entry.module, entry.call
        assert module is not None
        if isinstance(module, nn.parallel.DistributedDataParallel):
            tolerant = module.find_unused_parameters or getattr(module, "static_graph", False)
            recording.unused_breaks_ddp |= not tolerant
        name = names.get(id(module))
        if name is None or recording.modules[name.partition(".")[0]].is_companion:
            recording.modules_run.update(lineage(name or ""))
            if call.through_forward and all(module is not c for c in self._companions.values()):
                call.name = name.rpartition(".")[2] if name else type(module).__name__
                call.is_unit = True
            return
        caller = entry.parent
        while caller is not None and id(caller.module) not in names:
            caller = caller.parent
        outer = self._model if caller is None or caller.module is None else caller.module
        key = (id(outer), id(module))
        if key not in routes:
            routes[key] = _route(outer, names[id(outer)], module, name)
        call.module, call.route = name, routes[key]
        if entry.is_whole:
            recording.modules_run.update(names[id(each)] for each in module.modules())
        if call.children and name not in recording.modules_run:
            recording.modules_run.update(lineage(name))

    def _modules(self) -> dict[str, nn.Module]:
        memo: set[nn.Module] = set()
        modules: dict[str, nn.Module] = {}
        for name, module in self._model.named_modules(memo):
            while name in modules:  # setattr allows an empty name, and dots
                name += "_"
            modules[name] = module
        for prefix, companion in self._companions.items():
            if next(companion.parameters(), None) is not None:
                prefix = f"({prefix})" if prefix in modules else prefix
                modules.update(companion.named_modules(memo, prefix))
        return modules


def _can_run(module: nn.Module) -> bool:
    return "forward" in vars(module) or any(
        "forward" in vars(cls) for cls in type(module).__mro__ if cls is not nn.Module
    )


def _route(outer: nn.Module, outer_name: str, module: nn.Module, name: str) -> tuple[str, ...]:
    """Return the attributes from a caller to the module; a shared one goes by the caller's."""
    prefix = f"{outer_name}." if outer_name else ""
    if not name or module is outer:
        return ()
    if name.startswith(prefix):
        return tuple(name[len(prefix) :].split("."))
    for alias, candidate in outer.named_modules():
        if candidate is module and alias:
            return tuple(alias.split("."))
    return (name,)
