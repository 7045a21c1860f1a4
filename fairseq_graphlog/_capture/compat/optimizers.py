"""Notices the steps of any optimizer, and finds the optimizers that are alive."""

from __future__ import annotations

import gc
import sys
from typing import Any, Callable

import torch
from torch.optim import Optimizer

from . import private

_register = getattr(sys.modules[Optimizer.__module__], "register_optimizer_step_pre_hook", None)


def before_each_step(listener: Callable[[Optimizer], None]) -> Any:
    """Call `listener` as any optimizer begins a step, until the returned handle is removed."""
    if _register is None:
        return _ProfiledSteps(listener)

    def hook(optimizer: Optimizer, *_: object) -> None:
        if not private.is_compiling():
            listener(optimizer)

    return _register(hook)


class _ProfiledSteps:
    """torch 1.13 has no hooks on optimizers, but each step opens a range of the profiler."""

    _listeners: list[Callable[[Optimizer], None]] = []  # noqa: RUF012 - of all recordings
    _range: Any = torch.autograd.profiler.record_function
    _original = staticmethod(_range.__enter__)

    def __init__(self, listener: Callable[[Optimizer], None]) -> None:
        self._listener = listener
        self._listeners.append(listener)
        self._range.__enter__ = _ProfiledSteps._enter

    def remove(self) -> None:
        self._listeners.remove(self._listener)
        if not self._listeners:
            self._range.__enter__ = self._original

    @staticmethod
    def _enter(opened: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__") == Optimizer.__module__ and "obj" in caller.f_locals:
            for listener in tuple(_ProfiledSteps._listeners):
                listener(caller.f_locals["obj"])
        return _ProfiledSteps._original(opened)


def live_optimizers() -> list[Optimizer]:
    """Search the heap, which takes some milliseconds. What `gc.freeze` has hidden is not found."""
    kinds = [Optimizer]
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each not in kinds]
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), Optimizer)]
