"""Lets `torch.utils.swap_tensors` run, which refuses a tensor that we refer to weakly."""

from __future__ import annotations

import types
import weakref
from typing import Any, Callable

import torch.utils
from torch import Tensor

from ..._undo import SharedPatch, Undo

# Callers may have imported the function by name, so replace the module that it asks.
_swaps = SharedPatch(lambda undo: undo.replace(torch.utils, "weakref", _PATCHED_WEAKREF))


def forget_before_a_swap(forget: Callable[[Tensor], None], undo: Undo) -> None:
    """Call `forget` with each tensor that is about to be swapped, until `undo` closes."""
    if getattr(torch.utils, "weakref", None) in (weakref, _PATCHED_WEAKREF):
        _swaps.use(forget, undo)


def _references_of_others(tensor: Tensor) -> list[Any]:
    for forget in _swaps.users:
        forget(tensor)
    return weakref.getweakrefs(tensor)


_PATCHED_WEAKREF: Any = types.SimpleNamespace(
    **{**vars(weakref), "getweakrefs": _references_of_others}
)
