"""An op's arguments by name: to show them, and to pass on those that torch drops."""

from __future__ import annotations

import functools
from types import FrameType, FunctionType
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from .compat import private
from .ops import Op
from .scopes.stack import local_variables

_MAX_TEXT = 24
_MAX_SIZES = 8
_NOT_OPTIONS = frozenset({Tensor, torch.nn.Parameter, type(None)})
_SIMPLE = _NOT_OPTIONS | {bool, int, float, str, torch.dtype}
_SCHEMA_TYPES = {
    bool: ("bool", "number", "Scalar"),
    int: ("int", "SymInt", "number", "Scalar", "float", "Tensor"),
    float: ("float", "number", "Scalar", "Tensor"),
    str: ("str", "Device"),
}


def describe_arguments(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Return the scalars and short options of a call, as in `p=0.1, dim=-1`."""
    if op.name in ("getitem", "setitem"):
        return f"[{_index(args[1])}]"
    if op.is_from_values:
        args, kwargs = (), {key: value for key, value in kwargs.items() if key != "data"}
    values = (*args, *kwargs.values())
    kinds = tuple(map(type, values))
    if _NOT_OPTIONS.issuperset(kinds):
        return ""
    if not _SIMPLE.issuperset(kinds):
        return _labelled(op, args, kwargs)
    # The layers of a model repeat their calls. The kinds tell 1 from True.
    key = (
        kinds,
        *kwargs,
        *[value for value, kind in zip(values, kinds) if kind not in _NOT_OPTIONS],
    )
    if key not in op.descriptions:
        op.descriptions[key] = _labelled(op, args, kwargs)
    return op.descriptions[key]


def _labelled(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    defaults: Mapping[str, Any] = {}
    names: Sequence[str] = ()
    if isinstance(op.func, FunctionType):
        names, defaults = _python_parameters(op.func)
    if not names:
        names = _builtin_parameters(op.name, tuple(map(type, args)))
    if not names and len(args) > 2 and all(type(value) is int for value in args[1:]):
        args = (args[0], args[1:])  # x.view(2, 3) is x.view([2, 3])
        names = _builtin_parameters(op.name, (Tensor, tuple))
    labels = [*names[: len(args)], *[""] * (len(args) - len(names)), *kwargs]
    shown = []
    for label, value in zip(labels, [*args, *kwargs.values()]):
        text = _option(value)
        is_default = value is False and defaults.get(label) is False
        if text is not None and not is_default and not label.startswith("_"):
            shown.append(f"{label}={text}" if label else text)
    return ", ".join(shown)


def dropped_arguments(
    func: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType
) -> dict[str, Any]:
    """Recover what a torch function did not hand on to the mode, as `F.l1_loss` its `weight`."""
    positional, defaults = _python_parameters(func)
    passed = positional[: len(args)]
    missing = [name for name in defaults if name not in kwargs and name not in passed]
    if not missing:
        return {}
    frame: FrameType | None = caller
    for _ in range(3):  # handle_torch_function lies in between, and on 1.13 one frame more
        if frame is None or frame.f_code is func.__code__:
            break
        frame = frame.f_back
    if frame is None or frame.f_code is not func.__code__:
        return {}
    given = local_variables(frame)
    return {name: given[name] for name in missing if given[name] is not defaults[name]}


@functools.lru_cache(maxsize=1024)
def _python_parameters(func: FunctionType) -> tuple[tuple[str, ...], dict[str, Any]]:
    code = func.__code__
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(func.__defaults__ or ())))
    defaults.update(func.__kwdefaults__ or {})
    return positional, defaults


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


def _option(value: Any) -> str | None:
    kind = type(value)
    if kind is bool or kind is int:
        return str(value)
    if isinstance(value, float):
        return f"{value:g}"
    if kind is str:
        return (
            value if len(value) <= _MAX_TEXT and value.isascii() and value.isprintable() else None
        )
    if kind is torch.dtype or kind is torch.device:
        return str(value).replace("torch.", "")
    is_short = isinstance(value, (list, tuple)) and 0 < len(value) <= _MAX_SIZES
    return str(list(value)) if is_short and all(type(each) is int for each in value) else None


def _index(index: Any) -> str:
    if type(index) is tuple:
        return ", ".join(map(_index, index[:_MAX_SIZES]))
    if isinstance(index, slice):
        bounds = [index.start, index.stop] + ([] if index.step is None else [index.step])
        return ":".join("" if bound is None else _index(bound) for bound in bounds)
    if index is Ellipsis:
        return "..."
    # A list of indices may be the batch's own values.
    return str(index) if index is None or type(index) is int else type(index).__name__
