"""Keeps a recording's own objects and frames from running into the interpreter's limits."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from typing import Iterator

_NEVER = 1_000_000_007
_STACK_FACTOR = 2
_MAX_RECURSION_LIMIT = 2**31 - 1
_lock = threading.Lock()
_changes = contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def headroom() -> Iterator[None]:
    """The limits are the process's, so the last block to end puts them back."""
    global _users
    with _lock:
        if not _users:
            _changes.enter_context(_full_collections_postponed())
            _changes.enter_context(_deeper_stack())
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _changes.close()


@contextlib.contextmanager
def _full_collections_postponed() -> Iterator[None]:
    """Our many small objects would set off walks of the whole process. Young garbage still goes."""
    young, middle, usual = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    yield
    young, middle, now = gc.get_threshold()
    if now == _NEVER:  # otherwise the step has chosen its own
        gc.set_threshold(young, middle, usual)


@contextlib.contextmanager
def _deeper_stack() -> Iterator[None]:
    """With hooks on, each module call takes a frame more, which a recursive model may not have."""
    usual = sys.getrecursionlimit()
    raised = min(usual * _STACK_FACTOR, _MAX_RECURSION_LIMIT)
    sys.setrecursionlimit(raised)
    yield
    if sys.getrecursionlimit() == raised:
        with contextlib.suppress(RecursionError):  # this thread is deeper than that by now
            sys.setrecursionlimit(usual)
