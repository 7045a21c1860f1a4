"""Saves one module's attributes, and restores them."""

from __future__ import annotations

import itertools
from typing import Any, Collection, Container, Iterator

from torch import Tensor, nn

from ..._capture.compat import private
from ..._capture.containers import SCALARS
from ..._capture.tensors import is_parameter
from .objects import MUTABLE, HeldObjects, Snapshot, are_same

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
# The dicts in which torch registers a module's parameters, buffers, submodules and hooks.
_REGISTRIES = tuple(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))
_NOTHING = HeldObjects(())


class SavedModule:
    """What a module held, by reference. In the methods, tensors and modules go by their ids."""

    def __init__(self, module: nn.Module, seen: dict[int, Snapshot]) -> None:
        self.module = module
        self.kind = type(module)
        self.keeps_batch = False  # the call left a result of the batch in an empty attribute
        self.attributes = attributes = vars(module).copy()
        self.parameters = dict(private.parameters_of(module).items())
        self.buffers = dict(private.buffers_of(module).items())
        filled = filter(None, map(attributes.get, _REGISTRIES))
        self._registries = {id(each): dict(each) for each in filled if isinstance(each, dict)}
        own = _own_values(attributes)
        self.held = HeldObjects(own, seen) if own else _NOTHING

    def filled_attributes(self) -> Iterator[Tensor]:
        """Yield the tensors in plain attributes that were None or empty."""
        now = vars(self.module)
        if are_same(self.attributes.values(), now.values()):
            return
        for name, old in self.attributes.items():
            is_empty = old is None or (type(old) is Tensor and not old.numel())
            if is_empty and isinstance(new := now.get(name), Tensor):
                yield new

    def has_changed_state(self, written: Container[int]) -> bool:
        """Tell whether a recurrent state, a container, an object or a tensor in one was changed."""
        held, now = self.held, vars(self.module)
        if self.keeps_batch:
            return True
        if held.snapshots:
            own = set(map(id, self.attributes.values()))
            if held.changed() or any(id(x) in written and id(x) not in own for x in held.tensors):
                return True
        if are_same(self.attributes.values(), now.values()):
            return False
        for name in {*self.attributes, *now} - _TORCH_ATTRIBUTES:
            old, new = self.attributes.get(name), now.get(name)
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
        kept = {name: now[name] for name in (*sharded, *_TORCH_ATTRIBUTES) if name in now}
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
    names = itertools.filterfalse(_TORCH_ATTRIBUTES.__contains__, attributes)
    values = list(map(attributes.get, names))
    if SCALARS.issuperset(map(type, values)):  # as in most modules
        return []
    others = [value for value in values if type(value) not in SCALARS]
    return [x for x in others if type(x) is not tuple or not SCALARS.issuperset(map(type, x))]


def _holds_new_weights(value: Any, known: Container[int]) -> bool:
    held = HeldObjects([value])
    return any(id(x) not in known for x in (*held.modules, *filter(is_parameter, held.tensors)))
