"""Saves one module's attributes, and puts them back."""

from __future__ import annotations

from typing import Any, Collection, Container, Iterator

from torch import Tensor, nn

from ..compat import private
from ..containers import SCALARS
from ..tensors import is_parameter
from .held import MUTABLE, Held, Snapshot, are_same

_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))
_TORCHS_STORES = tuple(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))
_NOTHING = Held(())


class SavedModule:
    """What a module held, by reference."""

    def __init__(self, module: nn.Module, seen: dict[int, Snapshot]) -> None:
        self.module = module
        self.kind = type(module)
        self.remembers_batch = False
        self.attributes = attributes = vars(module).copy()
        self.parameters = dict(private.parameters_of(module).items())
        self.buffers = dict(private.buffers_of(module).items())
        own = _own_values(attributes)
        self.held = Held(own, seen) if own else _NOTHING
        self._filled = {
            name: dict(store)
            for name in _TORCHS_STORES
            if (store := attributes.get(name)) and isinstance(store, dict)
        }

    def restore_structure(self) -> None:
        """Pruning and its kin move a weight, and add hooks, buffers or a class that compute it."""
        self.module.__class__ = self.kind
        vars(self.module).clear()
        vars(self.module).update(self.attributes)
        for name in _TORCHS_STORES:
            if isinstance(store := self.attributes.get(name), dict):
                store.clear()
                store.update(self._filled.get(name, {}))

    def restore_flags(self) -> None:
        """A flag such as `initialised` must agree with the tensors that it describes."""
        vars(self.module).update({k: v for k, v in self.attributes.items() if type(v) in SCALARS})

    def filled_attributes(self) -> Iterator[Tensor]:
        """Yield the tensors in plain attributes that were None or empty."""
        now = vars(self.module)
        for name, old in self.attributes.items():
            is_empty = old is None or (type(old) is Tensor and not old.numel())
            if is_empty and isinstance(new := now.get(name), Tensor):
                yield new

    def holds_other_state(self, written: Container[int]) -> bool:
        """Tell whether a memory, a container, an object or a tensor in one was changed."""
        if self.remembers_batch:
            return True
        held, now = self.held, vars(self.module)
        if held.snapshots:
            own = set(map(id, self.attributes.values()))
            if held.changed() or any(id(x) in written and id(x) not in own for x in held.tensors):
                return True
        if are_same(self.attributes.values(), now.values()):
            return False
        for name in {*self.attributes, *now} - _TORCHS_ATTRIBUTES:
            old, new = self.attributes.get(name), now.get(name)
            if old is not new and (
                isinstance(old, MUTABLE)
                or held.held_tensors(old)
                or (not isinstance(new, Tensor) and Held([new]).tensors)
            ):
                return True
        return False

    def has_new_layers(self) -> bool:
        """Tell whether the call gave it a submodule, a parameter or a hook."""
        stores = (
            (self.attributes.get(name), self._filled.get(name, ())) for name in _TORCHS_STORES
        )
        buffers = private.buffers_of(self.module)
        return any(now and now is not buffers and len(now) > len(old) for now, old in stores)

    def was_built(self, known: Container[int]) -> bool:
        """Tell whether the call gave the module itself anything that is going to stay."""
        module = self.module
        registered = (*private.parameters_of(module).values(), *private.buffers_of(module).values())
        is_new = (each is not None and id(each) not in known for each in registered)
        return any(is_new) or _has_new_parts(_own_values(vars(module)), known)

    def roll_back(self, managed: Collection[str]) -> None:
        """Put back all of its attributes together, so that they agree with each other."""
        for snapshot in self.held.changed():
            snapshot.restore()
        now = vars(self.module)
        kept = {name: now[name] for name in (*managed, *_TORCHS_ATTRIBUTES) if name in now}
        now.clear()
        now.update({k: v for k, v in self.attributes.items() if k not in managed}, **kept)

    def roll_back_memory(self, known: Container[int]) -> None:
        """Put back only what held tensors before, since the rest may describe what was built."""
        now, is_restored = vars(self.module), False
        for snapshot in self.held.changed():
            if (snapshot.owner or snapshot).held_tensors and not _has_new_parts(
                snapshot.item, known
            ):
                snapshot.restore()
                is_restored = True
        for name, old in self.attributes.items():
            new = now.get(name)
            if new is not old and self.held.held_tensors(old) and not _has_new_parts(new, known):
                now[name], is_restored = old, True
        if is_restored:  # with the position in it
            now.update({k: v for k, v in self.attributes.items() if type(v) in (int, float)})


def _own_values(attributes: dict[str, Any]) -> list[Any]:
    names = attributes.keys() - _TORCHS_ATTRIBUTES
    return [value for name in names if type(value := attributes[name]) not in SCALARS]


def _has_new_parts(value: Any, known: Container[int]) -> bool:
    held = Held([value])
    return any(id(x) not in known for x in (*held.modules, *filter(is_parameter, held.tensors)))
