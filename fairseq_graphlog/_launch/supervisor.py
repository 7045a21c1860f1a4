"""Runs the command of `check` until it has a verdict, and then stops all of its processes."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Callable, NoReturn

from .._data.messages import InputError
from . import kernel
from .command import become
from .guard import Guard
from .job import ENDING, FAILURE, FOLLOWED, VERDICT, Job
from .verdict import Verdict

_POLL_SECONDS = 0.02
# For so long, torch may run in no process that we follow, or in none that an ended command left.
_PATIENCE_SECONDS = 10
# These remove the job's shared memory once the others have gone.
_CLEANERS = re.compile(rb"\.resource_tracker|torch_shm_manager")
_BEFORE = "before any update of a model's weights was seen"
_STOPPING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


def check_command(command: list[str], timeout: float, report: Callable[[Verdict], int]) -> int:
    """Return the exit status that `report` gives for the verdict.

    A fork in a session of its own does the work. So it can clean up even if we are killed.
    """
    if not hasattr(os, "fork"):
        raise InputError("check needs Linux or macOS; on Windows, use WSL")
    received: list[int] = []
    launcher, child = os.getpid(), 0

    def on_signal(number: int, _: object) -> None:
        received.append(number)
        if child:
            os.kill(child, number)

    for number in (getattr(signal, name) for name in _STOPPING):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, on_signal)
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        os.setsid()
        is_wanted = lambda: not received and os.getppid() == launcher  # noqa: E731
        _end_with(lambda: report(_supervise(command, timeout, is_wanted)))
    status = os.waitpid(child, 0)[1]
    if received:
        signal.signal(received[0], signal.SIG_DFL)
        os.kill(launcher, received[0])
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 2


def _end_with(work: Callable[[], int]) -> NoReturn:
    """End a fork with the status that `work` returns, and never get back to its parent's code."""
    status = 2
    try:
        status = work()
    except BrokenPipeError:  # as under `| head`
        pass
    except Exception:  # noqa: BLE001 - shown, and then exit status 2
        traceback.print_exc()
    finally:
        os._exit(status)


def _supervise(command: list[str], timeout: float, is_wanted: Callable[[], bool]) -> Verdict:
    kernel.adopt_orphans()
    try:
        with contextlib.ExitStack() as cleanup:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="graphlog-"))
            job = Job(os.path.realpath(folder), salt=os.urandom(16).hex())
            guard = Guard(job, cleanup)
            if (first := os.fork()) == 0:
                _end_with(lambda: _start(command, job, guard))
            try:
                why = _wait(job, timeout, is_wanted)
            finally:
                _stop_all(first)
            verdict = _verdict(job, why)
            verdict.changes, verdict.refused = guard.changes(), guard.refused()
            verdict.limit_of_guard = guard.limit
            return verdict
    except (InputError, OSError) as error:
        return Verdict(error=InputError(str(error)))


def _start(command: list[str], job: Job, guard: Guard) -> int:
    """Start the command, and stay for as long as any of its processes."""
    os.setpgid(0, 0)
    os.dup2(2, 1)  # the standard output is the report's
    kernel.adopt_orphans()  # only an ancestor may read their memory
    try:
        first = guard.start(command, functools.partial(become, command))
    except (InputError, OSError) as error:
        job.send(VERDICT, Verdict(error=InputError(str(error))))
        return 2
    with contextlib.suppress(ChildProcessError):
        while True:
            if (ended := os.wait())[0] == first:
                job.send(ENDING, ended[1])
    return 0


def _wait(job: Job, timeout: float, is_wanted: Callable[[], bool]) -> str:
    """Wait for the verdict. Return why there may be none."""
    started = hopeful = looked = time.monotonic()
    ending = ""
    while not job.has(VERDICT):
        now = time.monotonic()
        if not is_wanted():
            return "it was interrupted"
        if not ending and (status := job.receive(ENDING)) is not None:
            ending = _ending(status)
            if status:
                return f"{ending} {_BEFORE}"
        # A script may end and leave its training in the background.
        if ending and (job.has(FAILURE) or not _descendants()):
            break
        if now - started > timeout:
            ending = f"the command was stopped after {timeout:g} seconds (see --timeout)"
            break
        if now - looked > 1:
            looked, has_torch = now, any(map(_has_torch, _descendants()))
            is_unseen = has_torch and not job.has(FOLLOWED)
            if not (is_unseen or (ending and not has_torch)):
                hopeful = now
            elif now - hopeful > _PATIENCE_SECONDS:
                ending = ending or "the command was stopped"
                break
        time.sleep(_POLL_SECONDS)
    return f"{ending} {_BEFORE}: {job.why_nothing_trained()}"


def _ending(status: int) -> str:
    if os.WIFSIGNALED(status):
        return f"the command was killed by signal {os.WTERMSIG(status)}"
    return f"the command exited with {os.WEXITSTATUS(status)}" if status else "the command ended"


def _verdict(job: Job, why: str) -> Verdict:
    verdict: Verdict | None = job.receive(VERDICT)
    failure: Verdict | None = job.receive(FAILURE)
    if verdict is not None and verdict.error is not None and failure is not None:
        verdict.error = failure.error  # the first: one rank's error makes the others fail
    return verdict or failure or Verdict(error=InputError(why))


def _stop_all(first: int) -> None:
    """Kill every process of the job. All are halted first, so that none reacts to another's end."""
    patience = time.monotonic() + 4  # torch's cleaner waits two seconds
    while found := _descendants():
        if time.monotonic() < patience:
            # `first` answers their system calls, and ends by itself after them.
            found = [x for x in found if x != first and not _CLEANERS.search(_read(x, "cmdline"))]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for each in found:
                with contextlib.suppress(OSError):
                    os.kill(each, number)
        if time.monotonic() > patience + 30:  # one hangs in a driver, and will die when it returns
            break
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(OSError):
        os.killpg(first, signal.SIGKILL)  # where there is no /proc
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _descendants() -> list[int]:
    """Return the living processes below this one, parents first."""
    children: dict[int, list[int]] = {}
    for process in (int(each.name) for each in Path("/proc").glob("[0-9]*")):
        if fields := _read(process, "stat").rpartition(b")")[2].split():
            state, parent, threads = fields[0], int(fields[1]), int(fields[17])
            if state != b"Z" or threads > 1:
                children.setdefault(parent, []).append(process)
    found = [os.getpid()]
    for each in found:
        found += children.get(each, [])
    return found[1:]


def _has_torch(process: int) -> bool:
    return b"/libtorch" in _read(process, "maps")


def _read(process: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{process}/{name}").read_bytes()
    except OSError:  # it has ended
        return b""
