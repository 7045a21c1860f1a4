"""Error guards and monkey-patching, for code that runs inside a user's training job."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Iterator

from .._log import logger

_ABSENT = object()


@contextlib.contextmanager
def warn_on_error(action: str) -> Iterator[None]:
    """Log an exception from the block as "could not <action>", so that training goes on."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - no error of ours may stop training
        logger.warning(
            "could not %s (%s: %s); training is not affected", action, type(error).__name__, error
        )
        logger.debug("traceback of the error above", exc_info=True)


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
