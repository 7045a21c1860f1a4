"""Recording inside somebody's training job, where a fault of ours may only be a warning."""

from __future__ import annotations

import contextlib
from types import FrameType
from typing import Any, Iterator

from .._capture.settings import Settings
from .._data.graph import GraphData
from .._log import logger
from .._session import Session


@contextlib.contextmanager
def warning_instead(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as fault:  # noqa: BLE001 - training goes on whatever it was
        logger.warning(
            "could not %s (%s: %s); training is not affected", action, type(fault).__name__, fault
        )
        logger.debug("the fault's traceback", exc_info=True)


def start_session(model: Any, settings: Settings, frame: FrameType) -> Session | None:
    with warning_instead("record the graph"):
        session = Session(model, settings)
        session.start(frame)
        return session
    return None


def stop_session(session: Session | None, error: BaseException | None) -> GraphData | None:
    """Return the graph, unless recording failed or the step was interrupted."""
    if session is not None:
        with warning_instead("record the graph"):
            graph = session.stop(error)
            return graph if error is None or isinstance(error, Exception) else None
    return None
