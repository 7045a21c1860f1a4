"""Changes the process and takes that back, also if a KeyboardInterrupt lands in the middle.

An `Undo` lists what one user has changed, a `SharedPatch` is a change that several users need, and
`SureExit` makes sure that a `with` block's `Undo` is closed. `replaced`, `intercepted`, `wrap`
and `MethodWrapper` stand in for a trainer's methods. This is all that a recording changes:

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
    ProcessGroup's collectives, under DDP         _capture/compat/ranks.py

And this is what the adapters and the commands change, for a step, a `watch` block or for good:

    a transformers Trainer's methods              _training/transformers.py
    DataLoader's `__next__`, under Lightning      _training/lightning.py
    fairseq's options, entry points and Trainer   _training/fairseq/
    backward, clipping, scalers, loaders, `gc`    _capture/compat/training.py, under a `Follower`
    any module's name for torch's clipping        _capture/compat/training.py, likewise
    nn.Module's `__init__` and `__setstate__`     _capture/scopes/construction.py, likewise
    `eval`, loaders, `load_state_dict`, saving    _training/beside/, for a run or a whole job
    sys.excepthook, atexit, the trainers' `fit`   _launch/follower.py, likewise
    our logger's handlers and level               _launch/follower.py, likewise
    a fairseq job's Trainer, the default group    _launch/fairseq_check.py, under check
    all that writes a file                        _launch/checker.py and startup/, under check
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import pkgutil
import sys
import threading
import weakref
from typing import Any, Callable, ContextManager, Iterator, TypeVar

from ._log import warn_on_error

_T = TypeVar("_T")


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

    def stand_in(self, owner: object, name: str, wrapper: object) -> None:
        """Like `replace`, but the wrapper stays if others have wrapped it in turn, as dynamo does.

        So it must go on working afterwards.
        """
        original = getattr(owner, name)

        def restore() -> None:
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

        self.add(restore)
        setattr(owner, name, wrapper)

    def stand_in_everywhere(self, original: object, wrapper: object) -> None:
        """Replace a function in each module that has imported it by name, and in a notebook."""
        self.add(_rebind, wrapper, original)
        _rebind(original, wrapper)

    def holding(self, value: _T) -> list[_T]:
        """Return a list that has the value until this closes, for a wrapper that may outlive it."""
        held = [value]
        self.add(held.clear)
        return held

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


def _rebind(old: object, new: object) -> None:
    """Search the heap, which takes some milliseconds. What `gc.freeze` has hidden is not found."""
    for holder in gc.get_referrers(old):
        if type(holder) is dict and "__builtins__" in holder:
            holder.update({name: new for name, value in list(holder.items()) if value is old})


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


_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute in the object's own `__dict__` for the block, then restore it."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before


def intercepted(owner: Any, name: str, wrapper: Callable[..., Any]) -> ContextManager[None]:
    """Route calls of `owner.name` through `wrapper(original, *args, **kwargs)` for the block."""
    return replaced(owner, name, functools.partial(wrapper, getattr(owner, name)))


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], undo: Undo | None = None) -> None:
    """Intercept calls of `owner.name` until `undo` closes, or for good. It may also be a class."""
    original, undo = getattr(owner, name), undo or Undo()
    wrappers = undo.holding(wrapper)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        for each in wrappers:
            return each(original, *args, **kwargs)
        return original(*args, **kwargs)

    undo.stand_in(owner, name, wrapped)


class MethodWrapper:
    """Wraps an object's method. Once removed, it just calls the original."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._place = vars(owner), name
        self._remove_ended()
        original = getattr(owner, name)
        functools.update_wrapper(self, original)  # torch's schedulers look for their mark on it
        self.original = original
        self.was_attribute = name in vars(owner)
        self.around: Callable[..., Any] | None = around
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.original(*args, **kwargs)
        return self.around(self.original, *args, **kwargs)

    def remove(self) -> None:
        self.around = None
        self._remove_ended()

    def _remove_ended(self) -> None:
        """Callbacks end in the order in which they began, so the last to end removes them all."""
        attributes, name = self._place
        while isinstance(top := attributes.get(name), MethodWrapper) and top.around is None:
            if top.was_attribute:
                attributes[name] = top.original
            else:
                del attributes[name]


def around_import(
    name: str, block: Callable[[], ContextManager[object]], undo: Undo | None = None
) -> None:
    """Have a module's code run inside `block()`, if it is first imported before `undo` closes."""
    finder = _Finder(name, block)
    if undo is not None:
        undo.add(finder.remove)
    sys.meta_path.insert(0, finder)


@contextlib.contextmanager
def standard_library_first() -> Iterator[None]:
    """Keep a script's own `statistics.py` from the block's imports, and theirs from the script."""
    library, path = os.path.dirname(os.__file__), sys.path[:]
    ahead = [each or "." for each in path[: path.index(library)]] if library in path else []
    names = {each.name for each in pkgutil.iter_modules(ahead)}
    names = {x for x in names if any(os.path.exists(f"{library}/{x}{end}") for end in ("", ".py"))}
    if not names:
        yield
        return
    held = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.modules.update({n: x for n, x in held.items() if str(x.__file__).startswith(library)})
    sys.path.insert(0, library)
    try:
        yield
    finally:
        sys.path[:] = path
        for name in names:
            sys.modules.pop(name, None)
        sys.modules.update(held)


class _Finder:
    """An import hook that finds one module as Python would, and wraps its loader."""

    def __init__(self, name: str, block: Callable[[], ContextManager[object]]) -> None:
        self.name, self.block = name, block

    def remove(self) -> None:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.origin is not None:  # None for a namespace package
            spec.loader = _Loader(spec.loader, self)
        return spec


class _Loader:
    """Runs the module's own loader inside the block, and leaves no trace."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._finder.block():
            self._loader.exec_module(module)
            self._finder.remove()


def after_import(name: str, use: Callable[[Any], object], undo: Undo | None = None) -> None:
    """Call `use` with a module as soon as the script has imported it, unless `undo` has closed."""

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        yield
        with warn_on_error(f"follow {name}"), standard_library_first():
            use(sys.modules[name])

    if name in sys.modules:
        with block():
            return
    around_import(name, block, undo)
