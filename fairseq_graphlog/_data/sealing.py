"""Makes a tree of dataclasses read-only where it stands, which is quicker than copying it."""

from __future__ import annotations

import dataclasses
import functools
from enum import Enum
from types import MappingProxyType
from typing import Any, NoReturn

_FIXED = frozenset({int, float, str, bool, tuple, frozenset, type(None)})
_FIXED_ANNOTATIONS = ("str", "str | None", "Shape", "Condition | None")


def seal(value: Any) -> Any:
    """Return the value, with all further changes to it and to what it holds refused."""
    kind: type = type(value)
    if kind is list:
        return tuple([each if type(each) in _FIXED else seal(each) for each in value])
    if kind is dict:
        if not _FIXED.issuperset(map(type, value.values())):
            value = {key: seal(each) for key, each in value.items()}
        return MappingProxyType(value)
    if kind is set:
        return frozenset(value)
    sealed_kind, names = _plan(kind)
    if sealed_kind is not None:
        for name in names:
            if (held := getattr(value, name)) is not None:
                setattr(value, name, seal(held))
        value.__class__ = sealed_kind
    return value


@functools.lru_cache(maxsize=None)
def _plan(kind: type) -> tuple[type | None, tuple[str, ...]]:
    """Return the read-only twin of a class, and the fields that may hold something mutable."""
    if not dataclasses.is_dataclass(kind) or kind.__setattr__ is not object.__setattr__:
        return None, ()
    names = (each.name for each in dataclasses.fields(kind) if not _is_fixed(each))
    members = {"__slots__": (), "__setattr__": _refuse, "__delattr__": _refuse}
    return type(kind.__name__, (kind,), members), tuple(names)


def _is_fixed(field: dataclasses.Field[Any]) -> bool:
    return field.type in _FIXED_ANNOTATIONS or isinstance(field.default, (str, int, tuple, Enum))


def _refuse(record: object, name: str, *_: object) -> NoReturn:
    raise dataclasses.FrozenInstanceError(f"cannot change {name!r}: a recording is read-only")
