"""Writes a job's graphs into run `train`, through fairseq's own writer where there is one."""

from __future__ import annotations

import contextlib
import glob
import os
import shlex
import time
from typing import Any, Iterator

from fairseq.logging import progress_bar

from ..._data.graph import GraphData, Kind
from ..._log import logger
from ..._reports.events.writing import write_graph

_RUN = "train"
# TensorBoard replaces a run's graph only with one at a higher step.
_last_steps: dict[str, int] = {}


class RunWriter:
    def __init__(self, cfg: Any) -> None:
        given = cfg.common.tensorboard_logdir
        logdir = given or os.path.join(cfg.checkpoint.save_dir, "tensorboard")
        # Hydra changes the working folder.
        self.logdir: str = logdir if "://" in logdir else os.path.abspath(logdir)
        self._folder = os.path.join(self.logdir, _RUN)
        self._shares_writer = bool(given)

    def write(self, graph: GraphData, update: int, tag: str | None, as_run_graph: bool) -> None:
        step = max(update, _last_steps.get(self._folder, -1) + 1)
        with self._writer() as writer:
            write_graph(writer, graph, step, as_run_graph=as_run_graph, tag=tag)
        if as_run_graph:
            _last_steps[self._folder] = step
        logger.info(
            "wrote the graph of update %d (%d ops) to %s; see it with: tensorboard --logdir %s",
            update,
            sum(node.kind is Kind.OP for node in graph.nodes),
            self._folder,
            shlex.quote(self.logdir),
        )

    @contextlib.contextmanager
    def _writer(self) -> Iterator[Any]:
        cache = progress_bar._tensorboard_writers
        if _RUN in cache and not self._writes_here(cache[_RUN]):
            self._shares_writer = False  # under --multirun it is still the first job's
        if not self._shares_writer:
            suffix = f".graph{time.time_ns()}"  # tensorboardX names its files by the second
            with progress_bar.SummaryWriter(self._folder, filename_suffix=suffix) as writer:
                yield writer
            return
        try:
            yield progress_bar.TensorboardProgressBarWrapper(None, self.logdir)._writer(_RUN)
        except Exception:
            # Its thread may be dead, or its file may end in half a record: have fairseq
            # open a new one for the scalars.
            cache.pop(_RUN, None)
            raise

    def _writes_here(self, writer: Any) -> bool:
        folder = writer._get_file_writer().get_logdir()
        if os.path.isabs(folder) or "://" in folder:
            return bool(os.path.normpath(folder) == os.path.normpath(self._folder))
        # A relative path may have been meant for an earlier job's working folder.
        files = glob.glob(os.path.join(glob.escape(self._folder), "*tfevents*"))
        return os.path.abspath(folder) == self._folder and bool(files)
