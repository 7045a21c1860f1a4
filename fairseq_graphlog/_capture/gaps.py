"""Catches the ops that bypass the function mode: TorchScript, C++, indexing on old torch.

A dispatch mode can change which kernels autograd picks, so in a real training step it is
on only where torch hides indexing, and never during an op that is seen or a backward pass.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Iterator, Sequence

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

from .ops import Op, tensors_in

_dispatch: Any = _python_dispatch


@functools.lru_cache(maxsize=None)
def indexing_is_hidden() -> bool:
    seen = []

    class Probe(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(func)
            return func(*args, **(kwargs or {}))

    tensor = torch.empty(1, device="cpu")
    with Probe():
        tensor[0]
    return not seen


def leaves_no_other_trace(op: Op, args: Sequence[Any]) -> bool:
    """Tell whether this is indexing that neither autograd nor shared memory would reveal."""
    if op.name not in ("index", "index_put_", "copy_"):
        return False
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args)))


class GapMode(_python_dispatch.TorchDispatchMode):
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

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.resume()
        try:
            yield
        finally:
            self.pause()

    def pause(self) -> bool:
        """Step aside for an op that the function mode sees, unless another mode is on top."""
        if _dispatch._get_current_dispatch_mode() is not self:
            return False
        _dispatch._pop_mode()
        return True

    def resume(self) -> None:
        _dispatch._push_mode(self)
