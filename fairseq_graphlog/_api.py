"""The library's functions: `trace`, `add_graph`, `record`, `check_leaks` and `compare`."""

from __future__ import annotations

import functools
import sys
from types import TracebackType
from typing import Any, Callable, Mapping

from torch import nn

from ._capture.binding import bind
from ._capture.scopes.inventory import Models
from ._capture.settings import Settings
from ._data.graph import GraphData
from ._graph import Graph
from ._headroom import headroom
from ._log import logger
from ._passes.compare.judgement import with_inputs_cast
from ._passes.compare.report import compare_calls
from ._passes.leaks.search import check_call
from ._passes.sandbox import ModelRaised, Runner, record_call, sandbox
from ._patching import SureExit
from ._reports.events.writing import check_destination
from ._session import Session, check_model, graph_of, log_findings


def trace(model: nn.Module, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Graph:
    """Call the model once and return its `Graph`.

    The call runs in the model's current mode and in the caller's grad mode. Afterwards the
    weights, buffers, gradients and random generators are as they were, also if it raised.

    Args:
        model: The module to call.
        args: A plain tuple of positional arguments, or a batch to fit to `forward`: a tensor, a
            list, a mapping of keyword arguments, a fairseq sample, or any other object.
        kwargs: More keyword arguments.

    Raises:
        TypeError: If `model` is no module, or the batch does not fit `forward`. An error of the
            model's own is raised unchanged.

    Example:
        >>> import torch
        >>> from fairseq_graphlog import trace
        >>> trace(torch.nn.Linear(8, 2), torch.ones(4, 8)).modules[""].output_shape
        (4, 2)
    """
    return _trace(model, args, kwargs, use=lambda graph: None)


def add_graph(
    writer: Any,
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tag: str | None = None,
    step: int = 0,
) -> Graph:
    """Call the model as `trace` does, write its `Graph` for TensorBoard, and return it.

    Args:
        writer: A `SummaryWriter`, torch's or tensorboardX's.
        model, args, kwargs: As for `trace`.
        tag: Adds the graph under this name. Without one, it is the run's main graph.
        step: TensorBoard replaces a run's graph only with one at a higher step.

    Raises:
        TypeError: As `trace` does, or if `writer`, `tag` or `step` has the wrong type. If the model
            raises, the part that ran is written before its error is raised again.

    Example:
        >>> import tempfile, torch
        >>> from tensorboardX import SummaryWriter
        >>> from fairseq_graphlog import add_graph
        >>> with tempfile.TemporaryDirectory() as logdir, SummaryWriter(logdir) as writer:
        ...     graph = add_graph(writer, torch.nn.Linear(8, 2), torch.ones(4, 8))
    """
    check_destination(writer, tag, step)
    return _trace(model, args, kwargs, use=lambda graph: graph.write(writer, tag, step))


def record(model: nn.Module | Mapping[str, nn.Module]) -> RecordedBlock:
    """Record a `with` block, its backward pass included, without changing what it computes.

    Args:
        model: A module, or several by name, as in `{"student": a, "teacher": b}`.

    Returns:
        A context manager, whose `graph` is ready once the block has ended.

    Raises:
        TypeError: If `model` is neither.

    Example:
        >>> import torch
        >>> from fairseq_graphlog import record
        >>> model = torch.nn.Linear(8, 2)
        >>> with record(model) as recording:
        ...     model(torch.ones(4, 8)).sum().backward()
        >>> recording.graph.findings
        ()
    """
    if isinstance(model, Mapping) and not model:
        raise ValueError("the mapping of models is empty")
    return RecordedBlock(Models(model) if isinstance(model, Mapping) else check_model(model))


@headroom()
def check_leaks(
    model: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    causal: str | None = None,
    padding: Mapping[str, float] | None = None,
) -> Graph:
    """Look for outputs that depend on other examples, on later positions or on padding.

    It calls the model about a dozen times in eval mode, on changed copies of the batch, and
    restores it as `trace` does.

    Args:
        model, args, kwargs: As for `trace`. The inputs have their examples along the first axis.
        causal: The name of the input whose second axis is time.
        padding: The pad value of each input that can be lengthened along its second axis.

    Returns:
        The model's `Graph`. Its `findings` name the op at which each leak begins, and its
        `summary()` says what was checked and what was not.

    Raises:
        TypeError: As `trace` does, or if `causal` or `padding` has the wrong type.
        ValueError: If they do not fit the inputs. An error of the model's own on the unchanged
            batch is raised as it is.

    Example:
        >>> import torch
        >>> from fairseq_graphlog import check_leaks
        >>> over_time = torch.nn.Softmax(dim=1)
        >>> check_leaks(over_time, torch.randn(4, 10, 8), causal="input").findings[0].kind
        'future leak'
    """
    call = bind(check_model(model), args, kwargs)
    return _publish_passes(lambda: check_call(model, call, causal=causal, pad_values=padding))


@headroom()
def compare(
    reference: nn.Module,
    candidate: nn.Module,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    candidate_args: Any = None,
    tolerance: float | None = None,
) -> Graph:
    """Find where a port, a refactoring or a cast of a model first disagrees with the original.

    Results are paired by their values, so the two need share no names, layouts or ops. Outputs
    under the same key must agree, and tuples must keep their order. Both models run in eval mode,
    twice or more if they differ, and are restored as by `trace`.

    Args:
        reference: The model that is taken to be right.
        candidate: The model to check against it.
        args, kwargs: As for `trace`.
        candidate_args: The candidate's batch, in any form that `args` takes, if it needs another.
        tolerance: The largest RMS of the outputs' difference, over the RMS of the reference's
            output. By default it follows the dtypes. Integers and booleans must be equal, unless
            rounding may have tipped them, as in an `argmax`.

    Returns:
        The candidate's `Graph`. If the outputs differ, it has one warning, `differs`, which names
        the first op that goes wrong. Its `modules` have their `difference`.

    Raises:
        TypeError: As `trace` does, or if `tolerance` is no number. An error of either model's own
            is raised as it is.
        ValueError: If `tolerance` is negative or not finite.

    Example:
        >>> import copy, torch
        >>> from fairseq_graphlog import compare
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
        >>> port = copy.deepcopy(model)
        >>> port[1] = torch.nn.GELU("tanh")
        >>> [(x.kind, x.module) for x in compare(model, port, torch.randn(4, 8)).findings]
        [('differs', '1')]
    """
    call = bind(check_model(reference, "reference"), args, kwargs)
    check_model(candidate, "candidate")
    if candidate_args is None:
        try:
            other = bind(candidate, args, kwargs)
        except TypeError as problem:
            raise TypeError(f"{problem}. Give the candidate's batch as candidate_args") from None
        call, other = with_inputs_cast(call, candidate), with_inputs_cast(other, reference)
    else:
        other = bind(candidate, candidate_args, None)
    runners = Runner(reference, call, all_outputs=True), Runner(candidate, other, all_outputs=True)
    return _publish_passes(lambda: compare_calls(*runners, tolerance))


class RecordedBlock:
    """The context manager that `record` returns. It can be used again, but not inside itself."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._session: Session | None = None
        self._graph: Graph | None = None
        self._exit_reference: object = None

    @property
    def graph(self) -> Graph:
        """The latest block's `Graph`, also if it raised. Raises RuntimeError until it ends."""
        if self._graph is None:
            raise RuntimeError("the graph is ready once the `with record(...)` block has ended")
        return self._graph

    def __enter__(self) -> RecordedBlock:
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
        keep = functools.partial(setattr, self, "_graph")
        try:
            if self._session is not None and error is not None:
                _publish_after_error(keep, self._session, error)
            elif self._session is not None:
                _publish(self._session.stop(), keep)
        finally:
            self._close()

    @property
    def _is_running(self) -> bool:
        return self._session is not None

    def _close(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session = self._exit_reference = None


@headroom()
def _trace(
    model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, use: Callable[[Graph], None]
) -> Graph:
    call = bind(check_model(model), args, kwargs)
    on_error = functools.partial(_publish_after_error, use)
    with sandbox(model, [*call.args, *call.kwargs.values()]) as (settings, _):
        recording = record_call(model, call, settings, on_error=on_error)
    return _publish(graph_of(recording), use)


def _publish(data: GraphData, use: Callable[[Graph], None]) -> Graph:
    """Log the findings, and hand the graph to `use`."""
    log_findings(data.logged_findings)
    use(graph := Graph(data))
    return graph


def _publish_passes(run: Callable[[], GraphData]) -> Graph:
    """Publish the graph of some extra passes. If the model raises, raise its own error."""
    try:
        return _publish(run(), lambda graph: None)
    except ModelRaised as raised:
        error = raised.error
    raise error  # outside the handler, which would chain our exception to it


def _publish_after_error(
    use: Callable[[Graph], None], session: Session, error: BaseException
) -> None:
    """Publish the part that ran. A fault of ours is only logged, or it would hide `error`."""
    try:
        data = session.stop(error)
        if isinstance(error, Exception):
            _publish(data, use)
    except Exception as fault:  # noqa: BLE001
        logger.warning("could not draw the graph of the step that raised: %r", fault)
