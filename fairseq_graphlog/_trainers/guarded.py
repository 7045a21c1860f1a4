"""Inside somebody's training job, a fault of ours may only be a warning."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from .._log import logger

_ABSENT = object()


@contextlib.contextmanager
def warning_instead(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as fault:  # noqa: BLE001 - training goes on whatever it was
        logger.warning(
            "could not %s (%s: %s); training is not affected", action, type(fault).__name__, fault
        )
        logger.debug("the fault's traceback", exc_info=True)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute on the object itself, then leave the object as it was."""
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
