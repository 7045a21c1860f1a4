"""Surrounds a call of ours, so that it leaves nothing changed."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable, Iterator, Sequence

from torch import nn

from .generators import generators_kept
from .settings import Settings
from .state import ModelState
from .state.autocast import autocast_cache_kept


@contextlib.contextmanager
def sandbox(modules: Sequence[nn.Module], others: Iterable[Any] = ()) -> Iterator[Settings]:
    """Put back the model, the generators and autocast's cache when the block ends.

    The call must be recorded with the settings that this yields, which see its writes coming.
    """
    state = ModelState(modules, others)
    with generators_kept(modules, state.objects), autocast_cache_kept() as probes:
        try:
            yield Settings(
                is_real_step=False,
                extra_probes=(*probes, state.probe),
                before_write=state.before_write,
                before_backward=state.before_backward,
            )
        finally:
            state.restore()
