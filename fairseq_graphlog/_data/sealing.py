"""Makes a tree of dataclasses read-only where it stands, which is quicker than copying it."""

from __future__ import annotations

import dataclasses
import functools
from enum import Enum
from types import MappingProxyType
from typing import Any, Callable, NoReturn

_NUMBERS = frozenset({int, float})


def seal(record: Any) -> Any:
    """Refuse all further assignments to this dataclass, its containers and those in them."""
    kind = type(record)
    if kind.__setattr__ is object.__setattr__:  # else it is sealed already
        sealed_kind, names = _plan(kind)
        for name in names:
            value = getattr(record, name)
            if value is not None:
                setattr(record, name, _frozen(value))
        record.__class__ = sealed_kind
    return record


def _frozen(value: Any) -> Any:
    return _freezer(type(value))(value)


@functools.lru_cache(maxsize=None)
def _freezer(kind: type) -> Callable[[Any], Any]:
    if kind is list:
        return lambda items: tuple([each if type(each) is int else _frozen(each) for each in items])
    if kind is dict:
        return _frozen_mapping
    if kind is set:
        return frozenset
    is_open = dataclasses.is_dataclass(kind) and kind.__setattr__ is object.__setattr__
    return seal if is_open else lambda value: value


def _frozen_mapping(items: dict[Any, Any]) -> Any:
    if not _NUMBERS.issuperset(map(type, items.values())):
        items = {key: _frozen(each) for key, each in items.items()}
    return MappingProxyType(items)


@functools.lru_cache(maxsize=None)
def _plan(kind: type) -> tuple[type, tuple[str, ...]]:
    """Return the read-only twin of a class, and the fields that may hold something mutable."""
    names = (each.name for each in dataclasses.fields(kind) if not _is_fixed(each))
    members = {"__slots__": (), "__setattr__": _refuse, "__delattr__": _refuse}
    return type(kind.__name__, (kind,), members), tuple(names)


def _is_fixed(field: dataclasses.Field[Any]) -> bool:
    return field.type in ("str", "str | None") or isinstance(field.default, (str, int, tuple, Enum))


def _refuse(record: object, name: str, *_: object) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot change {name!r}: a recording is read-only")
