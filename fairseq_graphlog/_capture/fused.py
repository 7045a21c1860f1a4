"""torch's attention modules take a fused path, with other results, only if no mode is on.

So while a real step is recorded, their `forward` asks the watcher to step aside. It is
wrapped on the class: a hook misses a direct `.forward()` and is not undone by an
exception, and a wrapper on the instance would be copied along with the module.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn

from . import compat

_Runner = Callable[[Callable[..., Any], nn.Module, Any, Any], Any]
_CLASSES: tuple[Any, ...] = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

_lock = threading.Lock()
_runners: list[tuple[int, _Runner]] = []
_originals: dict[Any, Callable[..., Any]] = {}


@contextlib.contextmanager
def fused_modules_run_by(runner: _Runner) -> Iterator[None]:
    """Hand this thread's calls that could be fused to `runner(forward, module, args, kwargs)`."""
    entry = (threading.get_ident(), runner)
    with _lock:
        if not _runners:
            for cls in _CLASSES:
                _originals[cls] = cls.forward
                cls.forward = _diverted(cls.forward)
        _runners.append(entry)
    try:
        yield
    finally:
        with _lock:
            _runners.remove(entry)
            while _originals and not _runners:
                cls, original = _originals.popitem()
                cls.forward = original


def _diverted(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_compiling() and _could_fuse(self, args):
            for thread, runner in _runners[::-1]:
                if thread == threading.get_ident():
                    return runner(original, self, args, kwargs)
        return original(self, *args, **kwargs)

    return forward


def _could_fuse(module: nn.Module, args: tuple[Any, ...]) -> bool:
    """Rule out only what surely takes the plain path, so that it is drawn op by op."""
    parts = list(module.modules())
    if all(each.training for each in parts):
        return False
    if not any(getattr(each, "batch_first", False) for each in parts):
        return False
    if not torch.is_grad_enabled():
        return True
    with compat.unobserved():
        input_needs_gradient = bool(args) and isinstance(args[0], Tensor) and args[0].requires_grad
        return not (input_needs_gradient or all(p.requires_grad for p in module.parameters()))
