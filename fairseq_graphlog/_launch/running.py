"""`run`: it becomes the command, and logs the graphs in each process of that which trains.

So the command's process, signals and exit status are its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import os
import select
import shutil
import sys
import tempfile
import time
import urllib.parse
import uuid
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Sequence

from .._data.messages import InputError
from .._log import log_to_stderr, logger
from .._training.fairseq import compat
from .._training.ignores import Ignore
from .command import become
from .follower import Follower
from .job import EXPLAINED, OTHER_RANK, TRAINED, Job, Notes

_CLOUDS = ("s3", "gs")  # those that tensorboardX writes to


def run_command(command: list[str], logdir: str, at: list[int], ignore: list[str]) -> NoReturn:
    outer = Job.current()  # as when a script that has `run` in it is run or checked
    job = Job(outer.folder if outer else tempfile.mkdtemp(prefix="graphlog-"), logdir, at, ignore)
    if outer is None:
        job.note("started")
        if hasattr(os, "fork"):
            _leave_watcher(job)
    become(command, (outer if outer and outer.logdir is None else job).environment())


def log_folder(text: str, option: str) -> str:
    """Fix the folder now, since the training may change the working directory, and try it."""
    if "://" in text:
        url = urllib.parse.urlsplit(text)
        if url.scheme in _CLOUDS:
            return text
        if url.scheme != "file" or url.netloc not in ("", "localhost"):
            raise InputError(f"{option} takes a folder, or an s3:// or gs:// address, not {text}")
        text = urllib.parse.unquote(url.path)
    folder = Path(os.path.abspath(os.path.expanduser(text)))
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not text or not existing.is_dir():
        raise InputError(f"{option} must be a folder, and {text and str(existing)!r} is none")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise InputError(f"{option} {folder} cannot be written to: {error.strerror}") from None
    return str(folder)


def say_if_nothing_trained(job: Job, error: BaseException | None = None) -> None:
    """Call this when the command has ended, with what it raised. Only the first call counts."""
    is_first_rank = all(os.environ.get(x, "0") == "0" for x in ("RANK", "SLURM_PROCID"))
    is_first_rank &= job.has(TRAINED) or not job.has(OTHER_RANK)  # as on a second machine
    if not is_first_rank or not job.claim(EXPLAINED) or _has_trained_elsewhere(job):
        return
    log_to_stderr(logging.INFO)
    if job.has(TRAINED):
        logger.warning("no graph was logged: training ended before a step could be recorded")
    else:
        why = f"it raised {type(error).__name__} first" if error else job.why_nothing_trained()
        logger.warning("the command was not seen to train: %s", why)


def _has_trained_elsewhere(job: Job) -> bool:
    """Look for the event file of a process on another machine, which can leave no note."""
    if job.has(TRAINED):  # the file is this machine's, and may hold only curves
        return False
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

    command, subject = "run", "the script"
    log_level = logging.INFO

    def __init__(
        self,
        notes: Notes,
        logdir: str,
        at: frozenset[int] = frozenset(),
        ignores: Sequence[Ignore] = (),
    ) -> None:
        super().__init__(notes)
        self._logdir, self._at, self._ignores = logdir, at, ignores
        self.place, self._name = f"under {logdir}", uuid.uuid4().hex[:8]
        self._runs: dict[int, Destination] = {}  # by process, since a fork gets its own
        self._given_reasons: set[str] = set()

    def new_monitor(self) -> TrainingMonitor:
        from .._training.monitor import TrainingMonitor
        from .._training.schedule import Schedule

        return TrainingMonitor([self], Schedule(self._at), ignores=self._ignores)

    def stored_updates(self) -> int:
        from .._reports.events.reading import read_earlier

        is_ours = self.is_writer() and not self.notes.has(TRAINED)
        run = read_earlier(self._logdir).run if is_ours else None
        return 0 if run is None else max([run.last_update or 0, *run.recorded]) + 1

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        if self.has_trained or self.notes.is_first_process():
            self.notes.note(EXPLAINED)
        self._own_run().write(graph, request)

    def write_run(self, part: Run) -> None:
        # A reader keeps the warnings of all the trainings that have one name.
        self._own_run().write_run(dataclasses.replace(part, process=f"{self._name}.{os.getpid()}"))

    def _own_run(self) -> Destination:
        from .._training.destinations import TensorBoardRun

        if os.getpid() not in self._runs:
            self._runs[os.getpid()] = TensorBoardRun(self._own_folder(), self._logdir)
            if imported := compat.imported_fairseq():
                logger.info("the job uses %s", imported)
        return self._runs[os.getpid()]

    def _own_folder(self) -> str:
        """The first process that trains gets the folder itself, and each other a run inside it."""
        if not (self.has_trained or self.notes.is_first_process()):
            return f"{self._logdir}/not_trained"
        number = next(n for n in itertools.count(1) if self.notes.claim(f"run{n}"))
        return self._logdir if number == 1 else f"{self._logdir}/process_{number}"

    def takes_over(self, is_first_rank: bool, script_logs_itself: bool) -> bool:
        logger.disabled = False
        is_ours = super().takes_over(is_first_rank, script_logs_itself)
        if is_ours and script_logs_itself:
            self._explain("logs its graphs itself")
        return is_ours and not script_logs_itself

    def cannot_follow(self, reason: str) -> None:
        if reason not in self._given_reasons:
            self._given_reasons.add(reason)
            self.notes.note(EXPLAINED)
            logger.warning("%s, and cannot be followed there", reason)

    def finish(self, error: BaseException | None) -> None:
        super().finish(error)
        loop, notes = self.loop, self.notes
        if loop is None or not self.is_writer() or notes.has(EXPLAINED):
            return
        if loop.is_recorded_by_script:
            self._explain("records its model itself")
        elif loop.spare and not notes.has(TRAINED) and notes.claim("first call"):
            # After any other process, the command may still go on to train.
            level = logging.WARNING if notes.is_first_process() else logging.INFO
            name = self.subject if notes.is_first_process() else Path(sys.argv[0]).name
            logger.log(level, "%s never trained, so its first model call is drawn", name)
            loop.monitor.report(loop.spare, "the first model call")

    def _explain(self, what: str) -> None:
        """Say once why there is no graph."""
        if self.notes.claim(EXPLAINED):
            logger.info("%s %s, so `%s` adds none", self.subject, what, self.command)
