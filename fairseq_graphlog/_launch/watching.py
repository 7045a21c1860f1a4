"""`watch`: follows a block of this process as `run` follows a command, and shows its report."""

from __future__ import annotations

import html
import importlib
import logging
import os
import shlex
import sys
from pathlib import Path
from types import TracebackType
from typing import Iterable, Sequence

from torch import nn

from .._data.graph import GraphData
from .._graph import Graph, load
from .._log import log_to_stderr, logger, warn_on_error
from .._patching import SureExit
from .._reports import files
from .._training.ignores import Ignore, parse_ignores
from .._training.schedule import RecordingRequest, parse_steps
from .earlier import BlockAdapter
from .follower import Follower
from .job import CALLED, EXPLAINED, OTHER_RANK, TRAINED
from .running import LoggingFollower, log_folder

_FRAME = (
    '<iframe title="fairseq_graphlog" sandbox="allow-scripts" srcdoc="{}" '
    'style="width: 100%; height: 800px; border: 1px solid #8886; box-sizing: border-box"></iframe>'
)


def watch(
    logdir: str | os.PathLike[str],
    at: int | str | Iterable[int] | None = None,
    ignore: str | Iterable[str] | None = (),
) -> WatchedBlock:
    """Log the graphs, curves and findings of whatever a `with` block trains, with the same bits.

    It follows a loop of your own, Lightning, transformers or fairseq, as `fairseq-graphlog run`
    does. A notebook shows the report when the block ends, also after an error or an interrupt.

    Args:
        logdir: The folder for TensorBoard.
        at: The steps to record, by the number of updates before them: a number, several, or text
            such as "0,10000". By default, the block's 1st, 10th, 100th step and so on, and the
            step after a spike.
        ignore: The findings to accept, as `KIND` or `KIND:MODULE`: one text, which may list several
            with commas, or several texts. They become info.

    Returns:
        A context manager, whose `graph` has the run's findings once the block has ended.

    Raises:
        TypeError: If `logdir` is no path.
        ValueError: If it cannot be written to, or `at` or `ignore` is not understood.

    Example:
        >>> import torch, fairseq_graphlog
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> with fairseq_graphlog.watch("runs/example") as run:
        ...     for batch in torch.randn(12, 3, 4):
        ...         model(batch).square().mean().backward()
        ...         optimizer.step()
        ...         optimizer.zero_grad()
        >>> run.graph.findings
        ()
    """
    if not isinstance(logdir, (str, os.PathLike)):
        raise TypeError(f"logdir must be a folder, not {type(logdir).__name__}")
    folder = log_folder(os.fsdecode(logdir), "logdir")
    return WatchedBlock(folder, parse_steps(at, "at"), parse_ignores(ignore))


class WatchedBlock:
    """The context manager that `watch` returns. Each use of it is a new run."""

    def __init__(self, logdir: str, at: frozenset[int], ignores: Sequence[Ignore]) -> None:
        self._settings = logdir, at, ignores
        self._watcher: _Watcher | None = None
        self._graph: Graph | None = None
        self._exit_reference: object = None

    @property
    def graph(self) -> Graph:
        """The latest block's `Graph`, also if it raised. Raises RuntimeError if there is none."""
        if self._is_running:
            raise RuntimeError("the graph is ready once the `with watch(...)` block has ended")
        if self._graph is None:
            raise RuntimeError("the `with watch(...)` block has no graph to read; see its log")
        return self._graph

    def __enter__(self) -> WatchedBlock:
        if self._is_running:
            raise RuntimeError("this `watch` is already running")
        self._graph = None
        if (outer := Follower.attached) is not None:
            logger.warning(
                "`%s` follows this process already, so this `watch` adds nothing", outer.command
            )
            return self
        try:
            self._watcher = _Watcher(*self._settings)
            self._watcher.attach()
            return self
        except BaseException:
            self._close()
            raise

    @SureExit
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if self._watcher is not None:
                with warn_on_error("show the report"):
                    self._watcher.end(error)
                    if folder := self._watcher.folder_to_show(error):
                        self._graph = load(folder)
                        _show(self._graph, folder)
        finally:
            self._close()

    @property
    def _is_running(self) -> bool:
        return self._watcher is not None

    def _close(self) -> None:
        if self._watcher is not None:
            self._watcher.undo.close()
        self._watcher = self._exit_reference = None


class _BlockNotes:
    """The `Notes` of a block. A fork gets a copy."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._process = os.getpid()

    def is_first_process(self) -> bool:
        return os.getpid() == self._process

    def claim(self, name: str) -> bool:
        is_new = not self.has(name)
        self.note(name)
        return is_new

    def note(self, name: str) -> None:
        self._names.add(name)

    def has(self, name: str) -> bool:
        return name in self._names


class _Watcher(LoggingFollower):
    """Follows one block, and knows which graphs are that block's."""

    command, subject = "watch", "the block"

    def __init__(self, logdir: str, at: frozenset[int], ignores: Sequence[Ignore]) -> None:
        super().__init__(_BlockNotes(), logdir, at, ignores)
        self._has_graph = False

    def model_called(self, model: nn.Module | None) -> None:
        super().model_called(model)
        if model is not None and isinstance(self.loop, BlockAdapter):
            self.loop.await_optimizers_of(model)

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        super().write(graph, request)
        self._has_graph = True

    def folder_to_show(self, error: BaseException | None) -> str | None:
        """Return the folder of the graph that the block has logged, or else say why it has none."""
        if not self.notes.is_first_process() or ("://" in self._logdir and self._has_graph):
            return None
        if self._has_graph and self.has_trained:
            return self._logdir
        forks = sorted(map(str, Path(self._logdir).glob(f"process_{self._name}_*")))
        if len(forks) > 1:
            logger.info("%d processes have trained, each into a run %s", len(forks), self.place)
            return None
        if forks or self._has_graph:
            return [*forks, self._logdir][0]
        if self.notes.has(EXPLAINED) or self.notes.has(OTHER_RANK):
            return None
        if self.notes.has(TRAINED):
            logger.warning("no graph was logged: training ended before a step could be recorded")
        else:
            seen = "backward pass" if self.notes.has(CALLED) else "call of a model"
            why = (
                f"it raised {type(error).__name__} first"
                if error
                else f"this process made no {seen}"
            )
            logger.warning("the block was not seen to train: %s", why)
        return None

    def _own_folder(self) -> str:
        if self.notes.is_first_process():
            return self._logdir
        return f"{self._logdir}/process_{self._name}_{os.getpid()}"

    def _start_logging(self) -> None:
        """Keep the handlers and the level that the user has given our logger."""
        level = logger.level
        self.undo.add(logger.setLevel, level)
        for name in ("handlers", "propagate", "disabled"):
            self.undo.add(setattr, logger, name, getattr(logger, name))
        if not logger.handlers:
            log_to_stderr(logging.INFO)
        logger.setLevel(level or logging.INFO)

    def _new_loop(self) -> BlockAdapter:
        return BlockAdapter(self)

    def _await_end(self) -> None:
        if not self.notes.is_first_process():  # a fork may never leave the block
            super()._await_end()


def _show(graph: Graph, folder: str) -> None:
    """Display the page if this is IPython, and otherwise say how to get it."""
    path = shlex.quote(folder)
    how = f"fairseq-graphlog export {path} -o report.html"
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    if get_shell is None or get_shell() is None:
        logger.info("see the report with: fairseq-graphlog show %s, or as a page: %s", path, how)
        return
    bundle = {
        "text/html": _FRAME.format(html.escape(files.content(graph._data, "html").decode())),
        "text/plain": f"{graph.summary(depth=1)}\nSee it as a page with: {how}",
    }
    importlib.import_module("IPython.display").display(bundle, raw=True)
