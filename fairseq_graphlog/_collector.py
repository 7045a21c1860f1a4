"""Keeps Python's full garbage collections out of a recording."""

from __future__ import annotations

import contextlib
import gc
import threading
from typing import Iterator

_NEVER = 1_000_000_007
_lock = threading.Lock()
_usual: list[int] = []  # the threshold to go back to, once for each block that is running


@contextlib.contextmanager
def full_collections_postponed() -> Iterator[None]:
    """Our many small objects would set off walks of the whole process. Young garbage still goes."""
    with _lock:
        young, middle, old = gc.get_threshold()
        _usual.append(_usual[0] if _usual else old)
        gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        with _lock:
            usual = _usual.pop()
            young, middle, old = gc.get_threshold()
            if not _usual and old == _NEVER:  # otherwise the step has chosen its own
                gc.set_threshold(young, middle, usual)
