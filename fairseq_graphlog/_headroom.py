"""Keeps a recording's own objects and frames from running into the interpreter's limits."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from typing import Iterator

from ._undo import Undo

_NEVER = 1_000_000_007
_STACK_FACTOR = 2
_MAX_RECURSION_LIMIT = 2**31 - 1

_lock = threading.RLock()
_limits = Undo()
_users: set[Undo] = set()


@contextlib.contextmanager
def headroom() -> Iterator[None]:
    """Raise the limits for the length of a block."""
    undo = Undo()
    try:
        raise_limits(undo)
        yield
        undo.close()
    finally:
        undo.close()


def raise_limits(undo: Undo) -> None:
    """Raise the limits until `undo` closes. They are the process's: the last user resets them."""
    undo.add(_leave, undo)
    with _lock:
        is_first = not _users
        _users.add(undo)
        if is_first:
            _postpone_full_collections()
            _deepen_stack()


def _leave(user: Undo) -> None:
    with _lock:
        _users.discard(user)
        if not _users:
            _limits.close()


def _postpone_full_collections() -> None:
    """Our many small objects would set off walks of the whole process. Young garbage still goes."""
    young, middle, usual = gc.get_threshold()

    def reset() -> None:
        young, middle, now = gc.get_threshold()
        if now == _NEVER:  # otherwise the step has chosen its own
            gc.set_threshold(young, middle, usual)

    _limits.add(reset)
    gc.set_threshold(young, middle, _NEVER)


def _deepen_stack() -> None:
    """With hooks on, each module call takes a frame more, which a recursive model may not have."""
    usual = sys.getrecursionlimit()
    raised = min(usual * _STACK_FACTOR, _MAX_RECURSION_LIMIT)

    def reset() -> None:
        if sys.getrecursionlimit() == raised:
            with contextlib.suppress(RecursionError):  # this thread is deeper than that by now
                sys.setrecursionlimit(usual)

    _limits.add(reset)
    sys.setrecursionlimit(raised)
