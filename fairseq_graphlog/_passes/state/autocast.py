"""Keeps a sandboxed call from adding to the cache of the caller's `autocast` block.

The cache holds each weight's cast until the outermost block ends. The caller would reuse a cast
that was made without gradients, or from values that have been restored since.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch

from ..._capture.ops import PendingOp
from ..._capture.probe import Context, Probe

_torch: Any = torch  # these functions have no types in older releases


class _ClearsCache(Probe):
    """Empties the cache afterwards if a block inside the model switched it on again."""

    def __init__(self, context: Context, undo: contextlib.ExitStack) -> None:
        super().__init__(context)
        self._undo: contextlib.ExitStack | None = undo

    def before_op(self, started: PendingOp) -> None:
        if self._undo is not None and _torch.is_autocast_cache_enabled():
            self._undo.callback(_torch.clear_autocast_cache)
            self._undo = None


@contextlib.contextmanager
def autocast_cache_kept() -> Iterator[tuple[Callable[[Context], Probe], ...]]:
    """Switch the cache off for the block. Yields the probes with which to record the call."""
    _torch.autocast_increment_nesting()
    if not _torch.autocast_decrement_nesting():  # the caller is in no autocast block
        yield ()
        return
    with contextlib.ExitStack() as undo:
        undo.callback(_torch.set_autocast_cache_enabled, _torch.is_autocast_cache_enabled())
        # Merely clearing it would change the order in which the caller's gradients are summed.
        _torch.set_autocast_cache_enabled(False)
        yield (lambda context: _ClearsCache(context, undo),)
