"""Saves a model's tensors and attributes before a call, and restores what the call changed."""

from __future__ import annotations

import collections
import contextlib
import functools
from typing import Any, Collection, Container, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from .._capture.compat import private, shards, wrappers
from .._capture.containers import SCALARS
from .._capture.probe import Context, Probe
from .._capture.tensors import is_lazy, is_parameter
from .._data.graph import Kind
from .._data.walk import downstream_of, reachable, readers_of
from .._log import logger
from .objects import MUTABLE, HeldObjects, Snapshot, are_same

# The dicts in which torch registers a module's parameters, buffers, submodules and hooks.
_REGISTRIES = tuple(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))
_NOTHING = HeldObjects(())
_NO_TENSORS: Mapping[str, Any] = {}


class ModelState:
    """A snapshot of a model. Buffers are copied at once, other tensors just before a write."""

    def __init__(self, modules: Sequence[nn.Module], others: Collection[Any] = ()) -> None:
        """`others` are objects outside the model, which are restored if they hold tensors."""
        self._seen: dict[int, Snapshot] = {}
        self._registries: dict[int, dict[str, Any]] = {}  # a copy of each that is not empty, by id
        self._modules: dict[int, SavedModule] = {}
        chains = self._save_modules(modules)
        self._layers = [chain[0] for chain in chains]
        self._others = HeldObjects(others, self._seen)
        self._undo = contextlib.ExitStack()
        shards.keep_sharding(chains, self._undo)
        # Sharding swaps these weights and their storage itself, and must find them as it left them.
        self._sharded = [x for x in shards.find_managed_weights(chains) if x.is_sharded]
        sharded = {id(each) for x in self._sharded for each in (x.shard, *x.current_tensors())}
        self._tensors: dict[int, SavedTensor] = {}
        saved = self._modules.values()
        held = [x for each in saved for x in (*each.parameters.values(), *each.held.tensors)]
        unsharded = [x for x in held if x is not None and id(x) not in sharded]
        weights = self._save([x for x in unsharded if shards.partitioned_shape(x) is None])
        self._gradients = self._save([each.grad for each in weights if each.grad is not None])
        buffers = [x for each in saved for x in each.buffers.values() if x is not None]
        for buffer in self._save(buffers):
            buffer.copy_values()
        self._save(self._others.tensors)
        # What the modules hold beside tensors, modules and containers, such as generators.
        self.objects = [each for module in saved for each in module.held.objects]
        self._recorded: list[_RecurrentStates] = []
        self.probe = functools.partial(_RecurrentStates, self._recorded)

    def before_write(self, tensors: Sequence[Tensor]) -> None:
        """Copy the values of the model's tensors that share memory with these."""
        with private.disable_torch_function():
            for tensor in tensors:
                for saved in self._by_storage.get(storage_key(tensor), ()):
                    saved.copy_values()

    @functools.cached_property
    def _by_storage(self) -> dict[object, list[SavedTensor]]:
        found = collections.defaultdict(list)
        for saved in self._tensors.values():
            found[saved.layout[0]].append(saved)
        return found

    def before_backward(self) -> None:
        for saved in self._gradients:
            saved.copy_values()

    def restore(self) -> None:
        self._undo.close()
        written = {key for key, saved in self._tensors.items() if saved.restore()}
        # Asked first, since restoring the attributes hides that they had changed.
        modules, probe = self._modules, self._recorded.pop() if self._recorded else None
        changed = [key for key, each in modules.items() if each.has_changed_state(written, probe)]
        for each in modules.values():
            each.restore_tensors(self._tensors, written)
        self._warn_of_lost_values()
        if changed:
            self._restore_attributes(changed)
        for snapshot in self._others.changed():
            snapshot.restore()

    def _save_modules(self, modules: Sequence[nn.Module]) -> list[list[nn.Module]]:
        """Save these modules and any in their containers. Return each one's `chain_of`."""
        pending, known, layers = list(modules), set(map(id, modules)), []
        for module in pending:
            layers.append(wrappers.chain_of(module))
            if len(layers[-1]) == 1:  # not a wrapper
                saved = self._modules[id(module)] = SavedModule(
                    module, self._seen, self._registries
                )
                for hidden in saved.held.modules:
                    more = [] if id(hidden) in known else list(hidden.modules())
                    pending += [each for each in more if id(each) not in known]
                    known.update(map(id, more))
        return layers

    def _save(self, tensors: Iterable[Tensor]) -> list[SavedTensor]:
        """Save each tensor that is neither lazy nor saved yet, and return the records of all."""
        found = {id(tensor): tensor for tensor in tensors if not is_lazy(tensor)}
        for key, tensor in found.items():
            if key not in self._tensors:
                self._tensors[key] = SavedTensor(tensor)
        return list(map(self._tensors.__getitem__, found))

    def _warn_of_lost_values(self) -> None:
        lost = {key for key, each in self._tensors.items() if each.is_lost() and each.data.numel()}
        for saved in self._modules.values() if lost else ():
            kind = type(saved.module).__name__
            named = {**saved.attributes, **saved.parameters, **saved.buffers}
            labels = {id(x): f"a tensor that {kind} holds" for x in saved.held.tensors}
            labels.update({id(x): f"{kind}.{name}" for name, x in named.items()})
            message = "%s was written to by code that cannot be watched, and was not put back"
            for key in lost & labels.keys():
                logger.warning(message, labels[key])

    def _restore_attributes(self, changed: list[int]) -> None:
        """Restore these modules and their ancestors, which may keep a position in their state."""
        parents = collections.defaultdict(list)
        for module in self._layers:
            for child in private.children_of(module).values():
                parents[id(child)].append(id(module))
        known = set(map(id, self._layers)) | self._tensors.keys()
        for each in self._modules.values():
            known.update(map(id, (*each.parameters.values(), *each.buffers.values())))
            known.update(map(id, each.held.tensors))
        sharded = collections.defaultdict(list)
        for weight in self._sharded:
            for owner, name in weight.owners:
                sharded[id(owner)].append(name)
        grown = [key for key, each in self._modules.items() if each.has_new_layers()]
        around_new_layers = reachable(grown, parents.__getitem__)
        for key in reachable(changed, parents.__getitem__) & self._modules.keys():
            saved = self._modules[key]
            if key in around_new_layers or (key not in sharded and saved.has_new_weights(known)):
                saved.restore_tensor_holders(known)
            else:
                saved.restore_attributes(sharded.get(key, ()))


class _RecurrentStates(Probe):
    """Tells which tensors came from the batch. In an empty attribute, one is state and no cache."""

    def __init__(self, finished: list[_RecurrentStates], context: Context) -> None:
        super().__init__(context)
        self._finished = finished

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        self._finished.append(self)

    def is_state(self, old: Any, new: Any) -> bool:
        is_empty = old is None or (type(old) is Tensor and not old.numel())
        edge = self.context.tensors.edge_of(new) if is_empty and isinstance(new, Tensor) else None
        return edge is not None and edge[0] in self._from_batch

    @functools.cached_property
    def _from_batch(self) -> set[int]:
        nodes = self.context.recording.nodes
        inputs = (index for index, node in enumerate(nodes) if node.kind is Kind.INPUT)
        return downstream_of(readers_of(nodes), inputs)


class SavedModule:
    """What a module held, by reference. In the methods, tensors and modules go by their ids."""

    def __init__(
        self, module: nn.Module, seen: dict[int, Snapshot], registries: dict[int, Any]
    ) -> None:
        self.module = module
        self.kind = type(module)
        self.attributes = attributes = vars(module).copy()
        self._registries = registries
        for registry in filter(None, map(attributes.get, _REGISTRIES)):
            if isinstance(registry, dict):
                registries[id(registry)] = dict(registry.items())
        parameters, buffers = private.parameters_of(module), private.buffers_of(module)
        self.parameters = self._copy_of(parameters) if parameters else _NO_TENSORS
        self.buffers = self._copy_of(buffers) if buffers else _NO_TENSORS
        own = _own_values(attributes)
        self.held = HeldObjects(own, seen) if own else _NOTHING

    def _copy_of(self, registry: dict[str, Any]) -> Mapping[str, Any]:
        return self._registries.get(id(registry)) or dict(registry.items())  # TorchScript's

    def has_changed_state(self, written: Container[int], probe: _RecurrentStates | None) -> bool:
        """Tell whether a recurrent state, a container, an object or a tensor in one was changed."""
        held, now = self.held, vars(self.module)
        if held.snapshots:
            own = set(map(id, self.attributes.values()))
            if held.changed() or any(id(x) in written and id(x) not in own for x in held.tensors):
                return True
        if are_same(self.attributes.values(), now.values()):
            return False
        for name in {*self.attributes, *now} - private.TORCH_ATTRIBUTES:
            old, new = self.attributes.get(name), now.get(name)
            if probe and name in self.attributes and probe.is_state(old, new):
                return True
            if old is not new and (
                isinstance(old, MUTABLE)
                or held.had_tensors(old)
                or (not isinstance(new, Tensor) and HeldObjects([new]).tensors)
            ):
                return True
        return False

    def has_new_layers(self) -> bool:
        """Tell whether the call registered a submodule, a parameter or a hook."""
        return any(
            len(each) > len(self._registries.get(id(each), ()))
            for each in map(self.attributes.get, _REGISTRIES)
            if isinstance(each, dict) and each is not private.buffers_of(self.module)
        )

    def has_new_weights(self, known: Container[int]) -> bool:
        """Tell whether the call gave it a parameter, a buffer or an unregistered layer."""
        module = self.module
        registered = (*private.parameters_of(module).values(), *private.buffers_of(module).values())
        is_new = (each is not None and id(each) not in known for each in registered)
        return any(is_new) or _holds_new_weights(_own_values(vars(module)), known)

    def restore_tensors(self, saved: Container[int], written: Container[int]) -> None:
        """Restore the mode, and put each saved tensor under its old name. New tensors stay."""
        module, attributes, now = self.module, self.attributes, vars(self.module)
        if "training" in attributes:
            now["training"] = attributes["training"]
        if not (self.parameters or self.buffers or self.held.tensors):
            return
        parameters = private.parameters_of(module)
        for name, tensor in self.parameters.items():
            if name not in parameters and id(tensor) in saved:
                self._restore_structure()
        stores = [(parameters, self.parameters), (private.buffers_of(module), self.buffers)]
        if self.held.tensors:  # an empty one stands for a cache that is yet to be made
            stores.append(
                (now, {k: x for k, x in attributes.items() if id(x) in saved and x.numel()})
            )
        was_changed = False
        for store, before in stores:
            for name, tensor in before.items():
                if id(tensor) in saved and (name not in store or store[name] is not tensor):
                    store[name], was_changed = tensor, True
                was_changed |= id(tensor) in written
        if was_changed:  # a flag such as `initialised` must agree with the tensors
            now.update({name: x for name, x in attributes.items() if type(x) in SCALARS})

    def restore_attributes(self, sharded: Collection[str]) -> None:
        """Restore all plain attributes but the sharded weights, so that they agree again."""
        for snapshot in self.held.changed():
            snapshot.restore()
        now = vars(self.module)
        kept = {name: now[name] for name in (*sharded, *private.TORCH_ATTRIBUTES) if name in now}
        now.clear()
        now.update({k: v for k, v in self.attributes.items() if k not in sharded}, **kept)

    def restore_tensor_holders(self, known: Container[int]) -> None:
        """Restore only the containers that held tensors. The rest may describe new layers."""
        now, is_restored = vars(self.module), False
        for each in self.held.changed():
            if (each.owner or each).had_tensors and not _holds_new_weights(each.item, known):
                each.restore()
                is_restored = True
        for name, old in self.attributes.items():
            new = now.get(name)
            if new is not old and self.held.had_tensors(old) and not _holds_new_weights(new, known):
                now[name], is_restored = old, True
        if is_restored:  # a number may be a position in such a container
            now.update({k: v for k, v in self.attributes.items() if type(v) in (int, float)})

    def _restore_structure(self) -> None:
        """Undo pruning or a parametrization, which move a weight and add hooks or a class."""
        self.module.__class__ = self.kind
        vars(self.module).clear()
        vars(self.module).update(self.attributes)
        for registry in map(self.attributes.get, _REGISTRIES):
            if isinstance(registry, dict):
                registry.clear()
                registry.update(self._registries.get(id(registry), {}))


def _own_values(attributes: dict[str, Any]) -> list[Any]:
    """Return the attributes that may hold state: not torch's own, nor scalars or tuples of them."""
    found = []
    for name in private.own_names(attributes):
        kind = type(value := attributes[name])
        if not (kind in SCALARS or (kind is tuple and SCALARS.issuperset(map(type, value)))):
            found.append(value)
    return found


def _holds_new_weights(value: Any, known: Container[int]) -> bool:
    held = HeldObjects([value])
    return any(id(x) not in known for x in (*held.modules, *filter(is_parameter, held.tensors)))


class SavedTensor:
    """A tensor's storage, layout and gradient. Its values are copied only by `copy_values`."""

    __slots__ = ("data", "grad", "layout", "requires_grad", "tensor", "values", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.data = tensor.data  # an alias, which outlives `tensor.data = ...`
        self.layout = _layout(tensor)
        self.requires_grad = tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None
        self.version = private.version_of(tensor)
        self.values: Tensor | None = None

    def copy_values(self) -> None:
        if self.values is None and not self.data.is_meta:
            self.values = self.data.clone()

    def is_lost(self) -> bool:
        """Tell whether it was written to before its values were copied."""
        was_written = private.version_of(self.tensor) != self.version
        return was_written and self.values is None and not self.data.is_meta

    def restore(self) -> bool:
        """Restore the tensor, and tell whether its values had changed."""
        tensor, data, values = self.tensor, self.data, self.values
        changed = values is not None and not _same_values(values, data)
        if values is not None and changed:
            with torch.inference_mode(data.is_inference()):
                _without_repeats(data, data).copy_(_without_repeats(values, data))
        if _layout(tensor) != self.layout:
            tensor.data, changed = data, True
        if not (self.requires_grad or tensor.is_leaf) and private.base_of(tensor) is None:
            tensor.detach_()  # a buffer that was updated in place from an activation
        if tensor.is_leaf:
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            if tensor.grad is not self.grad:
                tensor.grad = self.grad
        return changed


def storage_key(tensor: Tensor) -> int:
    """Return a number that the tensors with this one's storage share."""
    storage = private.storage_of(tensor)
    return id(tensor) if storage is None else int(private.address_of(storage))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    """Return the `storage_key`, followed by how the values lie in that storage."""
    key = storage_key(tensor)
    if key == id(tensor) or tensor.is_nested:
        return (key,)
    return (key, tensor.dtype, *tensor.shape, *tensor.stride())


def _without_repeats(tensor: Tensor, like: Tensor) -> Tensor:
    """Cut the axes along which `like` is expanded to size 1, or torch refuses to write to it."""
    strides = like.stride() if like.layout is torch.strided and not like.is_nested else ()
    for dim, stride in enumerate(strides):
        if not stride and tensor.shape[dim]:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _same_values(one: Tensor, other: Tensor) -> bool:
    try:
        return one.equal(other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
    except RuntimeError:  # sparse tensors
        return False
