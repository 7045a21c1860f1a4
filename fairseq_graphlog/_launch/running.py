"""`run`: it becomes the command, and logs the graphs in each process of that which trains.

So the command's process, signals and exit status are its own.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import select
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from .._log import log_to_stderr, logger
from .._training.fairseq import compat
from .._training.ignores import parse_ignores
from .command import become
from .follower import Follower
from .job import EXPLAINED, OTHER_RANK, TRAINED, Job


def run_command(command: list[str], logdir: str, at: list[int], ignore: list[str]) -> NoReturn:
    outer = Job.current()  # as when a script that has `run` in it is run or checked
    job = Job(outer.folder if outer else tempfile.mkdtemp(prefix="graphlog-"), logdir, at, ignore)
    if outer is None:
        job.note("started")
        if hasattr(os, "fork"):
            _leave_watcher(job)
    become(command, (outer if outer and outer.logdir is None else job).environment())


def say_if_nothing_trained(job: Job, error: BaseException | None = None) -> None:
    """Call this when the command has ended, with what it raised. Only the first call counts."""
    is_first_rank = all(os.environ.get(x, "0") == "0" for x in ("RANK", "SLURM_PROCID"))
    is_first_rank &= job.has(TRAINED) or not job.has(OTHER_RANK)  # as on a second machine
    if not is_first_rank or not job.claim(EXPLAINED) or _has_new_graph(job):
        return
    log_to_stderr(logging.INFO)
    if job.has(TRAINED):
        logger.warning("no graph was logged: training ended before a step could be recorded")
    else:
        why = f"it raised {type(error).__name__} first" if error else job.why_nothing_trained()
        logger.warning("the command was not seen to train: %s", why)


def _has_new_graph(job: Job) -> bool:
    """Look for the graph of a process on another machine, which can leave no note."""
    with contextlib.suppress(OSError):
        started = Path(job.folder, "started").stat().st_mtime
        files = Path(job.logdir or "").glob("*tfevents*.graph*")
        return any(each.stat().st_mtime > started for each in files)
    return False


def _leave_watcher(job: Job) -> None:
    """Leave a process behind for a command that is no Python, or is killed.

    It is no child of the command's, which might wait for it, and gets none of its signals.
    """
    command = os.getpid()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork() == 0:
            os.closerange(0, 2)
            os.closerange(3, 256)
            _wait_for_end(command)
            try:
                say_if_nothing_trained(job)
            finally:
                shutil.rmtree(job.folder)
    finally:
        os._exit(0)


def _wait_for_end(process: int) -> None:
    with contextlib.suppress(OSError, AttributeError):  # Linux 5.3 and Python 3.9 have it
        select.select([os.pidfd_open(process)], [], [])
        return
    state = Path(f"/proc/{process}/stat")
    with contextlib.suppress(OSError):
        # Its parent may collect it only once we have closed its standard error.
        while not (state.exists() and b") Z " in state.read_bytes()):
            os.getpgid(process)
            time.sleep(0.05)


if TYPE_CHECKING:
    from .._data.graph import GraphData
    from .._data.run import Run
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
        if self.has_trained or self.job.is_first_process():
            self.job.note(EXPLAINED)
        self._own_run().write(graph, request)

    def write_run(self, part: Run) -> None:
        self._own_run().write_run(part)

    def _own_run(self) -> Destination:
        from .._training.destinations import TensorBoardRun

        if os.getpid() not in self._runs:
            self._runs[os.getpid()] = TensorBoardRun(self._own_folder(), self._logdir)
            if imported := compat.imported_fairseq():
                logger.info("the job uses %s", imported)
        return self._runs[os.getpid()]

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
