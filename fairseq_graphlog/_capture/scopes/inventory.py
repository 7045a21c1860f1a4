"""The names of a model's modules and tensors."""

from __future__ import annotations

import collections
import math
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from ..._data.graph import Kind, ModuleInfo, lineage
from ..._data.recording import RecordedNode, Recording
from ..compat import private, shards, wrappers
from ..compat.shards import ManagedWeight
from ..tensors import describe, is_parameter, reference, short_name, size_of, strong

_NEVER_TENSORS = frozenset({collections.OrderedDict, dict, set, bool, int, float, type(None)})
_SETTINGS = frozenset({int, float, str, tuple, list, torch.Size})
_MAX_LISTED = 64


class _Held(NamedTuple):
    """A tensor that a module had before the step began."""

    tensor: Callable[[], Tensor | None]
    module: str
    attribute: str
    is_registered: bool


class Named(NamedTuple):
    """A module as it was written."""

    layers: list[nn.Module]  # its wrappers from the outside in, then itself
    wrapped_name: str


class Inventory:
    """Names are given out at the end, so that what the call itself creates has one too."""

    def __init__(self, model: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        self._model = model
        self.companions = {name: wrappers.unwrapped(each) for name, each in companions.items()}
        self._companions = companions
        self._held: dict[int, _Held] = {}
        self._drawn: dict[int, tuple[Tensor, RecordedNode]] = {}
        self._settings: dict[int, list[Any]] = {}
        named = self.named_modules()
        self.managed = shards.find_managed_weights([each.layers for each in named.values()])
        self.managed_nodes: dict[ManagedWeight, int] = {}
        self._current_tensors: dict[int, ManagedWeight] = {}
        self._managed_by_module: dict[int, dict[str, ManagedWeight]] = collections.defaultdict(dict)
        for managed in self.managed:
            for module, attribute in managed.owners:
                self._managed_by_module[id(module)][attribute] = managed
        devices: collections.Counter[torch.device] = collections.Counter()
        for name, (layers, _) in named.items():
            module = layers[-1]
            self._settings[id(module)] = _plain_values(module)
            for store in (private.parameters_of(module), private.buffers_of(module)):
                for attribute, tensor in store.items():
                    if tensor is not None:
                        held = _Held(strong(tensor), name, attribute, True)
                        self._held.setdefault(id(tensor), held)
                        devices[tensor.device] += 1
            if _NEVER_TENSORS.issuperset(map(type, vars(module).values())):
                continue
            for attribute, value in vars(module).items():
                if type(value) not in _NEVER_TENSORS and isinstance(value, Tensor):
                    # An attribute that the step replaces must be free to go.
                    self._held.setdefault(
                        id(value), _Held(reference(value), name, attribute, False)
                    )
        self.home_device = str(max(devices, key=devices.__getitem__, default=""))

    def settings_of(self, module: nn.Module) -> list[Any]:
        """Return a module's numbers and strings; the model's as they were before the step."""
        settings = self._settings.get(id(module))
        return _plain_values(module) if settings is None else settings

    def was_held(self, tensor: Tensor) -> bool:
        """Tell whether the model had this tensor before the step began."""
        held = self._held.get(id(tensor))
        return held is not None and held.tensor() is tensor

    def is_registered(self, tensor: Tensor) -> bool:
        """Tell whether this is a parameter or a buffer."""
        held = self._held.get(id(tensor))
        return is_parameter(tensor) or (held is not None and held.is_registered)

    def forget(self, tensor: Tensor) -> None:
        if not self.is_registered(tensor):
            self._held.pop(id(tensor), None)

    def managed_weight_of(self, tensor: Tensor) -> ManagedWeight | None:
        """Return the sharded weight that a module now uses this tensor for."""
        for is_stale in (True, False):
            managed = self._current_tensors.get(id(tensor))
            if managed is not None and any(each is tensor for each in managed.current_tensors()):
                return managed
            if is_stale:
                self._current_tensors = {
                    id(t): each for each in self.managed for t in each.current_tensors()
                }
        return None

    def managed_under(self, module: nn.Module) -> list[ManagedWeight]:
        modules = module.modules() if self.managed else ()
        return [
            managed
            for each in modules
            for managed in self._managed_by_module.get(id(each), {}).values()
        ]

    def packed_weights(self, module: nn.Module | None) -> list[ManagedWeight]:
        return [
            each
            for each in self._managed_by_module.get(id(module), {}).values()
            if not each.is_sharded
        ]

    def name_held(self, tensor: Tensor, node: RecordedNode) -> None:
        """Have the node of a parameter, buffer or attribute named."""
        if self.is_registered(tensor):
            self._drawn[id(tensor)] = (tensor, node)
        if self.was_held(tensor):
            _, node.module, node.name, _ = self._held[id(tensor)]

    def label(self, recording: Recording, named: Mapping[str, Named]) -> None:
        """Describe the modules, name the parameters, and add those that went unused."""
        companions = set(map(id, self.companions.values()))
        names = {id(layers[-1]): name for name, (layers, _) in named.items()}
        owned: dict[int, str] = {}  # the full name of each weight
        for name, (layers, wrapped_name) in named.items():
            module = layers[-1]
            if name.rpartition(".")[0] not in recording.modules:  # setattr allows dots in a name
                for ancestor in lineage(name)[:0:-1]:
                    recording.modules.setdefault(ancestor, ModuleInfo(""))
            info = recording.modules[name] = ModuleInfo(wrappers.class_name(type(module)))
            info.is_companion = id(module) in companions
            info.wrapped_name = wrapped_name if wrapped_name != name else ""
            for attribute, weight in self._weights(module):
                if id(weight) in owned:
                    info.tied_to += (owned[id(weight)],)
                    continue
                node = self._node_of(weight, recording)
                node.kind, node.module, node.name = Kind.PARAMETER, name, attribute
                node.parameter = owned[id(weight)] = f"{name}.{attribute}" if name else attribute
                if isinstance(weight, ManagedWeight):
                    size, is_trainable = math.prod(weight.shape), weight.is_trainable
                    info.is_sharded |= weight.is_sharded
                else:
                    size, is_trainable = size_of(weight), weight.requires_grad or node.tracked
                    if (shape := shards.partitioned_shape(weight)) is not None:
                        node.shapes, size = (shape,), math.prod(shape)
                info.parameters += size
                info.trainable += size * is_trainable
            for child in private.children_of(module).values():  # it may have an earlier parent
                home = name if child is None else names.get(id(wrappers.unwrapped(child)), name)
                if name not in lineage(home):
                    weights = (w for each in child.modules() for _, w in self._weights(each))
                    info.tied_to += tuple(owned[id(w)] for w in weights if id(w) in owned)

    def named_modules(self) -> dict[str, Named]:
        """Return what `named_modules()` would for the plain model, then the companions."""
        named: dict[str, Named] = {}
        seen: set[int] = set()
        roots = [("", self._model), *self._companions.items()]
        for prefix, root in roots:
            if prefix and next(root.parameters(), None) is None:
                continue
            prefix = f"({prefix})" if prefix and prefix in named else prefix
            pending = [(prefix, prefix, root)]
            while pending:
                name, wrapped_name, outer = pending.pop()
                layers = wrappers.chain_of(outer)
                if id(layers[-1]) in seen or (shards.is_packing(outer) and name):
                    continue
                seen.add(id(layers[-1]))
                for wrapper in layers[:-1]:
                    wrapped_name = _joined(wrapped_name, wrappers.inner_attribute(wrapper))
                while name in named:  # setattr allows an empty name, and dots
                    name += "_"
                named[name] = Named(layers, wrapped_name)
                pending += [
                    (_joined(name, attribute), _joined(wrapped_name, attribute), child)
                    for attribute, child in reversed(private.children_of(layers[-1]).items())
                    if child is not None
                ]
        return named

    def _weights(self, module: nn.Module) -> Iterator[tuple[str, Tensor | ManagedWeight]]:
        weights = self._managed_by_module.get(id(module), {})
        for attribute, parameter in private.parameters_of(module).items():
            if parameter is not None and attribute not in weights and not shards.is_flat(parameter):
                yield attribute, parameter
        yield from weights.items()

    def _node_of(self, weight: Tensor | ManagedWeight, recording: Recording) -> RecordedNode:
        if isinstance(weight, ManagedWeight):
            if weight not in self.managed_nodes:
                self.add_managed(weight, recording)
            return recording.nodes[self.managed_nodes[weight]]
        if id(weight) in self._drawn:
            return self._drawn[id(weight)][1]
        node = RecordedNode("parameter", tracked=weight.requires_grad)
        describe(node, [weight])
        recording.nodes.append(node)
        return node

    def add_managed(self, managed: ManagedWeight, recording: Recording) -> None:
        node = RecordedNode("parameter", Kind.CONSTANT, "weight", tracked=managed.is_trainable)
        node.shapes, node.dtypes = (managed.shape,), (short_name(managed.shard.dtype),)
        node.device = short_name(managed.shard.device) if managed.is_sharded else "cpu"
        self.managed_nodes[managed] = len(recording.nodes)
        recording.nodes.append(node)


def _plain_values(module: nn.Module) -> list[Any]:
    found = [value for value in vars(module).values() if type(value) in _SETTINGS]
    return [
        each
        for value in found
        for each in (value[:_MAX_LISTED] if isinstance(value, (list, tuple)) else (value,))
        if isinstance(each, (int, float, str))
    ]


def _joined(prefix: str, attribute: str) -> str:
    return f"{prefix}.{attribute}" if prefix else attribute
