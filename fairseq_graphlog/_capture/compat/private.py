"""The small private and version-dependent parts of torch, under names of our own."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import operator
import sys
import weakref
from typing import Any, Callable, ContextManager, Iterator, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch, checkpoint

_T = TypeVar("_T")
_C: Any = torch._C
_overrides: Any = torch.overrides


def _always_false(*args: Any) -> bool:
    return False


class _DisableDispatch:
    """The guard of older torch, as a context manager."""

    def __enter__(self) -> None:
        self._guard = _C._DisableTorchDispatch()

    def __exit__(self, *_: object) -> None:
        del self._guard


disable_torch_function: Callable[[], ContextManager[None]] = _C.DisableTorchFunction
# Our own ops must not reach a dispatch mode, such as a FLOP counter. Older torch has only a guard.
disable_torch_dispatch: Callable[[], ContextManager[None]] = (
    _C._DisableTorchDispatch if hasattr(_C._DisableTorchDispatch, "__enter__") else _DisableDispatch
)
is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_compiling", None
) or getattr(torch._utils, "is_compiling", _always_false)
# Tells a mode that an op is none of the step's. Before torch 2.0, `disable_torch_function` only
# sets a flag for subclasses, so our own ops reach the modes.
is_op_hidden: Callable[[], bool] = (
    is_compiling
    if hasattr(_C, "DisableTorchFunctionSubclass")
    else lambda: not _C._is_torch_function_enabled()
)
# is_compiling also holds in code that really runs while something is being compiled.
is_traced_by_dynamo: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", is_compiling
)
is_jit_tracing: Callable[[], bool] = getattr(_C, "_is_tracing", _always_false)
is_transformed: Callable[[Tensor], bool] = getattr(
    getattr(_C, "_functorch", None), "is_functorch_wrapped_tensor", _always_false
)
has_dispatch_mode: Callable[[], int] = getattr(_C, "_len_torch_dispatch_stack", _always_false)
foreach_norm: Callable[[list[Tensor]], Any] = torch._foreach_norm
has_storage: Callable[[Tensor], bool] = _C._has_storage
_storage_of: Callable[[Tensor], Any] = getattr(Tensor, "untyped_storage", None) or (
    lambda tensor: tensor._storage()
)
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
address_of: Callable[[Any], int] = operator.attrgetter("_cdata")  # of a storage
sparse_values: Callable[[Tensor], Tensor] = operator.methodcaller("_values")
# A module's own, by attribute name. The public iterators are several times slower.
parameters_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
# Yields those of a module's attribute names that its own code has added.
own_names: Callable[..., Any] = functools.partial(
    itertools.filterfalse, TORCH_ATTRIBUTES.__contains__
)
CALL_IMPL = nn.Module._call_impl.__code__
# Newer torch enters that through a wrapper, and runs a module's hooks in a closure.
CALL_WRAPPER = getattr(getattr(nn.Module, "_wrapped_call_impl", None), "__code__", None)
HOOK_RUNNER = next(
    (c for c in CALL_IMPL.co_consts if getattr(c, "co_name", "") == "inner"),
    None,
)
_SCRIPT_MODULE: Any = getattr(torch.jit, "ScriptModule", ())
_EMPTY = torch.empty(0, device="cpu")
_STORAGES_KEEP_THEIR_OBJECT = weakref.ref(_storage_of(_EMPTY))() is not None
# StorageWeakRef frees the data as usual, but stops the address from being reused.
weak_storage: Callable[[Any], Any] = weakref.ref if _STORAGES_KEEP_THEIR_OBJECT else StorageWeakRef


def cached_by_class(function: Callable[[type], _T]) -> Callable[[type], _T]:
    """Cache a function of a class."""
    return functools.lru_cache(maxsize=1024)(function)


def is_freed(weak: Any) -> bool:
    """Tell whether another storage may have this one's address by now."""
    return _STORAGES_KEEP_THEIR_OBJECT and weak() is None


def data_address(tensor: Tensor) -> int:
    """Return where a tensor's values begin, or a number of its own if that is not known."""
    return tensor.data_ptr() if type(tensor) is Tensor and has_storage(tensor) else id(tensor)


def is_allocated(tensor: Tensor) -> bool:
    """Tell whether a tensor can be read. Sharding frees a weight's storage under its tensors."""
    try:
        return (
            tensor.data_ptr() > tensor.storage_offset() * tensor.element_size()
            or not tensor.numel()
        )
    except RuntimeError:
        return False


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's part of a distributed tensor. Any other tensor is its own."""
    if type(tensor) is Tensor:
        return tensor
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local


def inner_tensor(tensor: Tensor) -> Tensor:
    """Return the plain tensor inside a distributed one, or inside a functorch wrapper."""
    if type(tensor) is not Tensor:
        tensor = local_part(tensor)
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            tensor = tensor.elem  # type: ignore[attr-defined]
    return without_transforms(tensor)


def is_partial(tensor: Tensor) -> bool:
    """Tell whether this rank holds only one term of each of the tensor's values."""
    if type(tensor) is Tensor:
        return False
    return any(each.is_partial() for each in getattr(tensor, "placements", ()))


def identity_of(module: nn.Module) -> int:
    """Return a number that a module shares with its replicas, which are shallow copies."""
    return id(module._forward_hooks)


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def has_hooks_after_forward(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks)


def has_used_gpu() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def is_capturing_cuda_graph() -> bool:
    return bool(torch.cuda.is_current_stream_capturing())


def current_stream(device: torch.device) -> Any:
    """Return the stream that takes this device's work now, or None if it has no streams."""
    find = getattr(getattr(torch, device.type, None), "current_stream", None)
    return None if find is None or device.type == "cpu" else find(device)


def spin_gpu(cycles: int) -> None:
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def is_higher_order(func: object) -> bool:
    return isinstance(func, getattr(torch._ops, "HigherOrderOperator", ()))


def qualified_name(func: object) -> str | None:
    """Return `namespace::name` if this is one of the dispatcher's operators."""
    name = getattr(func, "_qualified_op_name", None) or getattr(func, "_name", None)
    return name if isinstance(name, str) else None


def without_transforms(tensor: Tensor) -> Tensor:
    """Return the tensor inside the wrappers of functorch's transforms, such as vmap."""
    while is_transformed(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def storage_of(tensor: Tensor) -> Any:
    """Return the tensor's untyped storage, or None if it has none (sparse, lazy)."""
    try:
        return _storage_of(tensor)
    except (RuntimeError, ValueError):
        return None


def version_of(tensor: Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # inference tensors count no versions
        return 0


def grad_fn_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view made under no_grad, and written to since
        return None


def safe_grad_fn_of(tensor: Tensor) -> Any:
    """Return `grad_fn`, but None for a view of memory that has been written to.

    Asking such a view rebuilds its history, which reorders the sums of the backward pass.
    """
    if not tensor.requires_grad or (base_of(tensor) is not None and version_of(tensor)):
        return None
    return grad_fn_of(tensor)


def terms_of(loss: Tensor) -> int:
    """Return the size of what a loss was reduced from, or 0 if this torch does not tell."""
    function = safe_grad_fn_of(loss)
    for _ in range(8):  # past a few sums and factors
        edges = [each for each in getattr(function, "next_functions", ()) if each[0] is not None]
        if not edges or not hasattr(edges[0][0], "_input_metadata"):
            break
        function, slot = edges[0]
        with contextlib.suppress(RuntimeError):  # a nested tensor has no shape
            if shape := function._input_metadata[slot].shape:
                return int(math.prod(shape))
    return 0


def skips_first(loss: Tensor) -> bool:
    """Tell whether a loss's scores come from a slice that leaves out the start of an axis."""
    function = safe_grad_fn_of(loss)
    for _ in range(12):  # past views, casts and the softmax
        edges = [each for each, _ in getattr(function, "next_functions", ()) if each is not None]
        if len(edges) != 1:
            return False
        if getattr(function := edges[0], "_saved_start", 0) == 1:
            return True
    return False


def predecessors(grad_fn: Any) -> tuple[tuple[Any, int], ...]:
    """Return `next_functions`, and leave them in the node's metadata.

    From 2.13 on, torch frees the nodes that Python has seen by recursion, and a long chain of
    them overflows the C stack. Held like this, they are freed as nested containers are, which
    Python does without deep recursion. None lives longer, since the node holds them anyway.
    """
    found: tuple[tuple[Any, int], ...] = grad_fn.next_functions
    grad_fn.metadata[predecessors] = found
    return found


def in_autograd_function() -> bool:
    """Tell the `forward` of a custom Function from no_grad: it also stops forward-mode AD."""
    forward_mode = getattr(_C, "_is_fwd_grad_enabled", None)
    return bool(forward_mode and not forward_mode() and not torch.is_inference_mode_enabled())


def is_in_backward() -> bool:
    return bool(getattr(_C, "_current_graph_task_id", lambda: -1)() != -1)


def operator_schemas(name: str) -> list[Any]:
    find = getattr(_C, "_jit_get_schemas_for_operator", None)
    return list(find(f"aten::{name}")) if find and name.isidentifier() else []


def active_modes() -> list[object]:
    return list(_overrides._get_current_function_mode_stack())


def is_default_device_mode(mode: object) -> bool:
    """Tell whether this is the mode of `set_default_device`, which must stay at the bottom."""
    held = getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None)
    return mode is getattr(held, "device_context", held)


def push_mode(mode: object, under: int = 0) -> None:
    """Put a mode on the stack, under this many others."""
    above = [_overrides._pop_mode() for _ in range(min(under, len(active_modes())))]
    for each in (mode, *reversed(above)):
        _overrides._push_mode(each)


def remove_mode(mode: object) -> int | None:
    """Take this mode off the stack wherever it is, and return how many lay above it."""
    if not any(each is mode for each in active_modes()):
        return None
    above = []
    while (top := _overrides._pop_mode()) is not mode:
        above.append(top)
    for other in reversed(above):
        _overrides._push_mode(other)
    return len(above)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    modes = [_overrides._pop_mode() for _ in active_modes()]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _overrides._push_mode(mode)


def script_as(function: Callable[..., Any], operator: str) -> None:
    """Have TorchScript compile calls of this function as that operator."""
    register = getattr(sys.modules.get("torch.jit._builtins"), "_register_builtin", None)
    if register is not None:
        register(function, operator)


@cached_by_class
def is_scripted(kind: type) -> bool:
    return issubclass(kind, _SCRIPT_MODULE)


CHECKPOINT = inspect.unwrap(checkpoint.checkpoint).__code__

_autograd: Any = torch._C._autograd
_dispatch: Any = _python_dispatch
_RAW = "_raw_saved_"
_SHOWS_PACKED_DATA = hasattr(_autograd.SavedTensor, "data")
_PACKED = object()


def may_unpack() -> bool:
    """Tell whether what autograd saves just now can be read later without running a hook."""
    return _SHOWS_PACKED_DATA or not _hooks_are_packing()


def saved_by(function: Any, may_unpack: bool) -> list[Any]:
    """Return a function's saved tensors. One that a hook packed is whatever the hook made of it.

    Older torch shows them only unpacked. `may_unpack` is what that call gave as they were saved.
    """
    found = []
    for name in _raw_names(type(function)):
        try:
            raw = getattr(function, name)
            if raw is None:
                continue
            if _SHOWS_PACKED_DATA:
                found += [each.data for each in raw] if isinstance(raw, tuple) else [raw.data]
            elif not may_unpack:
                found += [_PACKED] if raw else []
            else:
                is_custom = isinstance(function, BackwardCFunction)
                value = getattr(function, "saved_tensors" if is_custom else name[len("_raw") :])
                found += value if isinstance(value, tuple) else [value]
        except RuntimeError:  # a backward pass has freed them
            continue
    return [each for each in found if each is not None]


class CheckpointCaches:
    """The results that selective checkpoints put aside for the backward pass, past autograd."""

    def __init__(self) -> None:
        # For each checkpoint and each of its lists, how far that has been read.
        self._read: weakref.WeakKeyDictionary[Any, dict[Any, int]] = weakref.WeakKeyDictionary()

    def new_tensors(self) -> list[Tensor]:
        found = []
        for mode in _dispatch._get_current_dispatch_mode_stack():
            if type(mode).__name__ == "_CachingTorchDispatchMode":
                read = self._read.setdefault(mode, {})
                for key, results in mode.storage.items():
                    entries = results.values() if isinstance(results, dict) else results
                    for entry in itertools.islice(entries, read.get(key, 0), None):
                        parts = entry if isinstance(entry, (tuple, list)) else [entry]
                        found += [getattr(each, "val", each) for each in parts]
                    read[key] = len(results)
        return [each for each in found if isinstance(each, Tensor)]


def saved_indices(function: Any) -> list[Tensor]:
    """Return the index tensors of `x[i]`, which older torch hides from the mode."""
    indices = []

    def pack(index: Tensor) -> Tensor:
        indices.append(index)
        return index

    # Unpacking could make a checkpoint recompute. Packing refuses what is already packed.
    with contextlib.suppress(RuntimeError):
        for saved in function._raw_saved_indices:
            with contextlib.suppress(RuntimeError):
                saved.register_hooks(pack, lambda index: index)
    return indices


@cached_by_class
def _raw_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith(_RAW))


def _hooks_are_packing() -> bool:
    """Older torch tells this only by refusing to disable hooks while some are on."""
    if not _autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _autograd._saved_tensors_hooks_enable()
    return False
