"""Saves the containers and plain objects that a model holds, and puts their contents back."""

from __future__ import annotations

import collections
import contextlib
import copy
import io
import itertools
import operator
import queue
import threading
from typing import Any, Callable, Collection, Iterable

from torch import Tensor, nn

from ..compat import private
from ..containers import CLOSED, SCALARS, slots_of

MUTABLE = (list, dict, set, collections.deque)
_CONTAINERS = (*MUTABLE, tuple, frozenset)
# Other threads, or torch's own machinery, rely on what these hold.
_SHARED = (*CLOSED, io.IOBase, queue.Queue, threading.Thread, threading.Condition, threading.Event)
_FRAMEWORKS = ("torch", "fairscale")

_MAX_DEPTH = 10
_MAX_ITEMS = 50_000  # under one module
_LONG = 1000  # a longer container that starts with a number or a string is taken for a table
_UNSET = object()


class Snapshot:
    """The items and attributes of one container or object, by reference."""

    __slots__ = ("attributes", "held_tensors", "item", "keys", "owner", "slots", "values")

    def __init__(self, item: Any, owner: Snapshot | None = None) -> None:
        self.item = item
        self.owner = owner  # the nearest plain object around a container
        self.held_tensors = False  # at any depth
        base = _base_of(type(item))
        self.keys = list(base.keys(item)) if base and isinstance(item, dict) else []
        self.values = list(base.values(item) if self.keys else base.__iter__(item)) if base else []
        self.attributes = dict(_attributes_of(item))
        self.slots = [_read(slot, item) for slot in slots_of(type(item)).values()]

    def contents(self) -> Iterable[Any]:
        values = () if _is_table(self.values) else self.values
        return itertools.chain(values, self.attributes.values(), self.slots)

    def has_changed(self) -> bool:
        now = Snapshot(self.item)
        return not (
            are_same(self.values, now.values)
            and are_same(self.keys, now.keys)
            and are_same(self.attributes.values(), now.attributes.values())
            and are_same(self.slots, now.slots)
        )

    def twin(self, replace: Callable[[Any], Any]) -> Any:
        """Make another of its class, without asking that class, from replacements for its parts."""
        kind = type(self.item)
        base, values = _base_of(kind) or object, list(map(replace, self.values))
        twin = copy.copy(self)
        twin.item = base.__new__(kind, *([values] if base in (tuple, frozenset) else []))
        twin.values, twin.slots = values, list(map(replace, self.slots))
        twin.attributes = {name: replace(value) for name, value in self.attributes.items()}
        twin.restore()
        return twin.item

    def restore(self) -> None:
        """Go through the built-in class, since a subclass may refuse or react to a change."""
        item, base = self.item, _base_of(type(self.item))
        if base and isinstance(item, MUTABLE):
            base.clear(item)
            if isinstance(item, dict):
                for key, value in zip(self.keys, self.values):
                    base.__setitem__(item, key, value)
            else:
                getattr(base, "update" if base is set else "extend")(item, self.values)
        _attributes_of(item).clear()
        _attributes_of(item).update(self.attributes)
        for slot, value in zip(slots_of(type(item)).values(), self.slots):
            with contextlib.suppress(AttributeError):  # it is unset already
                slot.__delete__(item) if value is _UNSET else slot.__set__(item, value)


class Held:
    """All that can be reached from some values without entering a module."""

    def __init__(self, values: Iterable[Any], seen: dict[int, Snapshot] | None = None) -> None:
        """What is in `seen` belongs to an earlier holder. What is found here is added to it."""
        self.snapshots: list[Snapshot] = []
        self.tensors: list[Tensor] = []
        self.modules: list[nn.Module] = []
        self.objects: list[Any] = []  # all else but containers
        self._seen = {} if seen is None else seen
        self._budget = _MAX_ITEMS
        self._visit(values, None, 0)

    def held_tensors(self, value: Any) -> bool:
        """Tell whether this container or object had any tensor in it when it was saved."""
        return id(value) in self._seen and self._seen[id(value)].held_tensors

    def changed(self) -> list[Snapshot]:
        changed = [each for each in self.snapshots if each.has_changed()]
        owners = {each.owner for each in changed if each.owner is not None}
        others = {each for each in owners if not _is_state(each)}
        return [each for each in changed if each.owner not in others]

    def _visit(self, values: Iterable[Any], owner: Snapshot | None, depth: int) -> bool:
        has_tensors = False
        for value in values:
            if type(value) in SCALARS:
                continue
            if depth and self._budget <= 0:
                break
            self._budget -= 1
            if issubclass(type(value), Tensor):  # isinstance would wake a lazy proxy
                self.tensors.append(value)
                has_tensors = True
            elif issubclass(type(value), nn.Module):
                self.modules.append(value)
            else:
                has_tensors |= self._open(value, owner, depth)
        return has_tensors

    def _open(self, item: Any, owner: Snapshot | None, depth: int) -> bool:
        if id(item) in self._seen or depth == _MAX_DEPTH:
            return self.held_tensors(item)
        is_container = _base_of(type(item)) is not None
        if not is_container:
            self.objects.append(item)
            if _is_shared(type(item)):
                return False
        elif owner is not None and _is_table(item):  # a vocabulary, which is slow to compare
            return False
        saved = self._seen[id(item)] = Snapshot(item, owner)
        if not is_container:
            saved.owner = saved
        self.snapshots.append(saved)
        saved.held_tensors = self._visit(saved.contents(), saved.owner, depth + 1)
        return saved.held_tensors


def are_same(ones: Collection[Any], others: Collection[Any]) -> bool:
    return len(ones) == len(others) and all(map(operator.is_, ones, others))


def _is_state(saved: Snapshot) -> bool:
    """A writer, a progress bar or a loader with a thread of its own is no state of a model."""
    has_thread = any(issubclass(type(each), threading.Thread) for each in saved.contents())
    return not has_thread and (saved.held_tensors or bool(Held([saved.item]).tensors))


def _is_table(container: Any) -> bool:
    base = _base_of(type(container))
    if base.__len__(container) <= _LONG:
        return False
    values = base.values(container) if isinstance(container, dict) else base.__iter__(container)
    first = next(iter(values))
    return first is not None and type(first) in SCALARS


@private.by_class
def _base_of(kind: type) -> Any:
    """Return the built-in container that a class is or extends, or None."""
    return next((x for x in (collections.OrderedDict, *_CONTAINERS) if issubclass(kind, x)), None)


@private.by_class
def _is_shared(kind: type) -> bool:
    return issubclass(kind, _SHARED) or str(kind.__module__).partition(".")[0] in _FRAMEWORKS


def _attributes_of(item: Any) -> dict[str, Any]:
    if not type(item).__dictoffset__:
        return {}
    try:
        stored = object.__getattribute__(item, "__dict__")
    except (AttributeError, TypeError):
        return {}
    # A dict whose keys are its attributes may be its own `__dict__`.
    return stored if type(stored) is dict else {}


def _read(slot: Any, item: Any) -> Any:
    try:
        return slot.__get__(item)
    except AttributeError:
        return _UNSET
