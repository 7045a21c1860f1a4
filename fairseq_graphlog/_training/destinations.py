"""Where a run's graphs, curves and findings are written: TensorBoard, and Weights & Biases."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
import time
from typing import Any, Callable, ContextManager, Iterable, Protocol

from .._data.findings import Finding
from .._data.graph import GraphData, Kind
from .._data.run import Run
from .._log import logger
from .._reports import files
from .._reports.events import samples
from .._reports.events.overview import Overview
from .._reports.events.reading import read_earlier
from .._reports.events.writing import EventFile, graph_events, is_closed, send
from .._view.run import with_run
from .schedule import RecordingRequest

_FINDING_COLUMNS = ("level", "kind", "module", "op", "source", "message", "update")
_STEP_KEY = "layer_step"


class Destination(Protocol):
    """A place to write graphs to. `place` completes the warning "could not write the graph"."""

    place: str

    def write(self, graph: GraphData, request: RecordingRequest) -> None: ...

    def write_run(self, part: Run) -> None:
        """Write what is new of the run. It has the curves of at most one update."""


class TensorBoardRun:
    """A folder of event files, written through the trainer's own writer if one is given.

    `writer` lends that for one write. It may give None instead.
    """

    def __init__(
        self, folder: str, logdir: str, writer: Callable[[], ContextManager[Any]] | None = None
    ) -> None:
        self.place = f"under {logdir}"
        self._folder, self._logdir = folder, logdir
        self._writer = writer or contextlib.nullcontext
        self._is_remote = "://" in folder
        self._remote_writer: Any = None
        self._file = EventFile(folder)
        self._overview: Overview | None = None
        self._last_step = -1  # of a default graph as it was recorded

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        overview = self._opened()
        # TensorBoard shows the graph with the highest step, which may be an earlier job's.
        step = max(request.update, self._last_step + 1)
        events, record = graph_events(graph, step, request.is_run_graph, request.tag)
        self._send(events)
        overview.add_graph(graph, record, step, request.is_run_graph)
        if request.is_run_graph:
            self._last_step = step
        logger.info(
            "wrote the graph of %s (%d ops) to %s%s; see it with: tensorboard --logdir %s",
            request.title,
            sum(node.kind is Kind.OP for node in graph.nodes),
            self._folder,
            f" under the tag {request.tag}" if request.tag else "",
            shlex.quote(self._logdir),
        )

    def write_run(self, part: Run) -> None:
        overview = self._opened()
        # A flush uploads a remote file whole, which a sample is not worth.
        self._send([samples.encode(part)], flush=not self._is_remote)
        if events := overview.add_part(part):
            self._send(events)
        if part.ending and self._remote_writer is not None:
            writer, self._remote_writer = self._remote_writer, None
            writer.close()

    def _opened(self) -> Overview:
        if self._overview is None:
            earlier = read_earlier(self._folder)
            self._overview, self._last_step = Overview(earlier), earlier.step
        return self._overview

    def _send(self, events: list[bytes], flush: bool = True) -> None:
        with self._writer() as lent:
            writer = None if lent is None or is_closed(lent) else lent
            if writer is None and self._is_remote:
                writer = self._remote_writer = self._remote_writer or _new_writer(self._folder)
            if writer is None:
                self._file.append(events)
            else:
                send(writer, events, flush)


def _new_writer(folder: str) -> Any:
    from tensorboardX import SummaryWriter

    suffix = f".graph{time.time_ns()}"  # tensorboardX names its files by the second
    return SummaryWriter(folder, filename_suffix=suffix)


class WandbRun:
    """The trainer's own run of Weights & Biases, which gets the pages, findings and curves.

    Nothing is committed, and no step is given. Either would move W&B's own step, and it drops
    whatever the trainer then logs at a lower one. So all goes out with the trainer's next row.
    """

    place = "to Weights & Biases"

    def __init__(self, run: Callable[[], Any]) -> None:
        self._run = run
        self._whole = Run()
        self._graph: GraphData | None = None
        self._defined: set[str] = set()

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        run = self._run()
        if run is None:
            raise RuntimeError("the trainer has started no run")
        key = "graph" if request.tag is None else f"graph/{request.tag}"
        items = {f"{key}/page": _page(graph), f"{key}/findings": _findings_table(graph.findings)}
        run.log(items, commit=False)
        self._graph = dataclasses.replace(graph, diagnoses=())
        logger.info("sent the graph of %s to Weights & Biases, as %s/page", request.title, key)

    def write_run(self, part: Run) -> None:
        self._whole.extend(part)
        if (run := self._run()) is None:  # the script may have finished it
            return
        items: dict[str, Any] = {}
        for key, step, value in _points(part):
            items[key], items[_STEP_KEY] = value, step
        for key in [each for each in items if each not in self._defined]:
            # By its full name, since Lightning and transformers define an axis for "*".
            how = {"hidden": True} if key == _STEP_KEY else {"step_metric": _STEP_KEY}
            run.define_metric(key, step_sync=False, **how)
            self._defined.add(key)
        if part.findings or part.ending:
            items["run/findings"] = _findings_table(self._whole.findings)
            if self._graph is not None:
                items["run/page"] = _page(with_run(self._graph, self._whole))
        if part.ending and self._whole.sampled:
            items["run/curves"] = _curves_table(self._whole)  # a row keeps only its last sample
        if items:
            run.log(items, commit=False)


def _points(run: Run) -> Iterable[tuple[str, int, float]]:
    for curve, layers in run.curves.items():
        for layer, points in layers.items():
            yield from ((f"layer_{curve}/{layer}", step, value) for step, value in points)


def _page(graph: GraphData) -> Any:
    import wandb

    return wandb.Html(files.content(graph, "html").decode(), inject=False)


def _findings_table(findings: Iterable[Finding]) -> Any:
    import wandb

    rows = [[getattr(each, name) for name in _FINDING_COLUMNS] for each in findings]
    return wandb.Table(columns=list(_FINDING_COLUMNS), data=rows)


def _curves_table(run: Run) -> Any:
    """Return a table with a row for each sample, and a column for each curve."""
    import wandb

    rows: dict[int, dict[str, float]] = {}
    for key, step, value in _points(run):
        rows.setdefault(step, {_STEP_KEY: step})[key] = value
    columns: list[Any] = list(dict.fromkeys(key for row in rows.values() for key in row))
    data = [list(map(rows[step].get, columns)) for step in sorted(rows)]
    return wandb.Table(columns=columns, data=data)
