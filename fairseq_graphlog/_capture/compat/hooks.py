"""Our hooks on modules and parameters, and the patches that keep torch from noticing us.

Each can be removed at any moment, and leaves nothing behind.
"""

from __future__ import annotations

import re
import types
import warnings
import weakref
from typing import Any, Callable, Iterable

import torch
import torch.utils
from torch import Tensor
from torch.nn.modules import module as torch_module

from ..._patching import SharedPatch, Undo
from . import private

# Ours do not fire twice, which is what torch warns of.
_COMPILE_WARNING = re.compile(r"Using `torch\.compile\(module\)` when there are global hooks")
FUSED_OPS = ("_native_multi_head_attention", "_transformer_encoder_layer_fwd")
_overrides: Any = torch.overrides
_has_torch_function = _overrides.has_torch_function
_fused_paths = SharedPatch(
    lambda undo: undo.replace(_overrides, "has_torch_function", _without_ours)
)
# Callers may have imported the function by name, so replace the module that it asks.
_swaps = SharedPatch(lambda undo: undo.replace(torch.utils, "weakref", _PATCHED_WEAKREF))


def hook_modules(
    before: Callable[..., None] | None, after: Callable[..., None] | None, undo: Undo
) -> None:
    """Hook every module. The hooks are global: a module's own would turn its fused path off."""
    undo.add(_remove_hook, torch_module._global_forward_pre_hooks, before)
    undo.add(_remove_hook, torch_module._global_forward_hooks, after)
    if before is not None:
        torch_module.register_module_forward_pre_hook(before)
    if after is not None:
        torch_module.register_module_forward_hook(after)


def hook_gradient(parameter: Any, hook: Callable[..., None], undo: Undo) -> None:
    """Hook a parameter's gradient until `undo` closes, and leave no empty dict behind then."""
    had_none = parameter._backward_hooks is None

    def remove() -> None:
        _remove_hook(parameter._backward_hooks or {}, hook)
        if had_none and parameter._backward_hooks == {}:
            parameter._backward_hooks = None

    undo.add(remove)
    parameter.register_hook(hook)


def _remove_hook(hooks: dict[Any, Any], hook: object) -> None:
    """Remove a hook without its handle, which an interrupt may have cost."""
    for key, each in list(hooks.items()):
        if each is hook:
            del hooks[key]


def silence_compile_warning(undo: Undo) -> None:
    """Hide torch's warning about global hooks on compiled modules, until `undo` closes."""
    # catch_warnings would also undo the filters that the step itself adds.
    filters: Any = warnings.filters
    silence = ("ignore", _COMPILE_WARNING, UserWarning, None, 0)

    def remove() -> None:
        filters[:] = [each for each in filters if each is not silence]

    undo.add(remove)
    filters.insert(0, silence)


def keep_fused_paths(mode: object, undo: Undo) -> None:
    """Have `has_torch_function` ignore this mode until `undo` closes.

    torch's attention modules leave their fused path whenever that function sees a mode, and the
    plain path gives other results. Stepping out of the mode in a module hook would miss a direct
    call of `.forward()`, and an exception would leave the rest of the step unwatched.
    """
    _fused_paths.use(mode, undo)


def _without_ours(args: Iterable[object]) -> bool:
    if private.is_traced_by_dynamo():  # which cannot take a mode off the stack
        plain = (torch.Tensor, torch.nn.Parameter)
        return any(type(each) not in plain and hasattr(each, "__torch_function__") for each in args)
    modes = private.active_modes()
    if any(mode not in _fused_paths.users for mode in modes):
        return bool(_has_torch_function(args))
    with private.without_modes():
        return bool(_has_torch_function(args))


private.script_as(_without_ours, "aten::has_torch_function")


def forget_before_a_swap(forget: Callable[[Tensor], None], undo: Undo) -> None:
    """Call `forget` with each tensor that is about to be swapped, until `undo` closes.

    `torch.utils.swap_tensors` refuses a tensor that we refer to weakly.
    """
    if getattr(torch.utils, "weakref", None) in (weakref, _PATCHED_WEAKREF):
        _swaps.use(forget, undo)


def _references_of_others(tensor: Tensor) -> list[Any]:
    for forget in _swaps.users:
        forget(tensor)
    return weakref.getweakrefs(tensor)


_PATCHED_WEAKREF: Any = types.SimpleNamespace(
    **{**vars(weakref), "getweakrefs": _references_of_others}
)
