"""Hooks on every module. They are global: a module's own would turn its fused path off."""

from __future__ import annotations

import contextlib
import re
import warnings
from typing import Any, Callable, Iterator

from torch.nn.modules import module as torch_module

# Ours do not fire twice, which is what torch warns of.
_COMPILE_WARNING = re.compile(r"Using `torch\.compile\(module\)` when there are global hooks")


@contextlib.contextmanager
def module_hooks(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_module.register_module_forward_pre_hook(before))
        stack.enter_context(torch_module.register_module_forward_hook(after))
        yield


@contextlib.contextmanager
def compile_warning_silenced() -> Iterator[None]:
    # catch_warnings would also undo the filters that the step itself adds.
    filters: Any = warnings.filters
    silence = ("ignore", _COMPILE_WARNING, UserWarning, None, 0)
    filters.insert(0, silence)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(silence)
