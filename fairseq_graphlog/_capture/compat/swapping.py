"""Lets `torch.utils.swap_tensors` run, which refuses a tensor that we refer to weakly."""

from __future__ import annotations

import contextlib
import threading
import types
import weakref
from typing import Any, Callable, Iterator

import torch.utils
from torch import Tensor

_utils: Any = torch.utils
_lock = threading.Lock()
_forgetters: list[Callable[[Tensor], None]] = []


@contextlib.contextmanager
def forgetting_before_a_swap(forget: Callable[[Tensor], None]) -> Iterator[None]:
    """Callers may have imported the function by name, so stand in for the module that it asks."""
    if getattr(_utils, "weakref", None) not in (weakref, _STAND_IN):
        yield
        return
    with _lock:
        _forgetters.append(forget)
        _utils.weakref = _STAND_IN
    try:
        yield
    finally:
        with _lock:
            _forgetters.remove(forget)
            if not _forgetters:
                _utils.weakref = weakref


def _references_of_others(tensor: Tensor) -> list[Any]:
    for forget in _forgetters[:]:
        forget(tensor)
    return weakref.getweakrefs(tensor)


_STAND_IN = types.SimpleNamespace(**{**vars(weakref), "getweakrefs": _references_of_others})
