"""An op's arguments by name: to show them, and to pass on those that torch drops."""

from __future__ import annotations

import functools
import math
from types import FrameType
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor

from .._data.graph import NO_ARGUMENTS, Argument, Arguments, Slice
from .compat import private
from .ops import Op
from .scopes.code import local_variables, running_frame
from .scopes.inventory import Inventory
from .scopes.stack import StackFrame
from .tensors import short_name

# Characters: enough for an option or an einsum's equation, and too few for a sentence.
_MAX_TEXT = 24
_MAX_SIZES = 8  # integers in a list or an index: more are data, and no shape
_NOT_OPTIONS = frozenset({Tensor, torch.nn.Parameter, type(None)})
_SCHEMA_TYPES = {
    bool: ("bool", "number", "Scalar"),
    int: ("int", "SymInt", "number", "Scalar", "float", "Tensor"),
    float: ("float", "number", "Scalar", "Tensor"),
    str: ("str", "Device"),
}


_HIDDEN = object()  # stands for a number that may come from the batch


def describe_arguments(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], may_show: Callable[[Any], bool]
) -> Arguments:
    """Return the scalars and short options of a call, as in `p=0.1, dim=-1, size=[?, 4]`."""
    if op.name in ("getitem", "setitem"):
        return _shared_index(tuple(_index(args[1], may_show)))
    if op.is_from_values:
        args, kwargs = (), {key: value for key, value in kwargs.items() if key != "data"}
    kinds = tuple(map(type, (*args, *kwargs.values()) if kwargs else args))
    if _NOT_OPTIONS.issuperset(kinds):
        return NO_ARGUMENTS
    shown = [None if type(each) in _NOT_OPTIONS else _censored(each, may_show) for each in args]
    for name, value in kwargs.items():
        shown.append(_censored(value, _always if value is op.defaults.get(name) else may_show))
    # The layers of a model repeat their calls. The kinds tell 1 from True.
    key = (kinds, *kwargs, *shown)
    if (known := op.descriptions.get(key)) is None:
        known = op.descriptions[key] = _labelled(op, kinds[: len(args)], shown, list(kwargs))
    return known


def _always(value: Any) -> bool:
    return True


def _censored(value: Any, may_show: Callable[[Any], bool]) -> Any:
    """Return what may be shown of an argument, in a form that can be hashed."""
    kind = type(value)
    if kind is bool or kind is torch.dtype or kind is torch.device:
        return value
    if kind is int or isinstance(value, float):
        return value if may_show(value) else _HIDDEN
    if kind is str:
        is_plain = len(value) <= _MAX_TEXT and value.isascii() and value.isprintable()
        return value if is_plain and may_show(value) else None
    is_short = isinstance(value, (list, tuple)) and 0 < len(value) <= _MAX_SIZES
    if is_short and all(type(each) is int for each in value):
        return tuple([each if may_show(each) else _HIDDEN for each in value])
    return None


def _labelled(op: Op, kinds: tuple[type, ...], values: list[Any], keywords: list[str]) -> Arguments:
    count = len(kinds)
    names = op.parameters or _builtin_parameters(op.name, kinds)
    if not names and count > 2 and set(kinds[1:]) == {int}:  # x.view(2, 3) is x.view([2, 3])
        values, count = [None, tuple(values[1:count]), *values[count:]], 2
        names = _builtin_parameters(op.name, (Tensor, tuple))
    labels = [*names[:count], *[""] * (count - len(names)), *keywords]
    shown = []
    for label, value in zip(labels, values):
        is_default = value is False and op.defaults.get(label) is False
        if value is not None and not is_default and not label.startswith("_"):
            shown.append(Argument(label, _option(value)))
    return Arguments(shown)


def dropped_arguments(
    op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType
) -> dict[str, Any]:
    """Recover what a torch function did not hand on to the mode, as `F.l1_loss` its `weight`."""
    passed = op.parameters[: len(args)]
    missing = [name for name in op.defaults if name not in kwargs and name not in passed]
    frame = running_frame(op.func.__code__, caller) if missing else None
    given = {} if frame is None else local_variables(frame)
    found = given.keys() & missing
    return {name: given[name] for name in sorted(found) if given[name] is not op.defaults[name]}


@functools.lru_cache(maxsize=1024)
def _builtin_parameters(name: str, types: tuple[type, ...]) -> tuple[str, ...]:
    """Take the names from the first overload of the ATen operator that fits."""
    for schema in _schemas(name):
        if len(schema) >= len(types) and all(map(_accepts, (t for _, t in schema), types)):
            return tuple(parameter for parameter, _ in schema)
    return ()


@functools.lru_cache(maxsize=1024)
def _schemas(name: str) -> list[list[tuple[str, str]]]:
    return [
        [(each.name, str(each.type)) for each in schema.arguments if not each.kwarg_only]
        for schema in private.operator_schemas(name)
    ]


def _accepts(declared: str, given: type) -> bool:
    if issubclass(given, Tensor):
        return "Tensor" in declared
    if issubclass(given, (list, tuple)):
        return "List" in declared
    return any(word in declared for word in _SCHEMA_TYPES.get(given, ("",)))


def _option(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:g}")  # as precise as it is shown
    if isinstance(value, tuple):
        return tuple(map(_option, value))
    if isinstance(value, (torch.dtype, torch.device)):
        return short_name(value)
    return None if value is _HIDDEN else value


@functools.lru_cache(maxsize=1024)
def _shared_index(parts: tuple[Any, ...]) -> Arguments:
    return Arguments([Argument("", parts)])


def _index(index: Any, may_show: Callable[[Any], bool]) -> list[Any]:
    if type(index) is tuple:
        return [part for each in index[:_MAX_SIZES] for part in _index(each, may_show)]
    if isinstance(index, slice):
        bounds = (index.start, index.stop, index.step)
        return [Slice(*("" if each is None else _index_item(each, may_show) for each in bounds))]
    return [_index_item(index, may_show)]


def _index_item(index: Any, may_show: Callable[[Any], bool]) -> int | str | None:
    if type(index) is int:
        return index if may_show(index) else None
    if index is Ellipsis:
        return "..."
    return "None" if index is None else type(index).__name__


def may_show(inventory: Inventory, place: StackFrame, value: Any) -> bool:
    """Tell whether a number or a string may be shown among the arguments of an op in this place.

    Literals are sought from the op's own frame out to its module's call, or to the user's line.
    """
    owner, kind = place.owner, type(value)
    key = (kind, value)
    frame: StackFrame | None = place
    while frame is not None and frame.owner is owner:
        if key in frame.code.constants:
            return True
        is_last = owner.module is None and not frame.code.is_library
        frame = None if is_last else frame.parent
    settings = () if owner.module is None else inventory.settings_of(owner.module)
    if value in settings and key in zip(map(type, settings), settings):
        return True
    return kind is float and not math.isfinite(value)
