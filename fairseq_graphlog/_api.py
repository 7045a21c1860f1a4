"""The library: `trace`, `add_graph` and `record`."""

from __future__ import annotations

import dataclasses
import sys
from types import TracebackType
from typing import Any, Callable, Mapping

from torch import nn

from ._capture.binding import bind
from ._capture.sandbox import sandbox
from ._capture.scopes.models import Models
from ._capture.settings import Settings
from ._graph import Graph
from ._headroom import headroom
from ._log import logger
from ._reports.events.writing import check_destination
from ._session import Session, check_model, log_findings
from ._undo import SureExit


def trace(model: nn.Module, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Graph:
    """Call the model once and return its graph. The model and the generators stay as they were.

    A plain tuple in `args` is the positional arguments. Anything else is a batch, which
    is fitted to `forward`.
    """
    return _trace(model, args, kwargs, lambda graph: None)


def add_graph(
    writer: Any,
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tag: str | None = None,
    step: int = 0,
) -> Graph:
    """Trace the model and write its graph. If the model raises, write the part that ran."""
    check_destination(writer, tag, step)
    return _trace(model, args, kwargs, lambda graph: graph.write(writer, tag, step))


def record(model: nn.Module | Mapping[str, nn.Module]) -> _Recording:
    """Watch the `with` block, its backward pass included, and change nothing in it.

    Several models, such as a student and its teacher, go in as a mapping from their names.
    """
    return _Recording(Models(model) if isinstance(model, Mapping) else check_model(model))


class _Recording:
    """The `with` block of `record`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._session: Session | None = None
        self._graph: Graph | None = None
        self._exit_reference: object = None

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            raise RuntimeError("the graph is ready once the `with record(...)` block has ended")
        return self._graph

    def __enter__(self) -> _Recording:
        if self._is_running:
            raise RuntimeError("this recording is already running")
        session = Session(self._model, Settings())
        try:
            session.start(sys._getframe(1))
            self._session, self._graph = session, None
            return self
        except BaseException:
            self._session = None
            session.close()
            raise

    @SureExit
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._session is not None:
                _conclude(self._session, error, self._keep)
        finally:
            self._close()

    @property
    def _is_running(self) -> bool:
        return self._session is not None

    def _close(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = self._exit_reference = None

    def _keep(self, graph: Graph) -> None:
        self._graph = graph


@headroom()
def _trace(
    model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, use: Callable[[Graph], None]
) -> Graph:
    modules = list(check_model(model).modules())
    call = bind(model, args, kwargs).on_model_device(modules)
    with sandbox(modules) as settings:
        session = Session(model, dataclasses.replace(settings, inputs=call.named_inputs))
        try:
            return _watch_call(session, call, use)
        finally:
            session.close()


def _watch_call(session: Session, call: Callable[[], Any], use: Callable[[Graph], None]) -> Graph:
    session.start(sys._getframe())
    try:
        call()
    except BaseException as error:
        _conclude(session, error, use)
        raise
    graph = _conclude(session, None, use)
    assert graph is not None
    return graph


def _conclude(
    session: Session, error: BaseException | None, use: Callable[[Graph], None]
) -> Graph | None:
    """Hand the graph to `use`. A fault of ours is raised, unless it would hide the model's own."""
    try:
        data = session.stop(error)
        graph = Graph(data)
        if error is None or isinstance(error, Exception):
            log_findings(data.findings)
            use(graph)
    except Exception as fault:
        if error is None:
            raise
        logger.warning("could not draw the graph of the step that raised: %r", fault)
        return None
    return graph
