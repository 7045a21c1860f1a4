"""The one way to call a user's model: under recording, with all that it changes restored."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from typing import Any, Callable, Collection, Iterator

from torch import nn

from .._capture.binding import BoundCall
from .._capture.settings import Settings
from .._data.recording import Recording
from .._session import Session
from .state import ModelState
from .state.autocast import autocast_cache_kept
from .state.generators import generators_kept


@contextlib.contextmanager
def sandbox(model: nn.Module, others: Collection[Any] = ()) -> Iterator[Settings]:
    """Restore the model, the `others`, the generators and autocast's cache when the block ends.

    Yields the settings for `record_call`, with which a weight is copied just before it is written.
    """
    modules = list(model.modules())
    state = ModelState(modules, others)
    faults: list[Exception] = []

    def noting_faults(hook: Callable[..., None], *args: Any) -> None:
        try:
            hook(*args)
        except Exception as fault:
            faults.append(fault)
            raise

    with generators_kept(modules, state.objects), autocast_cache_kept() as probes:
        try:
            yield Settings(
                is_real_step=False,
                extra_probes=(*probes, state.probe),
                before_write=functools.partial(noting_faults, state.before_write),
                before_backward=functools.partial(noting_faults, state.before_backward),
            )
        finally:
            state.restore()
            if faults:  # the hooks run inside the model, which may catch this or be blamed for it
                raise faults[0] from None


def record_call(
    model: nn.Module,
    call: BoundCall,
    settings: Settings,
    on_error: Callable[[Session, BaseException], None],
    on_result: Callable[[Any], None] = lambda result: None,
) -> Recording:
    """Record a call of the model or of a submodule. If it raises, `on_error` stops the session."""
    session = Session(model, dataclasses.replace(settings, inputs=call.named_inputs))
    try:
        session.start(sys._getframe())
        try:
            on_result(call())
        except BaseException as error:
            on_error(session, error)
            raise
        return session.stop_recording()
    finally:
        session.close()
