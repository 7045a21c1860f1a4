"""Catches the ops that bypass the function mode, such as those of TorchScript and C++.

A dispatch mode can change which kernels run, so a real training step does without it.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Sequence

import torch
from torch.utils import _python_dispatch

from ..._patching import Undo

_dispatch: Any = _python_dispatch
_C: Any = torch._C
_push, _pop = _dispatch._push_mode, _dispatch._pop_mode
if hasattr(_C, "_TorchDispatchModeKey"):  # those then add nothing, but take longer than many an op
    _push = _C._push_on_torch_dispatch_stack
    _pop = functools.partial(_C._pop_torch_dispatch_stack, None)


@functools.lru_cache(maxsize=None)
def dispatch_mode_is_safe() -> bool:
    """Tell whether a tensor of a given class can be made under a dispatch mode. Old torch fails."""

    class Subclass(torch.Tensor):
        """Any subclass will do."""

    mode = DispatchMode(lambda func, args, kwargs, frame: func(*args, **kwargs))
    try:
        mode.resume()
        torch.Tensor([0.0]).as_subclass(Subclass)
    except RuntimeError:
        return False
    finally:
        mode.pause()
    return True


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """Hands each of the dispatcher's ops to a function."""

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import dynamo, which takes seconds

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self._run(func, args, kwargs or {}, sys._getframe(1))

    def listen(self, undo: Undo) -> None:
        undo.add(self.pause)
        self.resume()

    def pause(self) -> bool:
        """Leave the stack of modes and return True, unless another mode is on top."""
        if _dispatch._get_current_dispatch_mode() is not self:
            return False
        _pop()
        return True

    def resume(self) -> None:
        _push(self)
