"""What each torch function does with its tensors: which it reads, writes or hands out."""

from __future__ import annotations

import functools
import sys
from types import FunctionType
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from .._data.graph import Arguments, Edge
from .._data.recording import Role
from .compat import private
from .scopes.stack import StackFrame


def exact_names(text: str) -> frozenset[str]:
    """Return just these names, where `families.names` would add their other spellings."""
    return frozenset(text.split())


_LONG_LIST = 100  # items: a longer list that does not begin with a tensor is taken for plain data
_TENSOR_PROPERTIES = exact_names("data T mT H mH real imag")
# A shortcut only: any other call that yields no tensor is left out as well.
_QUERIES = exact_names(
    "size dim ndimension numel nelement stride storage_offset element_size data_ptr get_device "
    "is_contiguous is_floating_point is_complex storage untyped_storage register_hook retain_grad "
    "requires_grad_ __len__ __hash__ __repr__ __format__ __dir__ __reduce_ex__ __bool__ __index__ "
    "_set_grad_enabled _has_compatible_shallow_copy_type _record_function_enter "
    "_record_function_enter_new _record_function_exit"
)
_EXITS = exact_names("numpy tolist item __array__ __float__ __int__ __complex__ __dlpack__")
_FROM_VALUES = exact_names("tensor as_tensor asarray new_tensor new scalar_tensor")
_UNINITIALISED = exact_names(
    "empty empty_like empty_strided new_empty new_empty_strided new resize_"
)
_OVERWRITES = exact_names(
    "copy_ fill_ zero_ uniform_ normal_ bernoulli_ random_ exponential_ geometric_ cauchy_ "
    "log_normal_ set_data"
)
_IGNORES_FIRST = _OVERWRITES | exact_names(
    "new new_tensor new_zeros new_ones new_full new_empty new_empty_strided "
    "zeros_like ones_like full_like empty_like rand_like randn_like randint_like"
)
_READS_ONLY_FIRST = exact_names("to type_as view_as expand_as reshape_as resize_as_ resize_as")
_ONE_BY_ONE = exact_names("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
_KEEPS_MEMORY = exact_names(
    "detach_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ swapdims_ as_strided_ rename_ "
    "share_memory_ set_data"
)
_AUGMENTED = frozenset(
    f"__i{name}__"
    for name in exact_names("add sub mul div truediv floordiv mod pow and or xor lshift rshift")
)
# The collectives of torch.distributed, which fill their first argument.
_GATHERS = exact_names(
    "all_gather all_gather_into_tensor all_gather_single all_gather_coalesced reduce_scatter "
    "reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single scatter recv irecv"
)
_REDUCES_IN_PLACE = exact_names("all_reduce all_reduce_coalesced broadcast reduce")
_COLLECTIVE_NAMESPACES = (
    "c10d::",
    "c10d_functional::",
    "_c10d_functional::",
    "_c10d_functional_autograd::",
)
_UPDATES_STATISTICS = exact_names("batch_norm instance_norm native_batch_norm")
RENORMALISING = exact_names("embedding embedding_bag")  # with max_norm, they write to their table
_SHARE_MEMORY = exact_names("numpy array dlpack")
_MAY_WRITE = _UPDATES_STATISTICS | _SHARE_MEMORY | exact_names("data detach")


class Op:
    """The facts about one torch function. A *query* only asks about a tensor, and is not drawn."""

    def __init__(self, func: Callable[..., Any], name: str = "") -> None:
        self.func = func
        self.descriptions: dict[object, Arguments] = {}  # of the arguments that it was given
        self.parameters, self.defaults = _signature(func)
        name = name or str(getattr(func, "__name__", type(func).__name__)).split(".")[0]
        self.is_query = name in _QUERIES
        self.gets_gradient = False
        if name in ("__get__", "__set__", "__delete__"):
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            self.is_query = attribute not in _TENSOR_PROPERTIES
            self.gets_gradient = (name, attribute) == ("__get__", "grad")
            name = attribute if name == "__get__" else f"set_{attribute}"
        is_dunder = name.startswith("__") and name.endswith("__")
        self.name = name[2:-2] if is_dunder else name
        self.is_backward = func is Tensor.backward or func is torch.autograd.backward
        self.is_autograd_grad = func is torch.autograd.grad
        self.is_from_values = name in _FROM_VALUES
        self.is_one_by_one = name in _ONE_BY_ONE
        self.keeps_memory = name in _KEEPS_MEMORY
        self.role = _role(name)
        qualified = private.qualified_name(func)
        self.is_custom = qualified is not None and not qualified.startswith("aten::")
        self.qualified_name = (qualified or "").partition(".")[0]
        self.is_compiled = False
        self.reads_closure = False  # autograd may know of inputs that are not its arguments
        self.runs_branches = name in ("cond", "while_loop") and private.is_higher_order(func)
        is_c10d = getattr(func, "__module__", "") == "torch.distributed.distributed_c10d"
        self.is_collective = is_c10d or self.qualified_name.startswith(_COLLECTIVE_NAMESPACES)
        self._gathers_to_one = is_c10d and name in ("gather", "gather_single")
        self._in_place = (
            (is_c10d and (name in _GATHERS or name in _REDUCES_IN_PLACE))
            or (name.endswith("_") and not is_dunder)
            or name in _AUGMENTED
            or name in ("__setitem__", "set_data", "set_real", "set_imag")
        )
        self._ignores_first = name in _IGNORES_FIRST or (is_c10d and name in _GATHERS)
        self._reads_only_first = name in _READS_ONLY_FIRST
        self._lends_device = name in ("to", "cuda", "type_as") or self._ignores_first
        # Without keywords such as `out`, such an op changes nothing. Most are like that.
        self.is_pure = not (self._in_place or self.is_custom or self.name in _MAY_WRITE)

    def reads(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Return the tensors whose values count, not those that lend a shape or dtype."""
        values = args
        if kwargs:
            is_builtin = type(self.func) is not FunctionType  # others put them in order themselves
            keys = _in_schema_order(self.name, *kwargs) if is_builtin else kwargs
            values = [*args, *[kwargs[key] for key in keys if key != "out"]]
        if self._reads_only_first or self._gathers_to_one:
            values = values[:1]
        elif self._ignores_first or (self.name == "setitem" and _selects_everything(args[1])):
            # An overwritten parameter is still the one that gets the gradient.
            keeps_first = self._in_place and isinstance(values[0], torch.nn.Parameter)
            values = values if keeps_first else values[1:]
        return tensors_in(values)

    def writes(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Return the tensors that the call changes in place."""
        if self._in_place or (kwargs and kwargs.get("inplace") is True):
            return tensors_in(args[:1] or list(kwargs.values())[:1])
        if self._gathers_to_one:
            return tensors_in(kwargs.values())
        if kwargs and "out" in kwargs:
            return tensors_in([kwargs["out"]])
        return []

    def target(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Return the device that the call names for its result, in any form that torch takes."""
        device = kwargs.get("device") if kwargs else None
        if device is not None or not self._lends_device:
            return device
        if self.name == "cuda":
            return args[1] if args[1:] and args[1] is not None else "cuda"
        for value in args[1:] if self._reads_only_first else args[:1]:
            if isinstance(value, (Tensor, str, torch.device)) or type(value) is int:
                return value.device if isinstance(value, Tensor) else value
        return None

    def may_change(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """Return every tensor that the call could alter, or expose to later changes."""
        if self.is_custom or self.name in _SHARE_MEMORY:
            return tensors_in([*args, *kwargs.values()])
        if self.name in RENORMALISING and kwargs.get("max_norm") is not None:
            return tensors_in(args)
        if self.name in _UPDATES_STATISTICS:
            return [t for t in tensors_in([*args[1:], *kwargs.values()]) if not t.requires_grad]
        return [] if self.keeps_memory else self.writes(args, kwargs)


def compiled_op(func: Callable[..., Any], name: str, is_torchs: bool) -> Op:
    """Describe a call of compiled code. Only a function of torch's own means what its name says."""
    op = Op(func, name if is_torchs else "compiled")
    op.name, op.role, op.is_compiled, op.is_custom = name, Role.OPAQUE, True, not is_torchs
    op.reads_closure, op.is_pure = True, False
    return op


class PendingOp(NamedTuple):
    """An op that is about to run."""

    op: Op
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    place: StackFrame
    tensors: list[Tensor]  # those that it reads
    edges: list[Edge]  # where each of them comes from
    written: list[Tensor]
    is_on_gradients: bool = False  # as clipping is; such an op is not drawn


def tensors_in(values: Iterable[Any], depth: int = 3, longest: int = sys.maxsize) -> list[Tensor]:
    """Return the tensors among an op's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and depth:
            if len(value) < _LONG_LIST or isinstance(value[0], Tensor):  # else it is plain data
                found += tensors_in(value[:longest], depth - 1, longest)
        elif isinstance(value, slice):
            found += tensors_in((value.start, value.stop, value.step))
    return found


@functools.lru_cache(maxsize=1024)
def _in_schema_order(name: str, *keywords: str) -> Sequence[str]:
    """Sort a built-in op's keywords, so that the order of its inputs is not how they were typed."""
    for schema in private.operator_schemas(name):
        order = ["input" if each.name == "self" else each.name for each in schema.arguments]
        if set(order).issuperset(keywords):
            return sorted(keywords, key=order.index)
    return keywords


def _signature(func: object) -> tuple[tuple[str, ...], dict[str, Any]]:
    """Return a Python function's positional parameters and defaults. A built-in one tells none."""
    if not isinstance(func, FunctionType):
        return (), {}
    positional = func.__code__.co_varnames[: func.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(func.__defaults__ or ())))
    return positional, {**defaults, **(func.__kwdefaults__ or {})}


def _role(name: str) -> Role:
    if name in _EXITS:
        return Role.EXIT
    if name in _UNINITIALISED:
        return Role.UNINITIALISED
    return Role.DETACH if name in ("detach", "detach_", "data") else Role.PLAIN


def _selects_everything(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(
        part is Ellipsis
        or (isinstance(part, slice) and part.start is part.stop is part.step is None)
        for part in parts
    )
