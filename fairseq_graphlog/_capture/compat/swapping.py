"""Lets `torch.utils.swap_tensors` run, which refuses a tensor that we refer to weakly."""

from __future__ import annotations

import threading
import types
import weakref
from typing import Any, Callable

import torch.utils
from torch import Tensor

from ..._undo import Undo

_utils: Any = torch.utils
_lock = threading.RLock()
_callbacks: list[Callable[[Tensor], None]] = []


def forget_before_a_swap(forget: Callable[[Tensor], None], undo: Undo) -> None:
    """Call `forget` with each tensor that is about to be swapped, until `undo` closes."""
    # Callers may have imported the function by name, so replace the module that it asks.
    if getattr(_utils, "weakref", None) in (weakref, _PATCHED_WEAKREF):
        undo.add(_remove, forget)
        with _lock:
            _callbacks.append(forget)
            _utils.weakref = _PATCHED_WEAKREF


def _remove(forget: Callable[[Tensor], None]) -> None:
    with _lock:
        _callbacks[:] = [each for each in _callbacks if each is not forget]
        if not _callbacks:
            _utils.weakref = weakref


def _references_of_others(tensor: Tensor) -> list[Any]:
    for forget in _callbacks[:]:
        forget(tensor)
    return weakref.getweakrefs(tensor)


_PATCHED_WEAKREF = types.SimpleNamespace(**{**vars(weakref), "getweakrefs": _references_of_others})
