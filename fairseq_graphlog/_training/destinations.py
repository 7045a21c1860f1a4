"""Where a run's graphs, curves and findings are written: TensorBoard, and Weights & Biases."""

from __future__ import annotations

import contextlib
import shlex
import time
from typing import Any, Callable, ContextManager, Protocol

from .._data.graph import GraphData, Kind
from .._data.run import Run
from .._log import logger
from .._reports import files
from .._reports.events import samples
from .._reports.events.reading import last_graph_step
from .._reports.events.writing import EventFile, graph_events, send
from .schedule import RecordingRequest

_FINDING_COLUMNS = ("level", "kind", "module", "op", "source", "message")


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
        self._last_step: int | None = None

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        # TensorBoard shows the graph with the highest step, which may be an earlier job's.
        if self._last_step is None:
            earlier = last_graph_step(self._folder)
            self._last_step = -1 if earlier is None else earlier
        step = max(request.update, self._last_step + 1)
        self._send(graph_events(graph, step, request.is_run_graph, request.tag)[0])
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
        # A flush uploads a remote file whole, which a sample is not worth.
        is_urgent = bool(part.findings or part.recorded or part.ending)
        self._send([samples.encode(part)], flush=is_urgent or not self._is_remote)
        if part.ending and self._remote_writer is not None:
            writer, self._remote_writer = self._remote_writer, None
            writer.close()

    def _send(self, events: list[bytes], flush: bool = True) -> None:
        with self._writer() as writer:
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
    """The trainer's own run of Weights & Biases, which gets the page and the findings."""

    place = "to Weights & Biases"

    def __init__(self, run: Callable[[], Any]) -> None:
        self._run = run

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        import wandb

        run = self._run()
        if run is None:
            raise RuntimeError("the trainer has started no run")
        key = "graph" if request.tag is None else f"graph/{request.tag}"
        rows = [[getattr(each, name) for name in _FINDING_COLUMNS] for each in graph.findings]
        items = {
            f"{key}/page": wandb.Html(files.content(graph, "html").decode(), inject=False),
            f"{key}/findings": wandb.Table(columns=list(_FINDING_COLUMNS), data=rows),
        }
        # A commit would advance the run's step, and W&B might drop the trainer's next scalars.
        run.log(items, commit=False)
        logger.info("sent the graph of %s to Weights & Biases, as %s/page", request.title, key)

    def write_run(self, part: Run) -> None:
        pass
