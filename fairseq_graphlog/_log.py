"""The logger that every message goes to, and the guard that turns our errors into warnings."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from typing import Any, Callable, Iterator, TypeVar, cast

logger = logging.getLogger("fairseq_graphlog")

_Method = TypeVar("_Method", bound=Callable[..., None])


def log_to_stderr(level: int) -> None:
    """Keep our lines out of a script's own logging, and so out of its files and stdout."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("graphlog %(levelname)s: %(message)s"))
    logger.handlers, logger.propagate, logger.disabled = [handler], False, False
    logger.setLevel(level)


@contextlib.contextmanager
def warn_on_error(action: str) -> Iterator[None]:
    """Log an exception from the block as "could not <action>", so that training goes on."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - no error of ours may stop training
        _warn_of(action, error)


def stops_on_error(action: str) -> Callable[[_Method], _Method]:
    """Guard methods that run in every step: an error is one warning, and clears `self.is_on`."""

    def decorate(method: _Method) -> _Method:
        @functools.wraps(method)
        def guarded(self: Any, *args: Any) -> None:
            if self.is_on:
                try:
                    method(self, *args)
                except Exception as error:  # noqa: BLE001 - no error of ours may stop training
                    self.is_on = False
                    _warn_of(action, error)

        return cast(_Method, guarded)

    return decorate


def _warn_of(action: str, error: Exception) -> None:
    logger.warning(
        "could not %s (%s: %s); training is not affected", action, type(error).__name__, error
    )
    logger.debug("traceback of the error above", exc_info=error)
