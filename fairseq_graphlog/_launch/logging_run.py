"""What `fairseq-graphlog run` does in a process that uses torch: it logs the graphs."""

from __future__ import annotations

import itertools
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from .._log import logger
from .._training.fairseq import compat
from .._training.ignores import parse_ignores
from .follower import Follower
from .job import EXPLAINED, TRAINED, Job

if TYPE_CHECKING:
    from .._data.graph import GraphData
    from .._training.destinations import Destination
    from .._training.monitor import TrainingMonitor
    from .._training.schedule import RecordingRequest


class LoggingFollower(Follower):
    """Writes the graphs of rank 0. It is also their destination, which picks their folder."""

    log_level = logging.INFO

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._logdir = str(job.logdir)
        self.place = f"under {job.logdir}"
        self._runs: dict[int, Destination] = {}  # by process, since a fork gets its own
        self._given_reasons: set[str] = set()

    def new_monitor(self) -> TrainingMonitor:
        from .._training.monitor import TrainingMonitor
        from .._training.schedule import Schedule

        schedule, ignores = Schedule(frozenset(self.job.at)), parse_ignores(self.job.ignore)
        return TrainingMonitor([self], schedule, ignores=ignores)

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        from .._training.destinations import TensorBoardRun

        if os.getpid() not in self._runs:
            self._runs[os.getpid()] = TensorBoardRun(self._own_folder(), self._logdir)
            if imported := compat.imported_fairseq():
                logger.info("the job uses %s", imported)
        if self.has_trained or self.job.is_first_process():
            self.job.note(EXPLAINED)
        self._runs[os.getpid()].write(graph, request)

    def _own_folder(self) -> str:
        """The first process that trains gets the folder itself, and each other a run inside it."""
        if not (self.has_trained or self.job.is_first_process()):
            return f"{self._logdir}/not_trained"
        number = next(n for n in itertools.count(1) if self.job.claim(f"run{n}"))
        return self._logdir if number == 1 else f"{self._logdir}/process_{number}"

    def takes_over(self, is_first_rank: bool, script_logs_itself: bool) -> bool:
        logger.disabled = False
        is_ours = super().takes_over(is_first_rank, script_logs_itself)
        if is_ours and script_logs_itself:
            self._explain("the script logs its graphs itself, so `run` adds none")
        return is_ours and not script_logs_itself

    def cannot_follow(self, reason: str) -> None:
        if reason not in self._given_reasons:
            self._given_reasons.add(reason)
            self.job.note(EXPLAINED)
            logger.warning("%s, and cannot be followed there", reason)

    def finish(self, error: BaseException | None) -> None:
        super().finish(error)
        loop, job = self.loop, self.job
        if loop is None or not self.is_writer() or job.has(EXPLAINED):
            return
        if loop.is_recorded_by_script:
            self._explain("the script records its model itself, so `run` adds none")
        elif loop.spare and not job.has(TRAINED) and job.claim("first call"):
            # After any other process, the command may still go on to train.
            level = logging.WARNING if job.is_first_process() else logging.INFO
            name = "the script" if job.is_first_process() else Path(sys.argv[0]).name
            logger.log(level, "%s never trained, so its first model call is drawn", name)
            loop.monitor.report(loop.spare, "the first model call")

    def _explain(self, message: str) -> None:
        """Say once why there is no graph."""
        if self.job.claim(EXPLAINED):
            logger.info("%s", message)
