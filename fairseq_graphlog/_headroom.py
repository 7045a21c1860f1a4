"""Keeps a recording's own objects and frames from running into the interpreter's limits."""

from __future__ import annotations

import contextlib
import gc
import sys
from typing import Iterator

from ._patching import SharedPatch, Undo

_NEVER = 1_000_000_007
# A choice: under a thousand ops' worth of ours, so the step's garbage does not pile up.
_YOUNG_OBJECTS = 20_000
_STACK_FACTOR = 2
_MAX_RECURSION_LIMIT = 2**31 - 1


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
    _LIMITS.use(undo, undo)


def _collect_less_often(undo: Undo) -> None:
    """Keep our many small objects from setting off the collector. Young garbage still goes."""
    usual = gc.get_threshold()
    raised = (usual[0] and max(usual[0], _YOUNG_OBJECTS), usual[1], _NEVER)

    def reset() -> None:  # but for what the step has set itself
        choices = zip(gc.get_threshold(), raised, usual)
        gc.set_threshold(*(before if now == ours else now for now, ours, before in choices))

    undo.add(reset)
    gc.set_threshold(*raised)


def _deepen_stack(undo: Undo) -> None:
    """Raise the recursion limit: with hooks on, each module call takes one frame more."""
    usual = sys.getrecursionlimit()
    raised = min(usual * _STACK_FACTOR, _MAX_RECURSION_LIMIT)

    def reset() -> None:
        if sys.getrecursionlimit() == raised:
            with contextlib.suppress(RecursionError):  # this thread is deeper than that by now
                sys.setrecursionlimit(usual)

    undo.add(reset)
    sys.setrecursionlimit(raised)


_LIMITS = SharedPatch(_collect_less_often, _deepen_stack)
