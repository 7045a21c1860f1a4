"""Changes the process and takes that back, also if a KeyboardInterrupt lands in the middle.

An `Undo` lists what one user has changed, a `SharedPatch` is a change that several users need, and
`SureExit` makes sure that a `with` block's `Undo` is closed. This is all that a recording changes:

    what                                          where
    the collector's thresholds, recursion limit   _headroom.py
    the stack of function modes                   _capture/watcher.py
    the stack of dispatch modes (our own calls)   _capture/compat/dispatch.py
    global hooks on modules                       _capture/compat/hooks.py
    hooks on parameters                           _capture/compat/hooks.py
    torch.overrides.has_torch_function            _capture/compat/hooks.py
    torch.utils.weakref                           _capture/compat/hooks.py
    one of the filters of `warnings`              _capture/compat/hooks.py
    hooks on autograd's functions                 _capture/dataflow/autograd.py
    dynamo's switch, and its stance (own calls)   _capture/compat/compiled.py
    sys.setprofile, as compiled code returns      _capture/compat/compiled.py
    Optimizer._optimizer_step_code                _capture/compat/optimizers.py
"""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any, Callable


class Undo:
    """Like an ExitStack, but with no moment at which a change is made and not yet listed.

    Add each step before making its change. So a step must do no harm if that change was never
    made, or has been taken back already.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    @property
    def is_empty(self) -> bool:
        return not self._steps

    def add(self, step: Callable[..., object], *args: Any) -> None:
        self._steps.append(functools.partial(step, *args))

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute, and add the step that restores it."""
        self.add(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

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


class SharedPatch:
    """A change to the process that lasts as long as any recording, in any thread, needs it."""

    def __init__(self, *changes: Callable[[Undo], object]) -> None:
        """Each function makes a change, and adds what takes it back to the given `Undo`."""
        self.users: list[Any] = []
        self.lock = threading.RLock()
        self.undo = Undo()
        self._changes = changes

    def use(self, user: object, undo: Undo) -> None:
        """Keep the change in place until `undo` closes."""
        undo.add(self._release, user)
        with self.lock:
            self.users = [*self.users, user]  # a new list, since other threads may be reading it
            if len(self.users) == 1:
                for change in self._changes:
                    change(self.undo)

    def _release(self, user: object) -> None:
        with self.lock:
            self.users = [each for each in self.users if each is not user]
            if not self.users:
                self.undo.close()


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
