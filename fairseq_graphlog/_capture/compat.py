"""torch's private and version-dependent parts, in one place."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch import Tensor

_C: Any = torch._C
_overrides: Any = torch.overrides


def _never(*args: Any) -> bool:
    return False


unobserved: Callable[[], ContextManager[None]] = _C.DisableTorchFunction
is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_compiling", None
) or getattr(torch._utils, "is_compiling", _never)
# is_compiling also holds in code that really runs while something is being compiled.
is_traced_by_dynamo: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", is_compiling
)
is_jit_tracing: Callable[[], bool] = getattr(_C, "_is_tracing", _never)
is_transformed: Callable[[Tensor], bool] = getattr(
    getattr(_C, "_functorch", None), "is_functorch_wrapped_tensor", _never
)
has_storage: Callable[[Tensor], bool] = _C._has_storage
_storage_of: Callable[[Tensor], Any] = getattr(Tensor, "untyped_storage", None) or (
    lambda tensor: tensor._storage()
)


def untransformed(tensor: Tensor) -> Tensor:
    """Return the tensor inside the wrappers of vmap and its kin."""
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


def in_autograd_function() -> bool:
    """Tell the `forward` of a custom Function from no_grad: it also stops forward-mode AD."""
    forward_mode = getattr(_C, "_is_fwd_grad_enabled", None)
    return bool(forward_mode and not forward_mode() and not torch.is_inference_mode_enabled())


def operator_schemas(name: str) -> list[Any]:
    find = getattr(_C, "_jit_get_schemas_for_operator", None)
    return list(find(f"aten::{name}")) if find and name.isidentifier() else []


def active_modes() -> list[object]:
    return list(_overrides._get_current_function_mode_stack())


def push_mode(mode: object) -> None:
    _overrides._push_mode(mode)


def remove_mode(mode: object) -> None:
    """Take this mode off the stack wherever it is; its __exit__ would pop the top one."""
    if not any(each is mode for each in active_modes()):
        return
    above = []
    while (top := _overrides._pop_mode()) is not mode:
        above.append(top)
    for other in reversed(above):
        push_mode(other)


@contextlib.contextmanager
def modes_set_aside() -> Iterator[None]:
    modes = [_overrides._pop_mode() for _ in active_modes()]
    try:
        yield
    finally:
        for mode in reversed(modes):
            push_mode(mode)


def script_as(function: Callable[..., Any], operator: str) -> None:
    """Have TorchScript compile calls of this function as that operator."""
    register = getattr(sys.modules.get("torch.jit._builtins"), "_register_builtin", None)
    if register is not None:
        register(function, operator)


def is_compiled_wrapper(module: object) -> bool:
    # Importing dynamo takes seconds; if nobody has, nothing is compiled.
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    return isinstance(module, wrapper)


def is_scripted(module: object) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def run_compiled_code_eagerly() -> ContextManager[Any]:
    dynamo: Any = sys.modules.get("torch._dynamo")
    set_stance = getattr(getattr(torch, "compiler", None), "set_stance", None)
    eager: ContextManager[Any] = contextlib.nullcontext()
    if dynamo is not None and set_stance is not None:
        eager = set_stance("force_eager")
    elif dynamo is not None and hasattr(dynamo.config, "disable"):
        eager = dynamo.config.patch(disable=True)
    return eager
