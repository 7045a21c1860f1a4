"""The names of the modules and tensors of a model, or of several that are recorded as one."""

from __future__ import annotations

import collections
import itertools
import math
from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ..._data.graph import Edge, Kind, ModuleInfo, lineage
from ..._data.recording import Condition, RecordedNode, Recording
from ..compat import private, shards, wrappers
from ..compat.shards import ManagedWeight
from ..tensors import describe, is_parameter, reference, short_name, size_of

_SCALARS = frozenset({int, float, str})
_SEQUENCES = (tuple, list, torch.Size)
_MAX_LISTED = 64  # items of a module's list that count as its settings


class _Attribute(NamedTuple):
    """A tensor that a module had as a plain attribute before the step began."""

    tensor: Callable[[], Tensor | None]  # weakly: one that the step replaces must be free to go
    module: str
    name: str


class Inventory:
    """Notes what the model holds before the step, and names its modules and weights after it.

    The names are given at the end, so that what the step itself creates has one too.
    """

    def __init__(
        self, model: nn.Module, extra_modules: Mapping[str, nn.Module], recording: Recording
    ) -> None:
        self.extra_modules = {
            name: wrappers.unwrapped(each) for name, each in extra_modules.items()
        }
        self._recording = recording
        self._tree = ModuleTree(model, extra_modules)
        # Each parameter and buffer by its id, with its module and attribute.
        self.registered: dict[int, tuple[Tensor, str, str]] = {}
        self._attributes: dict[int, _Attribute] = {}
        self._settings: dict[int, Sequence[Any]] = {}
        self._drawn: dict[int, RecordedNode] = {}
        self._new_parameters: list[Tensor] = []  # held, so that their ids are not reused
        for name, module in self._tree.modules.items():
            self._note_contents(name, module)
        devices = collections.Counter([each.device for each, _, _ in self.registered.values()])
        self.home_device = str(max(devices, key=devices.__getitem__, default=""))

        self.managed = shards.find_managed_weights(self._tree.chains.values())
        self.managed_nodes: dict[ManagedWeight, int] = {}
        self._managed_by_tensor: dict[int, ManagedWeight] = {}
        self._managed_by_module: dict[int, dict[str, ManagedWeight]] = {}
        for managed in self.managed:
            for module, attribute in managed.owners:
                self._managed_by_module.setdefault(id(module), {})[attribute] = managed

    @property
    def modules(self) -> Mapping[str, nn.Module]:
        """The model's modules and then the companions', without their wrappers."""
        return self._tree.modules

    def settings_of(self, module: nn.Module) -> Sequence[Any]:
        """Return a module's numbers and strings; the model's as they were before the step."""
        if id(module) not in self._settings:
            self._settings[id(module)] = _plain_attributes(module)[0]
        return self._settings[id(module)]

    def was_held(self, tensor: Tensor) -> bool:
        """Tell whether the model had this tensor before the step began."""
        if id(tensor) in self.registered:
            return True
        attribute = self._attributes.get(id(tensor))
        return attribute is not None and attribute.tensor() is tensor

    def is_registered(self, tensor: Tensor) -> bool:
        """Tell whether this is a parameter or a buffer."""
        return id(tensor) in self.registered or is_parameter(tensor)

    def forget(self, tensor: Tensor) -> None:
        if not is_parameter(tensor):
            self._attributes.pop(id(tensor), None)

    def name_node(self, tensor: Tensor, node: RecordedNode) -> None:
        """Name the node of a parameter, buffer or attribute."""
        key = id(tensor)
        if key in self.registered:
            self._drawn[key] = node
            _, node.module, node.name = self.registered[key]
            return
        if is_parameter(tensor):
            self._drawn[key] = node
            self._new_parameters.append(tensor)
        if self.was_held(tensor):
            _, node.module, node.name = self._attributes[key]

    def managed_weight_of(self, tensor: Tensor) -> ManagedWeight | None:
        """Return the sharded weight that a module now uses this tensor for."""
        for may_be_stale in (True, False):
            managed = self._managed_by_tensor.get(id(tensor))
            if managed is not None and any(each is tensor for each in managed.current_tensors()):
                return managed
            if may_be_stale:
                self._managed_by_tensor = {
                    id(t): each for each in self.managed for t in each.current_tensors()
                }
        return None

    def managed_under(self, module: nn.Module) -> list[ManagedWeight]:
        """Return the managed weights of a module and of those inside it."""
        modules = module.modules() if self.managed else ()
        return [w for each in modules for w in self._managed_by_module.get(id(each), {}).values()]

    def packed_weights(self, module: nn.Module | None) -> list[ManagedWeight]:
        """Return the weights that a quantized layer keeps packed."""
        own = self._managed_by_module.get(id(module), {})
        return [each for each in own.values() if not each.is_sharded]

    def managed_edge(self, managed: ManagedWeight, is_watched: bool = True) -> Edge:
        """Return a managed weight's node, and add it first if need be.

        Unless it `is_watched`, its gradient will arrive unseen, and is taken to be healthy.
        """
        nodes = self._recording.nodes
        if managed not in self.managed_nodes:
            node = RecordedNode(
                "parameter", Kind.CONSTANT, "weight", requires_grad=managed.is_trainable
            )
            node.shapes, node.dtypes = (managed.shape,), (short_name(managed.shard.dtype),)
            node.device = short_name(managed.shard.device) if managed.is_sharded else "cpu"
            self.managed_nodes[managed] = len(nodes)
            nodes.append(node)
        if managed.is_trainable and not is_watched:
            nodes[self.managed_nodes[managed]].gradient = Condition.FINITE
        return self.managed_nodes[managed], 0

    def describe_modules(self) -> Mapping[str, nn.Module]:
        """Fill in the recording's modules, name the parameters, and add those that went unused."""
        tree, infos = self._tree, self._recording.modules
        before = tree.modules
        tree.refresh()
        if tree.modules is not before:
            self._rename_constants(before)
        extra_modules = set(map(id, self.extra_modules.values()))
        full_names: dict[int, str] = {}  # of each weight
        for name, module in tree.modules.items():
            if name.rpartition(".")[0] not in infos:  # setattr allows dots in a name
                for ancestor in lineage(name)[:0:-1]:
                    infos.setdefault(ancestor, ModuleInfo(""))
            info = infos[name] = ModuleInfo(wrappers.class_name(type(module)))
            info.is_companion = id(module) in extra_modules
            info.wrapped_name = tree.wrapped_names.get(name, "")
            for attribute, weight in self._weights(module):
                if id(weight) in full_names:
                    info.tied_to += (full_names[id(weight)],)
                    continue
                node = self._count_weight(weight, info)
                node.kind, node.module, node.name = Kind.PARAMETER, name, attribute
                node.parameter = full_names[id(weight)] = (
                    f"{name}.{attribute}" if name else attribute
                )
            for child in tree.shared_children(name) if tree.has_shared else ():
                weights = (id(w) for each in child.modules() for _, w in self._weights(each))
                info.tied_to += tuple(full_names[key] for key in weights if key in full_names)
        return tree.modules

    def _rename_constants(self, before: Mapping[str, nn.Module]) -> None:
        """Give buffers and attributes the names that their modules have now."""
        names = {id(module): name for name, module in self._tree.modules.items()}
        for node in self._recording.nodes:
            if node.kind is Kind.CONSTANT and node.module is not None and node.module in before:
                node.module = names.get(id(before[node.module]))

    def _note_contents(self, name: str, module: nn.Module) -> None:
        for store in filter(None, (private.parameters_of(module), private.buffers_of(module))):
            for attribute, tensor in store.items():
                if tensor is not None:
                    self.registered.setdefault(id(tensor), (tensor, name, attribute))
        self._settings[id(module)], tensors = _plain_attributes(module)
        for attribute, tensor in tensors:
            self._attributes.setdefault(id(tensor), _Attribute(reference(tensor), name, attribute))

    def _weights(self, module: nn.Module) -> list[tuple[str, Tensor | ManagedWeight]]:
        managed = self._managed_by_module.get(id(module), {})
        found: list[tuple[str, Tensor | ManagedWeight]] = []
        for attribute, parameter in private.parameters_of(module).items():
            if parameter is not None and attribute not in managed and not shards.is_flat(parameter):
                found.append((attribute, parameter))
        return [*found, *managed.items()] if managed else found

    def _count_weight(self, weight: Tensor | ManagedWeight, info: ModuleInfo) -> RecordedNode:
        """Add a weight's size to its module's, and return its node. An unused one gets it now."""
        nodes = self._recording.nodes
        if isinstance(weight, ManagedWeight):
            node = nodes[self.managed_edge(weight)[0]]
            size, is_trainable = math.prod(weight.shape), weight.is_trainable
            info.is_sharded |= weight.is_sharded
        else:
            if (drawn := self._drawn.get(id(weight))) is not None:
                node = drawn
            else:
                nodes.append(node := RecordedNode("parameter", requires_grad=weight.requires_grad))
                describe(node, [weight])
            size, is_trainable = size_of(weight), weight.requires_grad or node.requires_grad
            if (shape := shards.partitioned_shape(weight)) is not None:
                node.shapes, size = (shape,), math.prod(shape)
        info.parameters += size
        info.trainable += size if is_trainable else 0
        return node


def _plain_attributes(module: nn.Module) -> tuple[Sequence[Any], list[tuple[str, Tensor]]]:
    """Return a module's numbers and strings, also those inside sequences, and its tensors."""
    attributes, settings, tensors = vars(module), [], []
    for name in private.own_names(attributes):
        value = attributes[name]
        if type(value) in _SCALARS:
            settings.append(value)
        elif type(value) in _SEQUENCES:
            settings += [x for x in value[:_MAX_LISTED] if isinstance(x, (int, float, str))]
        elif isinstance(value, Tensor):
            tensors.append((name, value))
    return tuple(settings), tensors


class ModuleTree:
    """What `named_modules()` would give for the plain model, and then for its companions."""

    def __init__(self, model: nn.Module, extra_modules: Mapping[str, nn.Module]) -> None:
        self._model = model
        self._extra_modules = extra_modules
        self._list_modules()

    @property
    def chains(self) -> dict[str, list[nn.Module]]:
        """For each module, its wrappers from the outside in, and then itself."""
        return {name: self._wrapped.get(name) or [each] for name, each in self.modules.items()}

    def refresh(self) -> None:
        """List the modules again, if any has been added, removed or replaced."""
        if self._structure() != self._listed_structure:
            self._list_modules()

    def shared_children(self, name: str) -> list[nn.Module]:
        """Return those of a module's children that are named after an earlier parent."""
        children = private.children_of(self.modules[name]).values()
        homes = ((c, self._names.get(id(wrappers.unwrapped(c)))) for c in children if c is not None)
        return [child for child, home in homes if home is not None and name not in lineage(home)]

    def _list_modules(self) -> None:
        self.modules: dict[str, nn.Module] = {}
        self._wrapped: dict[str, list[nn.Module]] = {}  # the chains that have a wrapper
        self.wrapped_names: dict[str, str] = {}  # where `named_modules()` says otherwise
        self._names: dict[int, str] = {}
        self.has_shared = False
        self._add("", root_of(self._model))
        for name in self._extra_modules_with_weights():
            self._add(f"({name})" if name in self.modules else name, self._extra_modules[name])
        self._listed_structure = self._structure()

    def _add(self, prefix: str, root: nn.Module) -> None:
        pending = [(prefix, prefix, root)]
        while pending:
            name, wrapped_name, outer = pending.pop()
            chain = wrappers.chain_of(outer)
            module = chain[-1]
            if id(module) in self._names:
                self.has_shared = True
                continue
            if name and shards.is_packing(outer):
                continue
            while name in self.modules:  # setattr allows an empty name, and dots
                name += "_"
            self.modules[name], self._names[id(module)] = module, name
            if module is not outer:
                self._wrapped[name] = chain
                for wrapper in chain[:-1]:
                    wrapped_name = f"{wrapped_name}.{wrappers.inner_attribute(wrapper)}".lstrip(".")
            if wrapped_name != name:
                self.wrapped_names[name] = wrapped_name
            if children := private.children_of(module):
                start, wrapped_start = name and f"{name}.", wrapped_name and f"{wrapped_name}."
                for attribute, child in reversed(children.items()):
                    if child is not None:
                        pending.append((start + attribute, wrapped_start + attribute, child))

    def _extra_modules_with_weights(self) -> list[str]:
        roots = self._extra_modules.items()
        return [name for name, root in roots if next(root.parameters(), None) is not None]

    def _structure(self) -> object:
        """Return something that changes with the tree. The tree keeps these ids from reuse."""
        links: list[object] = []
        for module in itertools.chain(self.modules.values(), *self._wrapped.values()):
            if children := private.children_of(module):
                links += (id(module), *children.keys(), *map(id, children.values()))
        return id(root_of(self._model)), links, self._extra_modules_with_weights()


class Models(nn.Module):
    """Holds models under their names. It is never called, and they do not know of it."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, model in models.items():
            if not isinstance(name, str) or not name:
                raise TypeError(f"a model's name must be a string that is not empty, not {name!r}")
            if not isinstance(model, nn.Module):
                raise TypeError(f"{name!r} must be a torch.nn.Module, not {type(model).__name__}")
        self.only: str | None = None  # the one model whose graph this is, without its name
        # add_module would refuse a name such as "train".
        private.children_of(self).update(models)

    def add(self, name: str, model: nn.Module) -> None:
        """Take one more model into the recording, which may be running."""
        private.children_of(self)[name] = model

    def keep(self, names: Collection[str]) -> None:
        """Leave the other models out of the recording, which may be running."""
        children = private.children_of(self)
        for name in children.keys() - names:
            del children[name]
        self.only = next(iter(names)) if len(names) == 1 else None


def root_of(model: nn.Module) -> nn.Module:
    if isinstance(model, Models) and model.only is not None:
        model = private.children_of(model)[model.only]
    return model
