"""Keeps a call of ours out of the cache of the caller's `autocast` block.

The cache holds each weight's cast until the outermost block ends. One that was made without
gradients, or from values that were put back since, would serve the caller's next call too.
"""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator

import torch

from ..ops import Started
from ..probes.probe import Context, Probe

_torch: Any = torch  # these functions have no types in older releases


class _ClearsCache(Probe):
    """Empties the cache afterwards if a block inside the model switched it on again."""

    def __init__(self, context: Context, undo: contextlib.ExitStack) -> None:
        super().__init__(context)
        self._undo: contextlib.ExitStack | None = undo

    def before_op(self, started: Started) -> None:
        if self._undo is not None and _torch.is_autocast_cache_enabled():
            self._undo.callback(_torch.clear_autocast_cache)
            self._undo = None


@contextlib.contextmanager
def autocast_cache_kept() -> Iterator[tuple[Callable[[Context], Probe], ...]]:
    """Yield the probes that the call's recording needs for this."""
    _torch.autocast_increment_nesting()
    if not _torch.autocast_decrement_nesting():  # the model's own blocks clear up after themselves
        yield ()
        return
    with contextlib.ExitStack() as undo:
        undo.callback(_torch.set_autocast_cache_enabled, _torch.is_autocast_cache_enabled())
        # Merely clearing it would change the order in which the caller's gradients are summed.
        _torch.set_autocast_cache_enabled(False)
        yield (lambda context: _ClearsCache(context, undo),)
