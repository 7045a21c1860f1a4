"""Hooks on modules and parameters, which can be removed at any moment and leave nothing."""

from __future__ import annotations

import re
import warnings
from typing import Any, Callable

from torch.nn.modules import module as torch_module

from ..._undo import Undo

# Ours do not fire twice, which is what torch warns of.
_COMPILE_WARNING = re.compile(r"Using `torch\.compile\(module\)` when there are global hooks")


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


def _remove_hook(hooks: dict[Any, Any], hook: object) -> None:
    """Remove a hook without its handle, which an interrupt may have cost."""
    for key, each in list(hooks.items()):
        if each is hook:
            del hooks[key]


def silence_compile_warning(undo: Undo) -> None:
    # catch_warnings would also undo the filters that the step itself adds.
    filters: Any = warnings.filters
    silence = ("ignore", _COMPILE_WARNING, UserWarning, None, 0)

    def remove() -> None:
        filters[:] = [each for each in filters if each is not silence]

    undo.add(remove)
    filters.insert(0, silence)


class ParameterHook:
    """A hook on a parameter's gradient, whose removal leaves no empty dict behind."""

    def __init__(self, parameter: Any, hook: Callable[..., None]) -> None:
        self._parameter, self._hook = parameter, hook
        self._had_none = parameter._backward_hooks is None

    def attach(self) -> None:
        self._parameter.register_hook(self._hook)

    def remove(self) -> None:
        hooks = self._parameter._backward_hooks
        if hooks is not None:
            _remove_hook(hooks, self._hook)
            if self._had_none and not hooks:
                self._parameter._backward_hooks = None
