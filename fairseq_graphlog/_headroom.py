"""Keeps a recording's own objects and frames from running into the interpreter's limits."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from typing import Iterator

from ._patching import SharedPatch, Undo

_NEVER = 1_000_000_007
# A choice: under a thousand ops' worth of ours, so the step's garbage does not pile up.
_YOUNG_OBJECTS = 20_000
_STACK_FACTOR = 2
_MAX_RECURSION_LIMIT = 2**31 - 1
_usual: list[int] = []  # the thresholds of the collector before they were raised


@contextlib.contextmanager
def headroom() -> Iterator[None]:
    """Raise the limits for a block of our own code, in which only a step gets collections."""
    undo = Undo()
    try:
        _LIMITS.use(undo, undo)
        yield
        undo.close()
    finally:
        undo.close()


def raise_limits(undo: Undo) -> None:
    """Raise the limits for a step, until `undo` closes. The process's last user resets them."""
    _LIMITS.use(undo, undo)
    _STEPS.use(undo, undo)


def _stop_collecting(undo: Undo) -> None:
    """Keep our many small objects, which are no garbage, from setting off the collector."""
    young, middle, _ = _usual[:] = gc.get_threshold()
    _set_thresholds(undo, young and _NEVER, middle, _NEVER)


def _collect_young_garbage(undo: Undo) -> None:
    young, *older = gc.get_threshold()
    if young == _NEVER:
        _set_thresholds(undo, max(_usual[0], _YOUNG_OBJECTS), *older)


def _set_thresholds(undo: Undo, *raised: int) -> None:
    usual = gc.get_threshold()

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


_LIMITS = SharedPatch(_stop_collecting, _deepen_stack)
_STEPS = SharedPatch(_collect_young_garbage)  # while a step runs in any thread
if hasattr(os, "register_at_fork"):  # a child of another thread would never collect again
    os.register_at_fork(after_in_child=lambda: _collect_young_garbage(Undo()))
