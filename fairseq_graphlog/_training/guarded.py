"""Error guards and monkey-patching, for code that runs inside a user's training job."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Iterator

from .._log import warn_of

_ABSENT = object()


@contextlib.contextmanager
def warn_on_error(action: str) -> Iterator[None]:
    """Log an exception from the block as "could not <action>", so that training goes on."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - no error of ours may stop training
        warn_of(action, error)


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


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Intercept calls of `owner.name` for good. The owner may also be a class."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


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
