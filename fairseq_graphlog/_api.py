"""The library: `trace`, `add_graph`, `record` and the `Graph` that they give."""

from __future__ import annotations

import sys
from types import TracebackType
from typing import Any, Callable, Mapping

from torch import nn

from ._capture.binding import bind
from ._capture.settings import Settings
from ._capture.state import ModelState, generators_kept
from ._graph import Finding, GraphData
from ._headroom import headroom
from ._log import logger
from ._output import dot
from ._output.table import text_table
from ._output.writing import check_destination, write_graph
from ._recording import Session, check_model


class Graph:
    """What a model did in one call or step. `trace`, `add_graph` and `record` make it."""

    def __init__(self, _data: GraphData) -> None:
        self._data = _data

    @property
    def findings(self) -> tuple[Finding, ...]:
        """What is wrong, as records of `kind`, `module`, `op`, `source` and `message`."""
        return self._data.findings

    def write(self, writer: Any, tag: str | None = None, step: int = 0) -> None:
        """Write to torch's or tensorboardX's SummaryWriter: as the run's graph, or under `tag`."""
        check_destination(writer, tag, step)
        write_graph(writer, self._data, step, as_run_graph=tag is None, tag=tag)

    def summary(self) -> str:
        """Return a table with one row for each module, then the totals and the findings."""
        return text_table(self._data)

    def __repr__(self) -> str:
        kind, nodes = self._data.modules[""].type, len(self._data.nodes)
        return f"<Graph of {kind}: {nodes} nodes, {len(self.findings)} findings>"

    def _repr_svg_(self) -> str | None:
        try:
            return dot.render(dot.dot_source(self._data), "svg").decode()
        except dot.GraphvizError as error:
            logger.warning("%s", error)
            return None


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


def record(model: nn.Module) -> _Recording:
    """Watch the `with` block, its backward pass included, and change nothing in it."""
    return _Recording(check_model(model))


class _Recording:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._session: Session | None = None
        self._graph: Graph | None = None

    @property
    def graph(self) -> Graph:
        if self._graph is None:
            raise RuntimeError("the graph is ready once the `with record(...)` block has ended")
        return self._graph

    def __enter__(self) -> _Recording:
        if self._session is not None:
            raise RuntimeError("this recording is already running")
        session = Session(self._model, Settings())
        session.start(sys._getframe(1))
        self._session, self._graph = session, None
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        session, self._session = self._session, None
        if session is not None:
            _conclude(session, error, self._keep)

    def _keep(self, graph: Graph) -> None:
        self._graph = graph


@headroom()
def _trace(
    model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, use: Callable[[Graph], None]
) -> Graph:
    modules = list(check_model(model).modules())
    call = bind(model, args, kwargs).on_model_device(modules)
    state = ModelState(modules)
    settings = Settings(
        trains=False,
        inputs=call.named_inputs,
        before_write=state.before_write,
        before_backward=state.before_backward,
    )
    session = Session(model, settings)
    with generators_kept(modules):
        try:
            session.start(sys._getframe())
            try:
                call()
            except BaseException as error:
                _conclude(session, error, use)
                raise
            graph = _conclude(session, None, use)
        finally:
            state.restore()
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
            session.report(data)
            use(graph)
    except Exception as fault:
        if error is None:
            raise
        logger.warning("could not draw the graph of the step that raised: %r", fault)
        return None
    return graph
