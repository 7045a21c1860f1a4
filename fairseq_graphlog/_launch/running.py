"""Becomes the command of `run`, so that its process, signals and exit status are its own."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import shutil
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from .._log import log_to_stderr, logger
from .command import become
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
