"""Saves, restores and copies the containers and plain objects that a model or a batch holds."""

from __future__ import annotations

import collections
import contextlib
import copy
import io
import itertools
import operator
import queue
import threading
import types
from typing import Any, Callable, Collection, Iterable

from torch import Tensor, nn

from .._capture.compat import private
from .._capture.containers import (
    NEVER_OPENED,
    SCALARS,
    attributes_of,
    contents_of,
    find_tensors,
    slot_values,
    slots_of,
    walk,
)
from .._data.walk import reachable

MUTABLE = (list, dict, set, collections.deque)
_CONTAINERS = (collections.OrderedDict, *MUTABLE, tuple, frozenset)
# Other threads, or torch's own machinery, rely on what these hold.
_SHARED = (io.IOBase, queue.Queue, threading.Thread, threading.Condition, threading.Event)
_FRAMEWORKS = ("torch", "fairscale")

# Limits on the time that saving takes, since a module may hold a task with all its data.
_MAX_DEPTH = 10
_MAX_ITEMS = 50_000  # under one module
_MIN_TABLE_SIZE = 1001


class Snapshot:
    """The items and attributes of one container or object, by reference."""

    __slots__ = ("attributes", "had_tensors", "item", "keys", "owner", "slots", "values")

    def __init__(self, item: Any) -> None:
        self.item = item
        self.owner: Snapshot | None = None  # the nearest plain object: this one, or one around it
        self.had_tensors = False  # at any depth
        base = _base_of(type(item))
        self.keys = list(base.keys(item)) if base and isinstance(item, dict) else []
        self.values = list(base.values(item) if self.keys else base.__iter__(item)) if base else []
        self.attributes = _plain_attributes(item).copy()
        self.slots = slot_values(item)

    def contents(self) -> Iterable[Any]:
        values = () if _is_table(self.values) else self.values
        return itertools.chain(values, self.attributes.values(), self.slots.values())

    def has_changed(self) -> bool:
        now = Snapshot(self.item)
        return not (
            are_same(self.values, now.values)
            and are_same(self.keys, now.keys)
            and are_same(self.attributes.values(), now.attributes.values())
            and are_same(self.slots, now.slots)
            and are_same(self.slots.values(), now.slots.values())
        )

    def copy_with(self, replace: Callable[[Any], Any]) -> Any:
        """Copy the item, with `replace(part)` for each part. No code of its class is run."""
        kind = type(self.item)
        base, values = _base_of(kind) or object, list(map(replace, self.values))
        new = copy.copy(self)
        new.item = base.__new__(kind, *([values] if base in (tuple, frozenset) else []))
        new.values, new.slots = values, {name: replace(x) for name, x in self.slots.items()}
        new.attributes = {name: replace(x) for name, x in self.attributes.items()}
        new.restore()
        return new.item

    def restore(self) -> None:
        """Write the saved contents back with the built-in class's methods, not a subclass's."""
        item, base = self.item, _base_of(type(self.item))
        if base and isinstance(item, MUTABLE):
            base.clear(item)
            if isinstance(item, dict):
                for key, value in zip(self.keys, self.values):
                    base.__setitem__(item, key, value)
            else:
                getattr(base, "update" if base is set else "extend")(item, self.values)
        _plain_attributes(item).clear()
        _plain_attributes(item).update(self.attributes)
        for name in slot_values(item):
            slots_of(type(item))[name].__delete__(item)
        for name, value in self.slots.items():
            slots_of(type(item))[name].__set__(item, value)


class HeldObjects:
    """Finds all that can be reached from some values without entering a module, and saves it."""

    def __init__(self, values: Collection[Any], seen: dict[int, Snapshot] | None = None) -> None:
        """`seen` has the snapshots of earlier searches, by id. They are skipped, and ours added."""
        self.snapshots: list[Snapshot] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.objects: list[Any] = []  # all else but containers
        self._seen = {} if seen is None else seen
        root = list(values)
        unopened: dict[int, Iterable[Any]] = {id(root): root}
        holders = collections.defaultdict(list)

        def contents(item: Any) -> Iterable[tuple[int, Any]]:
            return enumerate(x for x in unopened.pop(id(item), ()) if type(x) not in SCALARS)

        budget = max(_MAX_ITEMS, len(root))
        for container, _, item, depth in walk(root, contents, budget, budget):
            holders[id(item)].append(id(container))
            if issubclass(type(item), Tensor):  # isinstance would wake a lazy proxy
                self.tensors.append(item)
            elif issubclass(type(item), nn.Module):
                self.modules.append(item)
            elif 0 < depth <= _MAX_DEPTH and (snapshot := self._save(item, container)):
                unopened[id(item)] = snapshot.contents()
        seeds = [*map(id, self.tensors), *filter(self._had_tensors, holders)]
        for key in reachable(seeds, holders.__getitem__):
            if key in self._seen:
                self._seen[key].had_tensors = True

    def had_tensors(self, value: Any) -> bool:
        """Tell whether this container or object had any tensor in it when it was saved."""
        return self._had_tensors(id(value))

    def changed(self) -> list[Snapshot]:
        """Return the snapshots to restore: those that changed, and are part of a model's state."""
        changed = [each for each in self.snapshots if each.has_changed()]
        skipped = {x for x in {each.owner for each in changed} if x and not _is_model_state(x)}
        return [each for each in changed if each.owner not in skipped]

    def _had_tensors(self, key: int) -> bool:
        return key in self._seen and self._seen[key].had_tensors

    def _save(self, item: Any, container: Any) -> Snapshot | None:
        """Return a new snapshot of the item, or None if it has one or is to be left alone."""
        if id(item) in self._seen:
            return None
        owner = self._seen[id(container)].owner if id(container) in self._seen else None
        is_object = _base_of(type(item)) is None
        if is_object:
            self.objects.append(item)
        if _is_shared(type(item)) if is_object else owner and _is_table(item):
            return None
        snapshot = self._seen[id(item)] = Snapshot(item)
        snapshot.owner = snapshot if is_object else owner
        self.snapshots.append(snapshot)
        return snapshot


def are_same(ones: Collection[Any], others: Collection[Any]) -> bool:
    """Tell whether two collections hold the very same objects, in the same order."""
    return len(ones) == len(others) and all(map(operator.is_, ones, others))


def _is_model_state(saved: Snapshot) -> bool:
    """Tell whether an object holds tensors and no thread, unlike a logger or a data loader."""
    has_thread = any(issubclass(type(each), threading.Thread) for each in saved.contents())
    return not has_thread and (saved.had_tensors or bool(HeldObjects([saved.item]).tensors))


def _is_table(container: Any) -> bool:
    """Tell whether this is a long run of numbers or strings, such as a vocabulary: slow to walk."""
    base = _base_of(type(container))
    if base.__len__(container) < _MIN_TABLE_SIZE:
        return False
    values = base.values(container) if isinstance(container, dict) else base.__iter__(container)
    first = next(iter(values))
    return first is not None and type(first) in SCALARS


@private.cached_by_class
def _base_of(kind: type) -> Any:
    """Return the built-in container that a class is or extends, or None."""
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


@private.cached_by_class
def _is_shared(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return issubclass(kind, (*NEVER_OPENED, *_SHARED)) or package in _FRAMEWORKS


def _plain_attributes(item: Any) -> dict[str, Any]:
    # A dict whose keys are its attributes may be its own `__dict__`.
    return stored if type(stored := attributes_of(item)) is dict else {}


def copied(item: Any, memo: dict[int, Any], shared: list[Any]) -> Any:
    """Return `copy.deepcopy(item, memo)`. A part that refuses is kept, and added to `shared`."""
    if _try_deepcopy(item, memo):
        return memo.get(id(item), item)
    if not isinstance(item, Tensor) and (type(item) in _CONTAINERS or find_tensors(item)):
        memo[id(item)] = item  # for a part that refers back to it
        for _, part in contents_of(item):
            copied(part, memo, shared)
        del memo[id(item)]
        if _try_deepcopy(item, memo):
            return memo.get(id(item), item)
        with contextlib.suppress(TypeError):  # a class written in C
            return memo.setdefault(id(item), _rebuilt(item, memo))
    shared.append(item)
    return memo.setdefault(id(item), item)


def _try_deepcopy(item: Any, memo: dict[int, Any]) -> bool:
    """Put a copy of the item into `memo`, unless it is immutable. Tell whether that worked."""
    memo.setdefault(id(memo), [])  # deepcopy keeps the originals alive here
    size = len(memo)
    try:
        copy.deepcopy(item, memo)
    except Exception:  # noqa: BLE001 - a class refuses with any error that it likes
        while len(memo) > size:  # these copies are half made
            memo.popitem()
        return False
    return True


def _rebuilt(item: Any, memo: dict[int, Any]) -> Any:
    if isinstance(item, types.MappingProxyType):
        return types.MappingProxyType({key: memo.get(id(x), x) for key, x in item.items()})
    return Snapshot(item).copy_with(lambda part: memo.get(id(part), part))
