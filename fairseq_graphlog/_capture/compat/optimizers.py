"""Notices the steps of any optimizer, and finds the optimizers that are alive."""

from __future__ import annotations

import gc
import threading
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..._undo import SharedPatch, Undo
from . import private
from .compiled import never_compiled

# An empty method that torch calls after every `step`, for its profiler to see.
_MARKER = "_optimizer_step_code"
_original: Any = getattr(Optimizer, _MARKER, None)
_patch = SharedPatch(lambda undo: undo.replace(Optimizer, _MARKER, _after_step))
_eval_frame = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
_set_compiler: Callable[[Any], Any] = getattr(_eval_frame, "set_eval_frame", lambda _: None)


class StepHook:
    """Calls a listener after each optimizer step of this thread, until it is removed.

    torch's global optimizer hooks won't do: adding or removing one makes a step raise that is
    walking them in another thread. And torch 1.13 has none.
    """

    def __init__(self, listener: Callable[[Optimizer], None], handles: list[Any]) -> None:
        """Attach the hook, and add it to `handles`, whose owner will call `remove`."""
        self.listener = listener
        self.thread = threading.get_ident()
        undo = Undo()
        self.remove = undo.close
        handles.append(self)  # first, so that an interrupt cannot leave it attached
        if _original is not None:
            _patch.use(self, undo)


@never_compiled
def _after_step(self: Optimizer) -> None:
    if not private.is_compiling():
        compiler = _set_compiler(None)  # inside a compiled step, it would compile the listeners
        try:
            for hook in _patch.users:
                if hook.thread == threading.get_ident():
                    hook.listener(self)
        finally:
            _set_compiler(compiler)
    _original(self)


def held_by(optimizers: Iterable[Any]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for group in getattr(optimizer, "param_groups", ()):
            yield from group["params"]


def live_optimizers() -> list[Optimizer]:
    """Search the heap, which takes some milliseconds. What `gc.freeze` has hidden is not found."""
    kinds = [Optimizer]
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each not in kinds]
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), Optimizer)]
