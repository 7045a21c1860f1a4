"""Takes back changes to the process, also if a KeyboardInterrupt lands in the middle."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable


class Undo:
    """Like an ExitStack, but with no moment at which a change is made and not yet listed.

    Add each step before making its change. So a step must do no harm if that change was never
    made, or has been taken back already.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def add(self, step: Callable[..., object], *args: Any) -> None:
        self._steps.append(functools.partial(step, *args))

    def close(self) -> None:
        """Run the steps, the latest first. One that is interrupted runs once more."""
        try:
            while self._steps:
                self._steps[-1]()
                self._steps.pop()
        except BaseException:
            self._finish()
            raise

    def _finish(self) -> None:
        while self._steps:
            try:
                self._steps.pop()()
            except Exception:  # noqa: BLE001 - the caller raises the first
                continue


class SureExit:
    """Decorates `__exit__`, for an interrupt that lands before its first line.

    `with` looks `__exit__` up before it enters, and drops it when the block has ended. The block's
    `_close` is called then, unless it has run and set `_exit_reference` to None.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, block: Any, owner: type | None = None) -> Callable[..., None]:
        if block is None:
            return self._method
        bound = functools.partial(self._method, block)
        if not block._is_running:
            block._exit_reference = weakref.ref(bound, lambda _: block._close())
        return bound
