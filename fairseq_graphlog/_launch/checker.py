"""What `fairseq-graphlog check` does in a process that uses torch: it gives the verdict.

Then it waits to be killed. An exception would not do: a script can catch one, and a launcher that
sees its worker end starts it again.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import time
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

from .._data.messages import InputError
from .._log import log_to_stderr
from .._training.fairseq import compat
from .._training.script.follower import Follower, after_import, rank
from .._training.script.tracebacks import without_our_frames
from .job import CALLED, FAILURE, TORCH, TRAINED, VERDICT, Job
from .savers import divert_savers
from .verdict import Verdict

if TYPE_CHECKING:
    from torch import nn

    from .._training.script.checked_steps import Progress, Stall
    from .._training.step_logger import StepLogger


class Checker(Follower):
    """Records the first updates of whatever trains, and stops the script after them."""

    shares_steps = True

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self._verdict = Verdict()
        self._steps: StepLogger | None = None  # the latest
        self._held_log = contextlib.ExitStack()
        self._is_stopping = False

    @functools.cached_property
    def _progress(self) -> Progress:
        from .._training.script.checked_steps import Progress

        return Progress(self._verdict)

    @functools.cached_property
    def _stall(self) -> Stall:
        from .._training.script.checked_steps import Stall

        return Stall(self._stop_unrecognised)

    def attach(self) -> None:
        super().attach()
        divert_savers()
        after_import("fairseq", self._follow_fairseq)

    def torch_imported(self) -> None:
        log_to_stderr(logging.WARNING)
        self._job.note(TORCH)

    def model_called(self, model: nn.Module | None) -> None:
        super().model_called(model)
        self._job.note(CALLED)
        self._stall.count_call(None if self.has_trained else model)

    def training_seen(self) -> None:
        super().training_seen()
        if not self._stall.passes:
            self._job.note(TRAINED)
            self._held_log.enter_context(self._verdict.findings_not_logged())
        self._stall.count_pass()

    def steps(self, device: Any) -> StepLogger:
        from .._training.script.checked_steps import CheckedSteps

        self._steps = CheckedSteps(self._progress, device, self._stop)
        return self._steps

    def cannot_follow(self, reason: str) -> None:
        self._stop("", InputError(f"{reason}, and cannot be followed there"))

    def finish(self, error: BaseException | None) -> None:
        if self.is_writer() and (self.has_trained or error is not None):
            self._conclude("the script ended", error)
            if self.has_trained or self._verdict.findings:
                self._deliver(self._verdict)
        if error is not None:  # the command may go on, and train in another process
            failure = Verdict(error=without_our_frames(error), fairseq=compat.imported_fairseq())
            self._job.send(FAILURE, failure.portable())

    def _stop_unrecognised(self, what: str) -> None:
        self._stop(f"the script was stopped after {what},")

    def _stop(self, why: str, error: InputError | None = None) -> None:
        """Give the verdict, and run no more of the script."""
        if self.is_writer() and not self._is_stopping:
            self._conclude(why, error)
            self._deliver(self._verdict)

    def _conclude(self, why: str, error: BaseException | None) -> None:
        verdict, steps, self._is_stopping = self._verdict, self._steps, True
        try:
            raised = None if isinstance(error, InputError) else error
            super().finish(raised)
            if steps is not None:
                steps.stop(raised)
                steps.end_update(raised)
            if isinstance(error, FloatingPointError) and self._progress.updates:
                verdict.stop_at_nan(error)
            elif error is not None:
                verdict.error = without_our_frames(error)
            else:
                self._progress.conclude(steps and steps.clock.device, why)
                if compat.imported_fairseq():
                    what = "which checkpoint fairseq loaded, and decoding"
                    verdict.not_checked(what, "fairseq's own `main` does not run this job", True)
        except Exception as fault:  # noqa: BLE001 - it is reported
            verdict.error = fault
            _show(fault)
        self._held_log.close()

    def _deliver(self, verdict: Verdict) -> NoReturn:
        try:
            verdict.fairseq = compat.imported_fairseq()
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):  # it may be closed, or the script's own
                    stream.flush()
            self._job.send(VERDICT, verdict.portable())
            self._wait_for_end()
        finally:
            os._exit(2)

    def _wait_for_end(self) -> None:
        while os.path.isdir(self._job.folder):
            time.sleep(1)

    def _follow_fairseq(self, fairseq: Any) -> None:
        """Have fairseq's own `main` do a dry run, whichever script or launcher has started it."""
        try:
            compat.require_support()
        except InputError:
            return  # it is followed as a plain training loop
        from .._training.fairseq.launch import replace_training

        def start() -> None:
            self.leave_to_trainer()
            self._is_stopping = True
            if rank():
                self._wait_for_end()

        def deliver(verdict: Verdict) -> NoReturn:
            _show(verdict.error)
            self._deliver(verdict)

        replace_training(start, deliver)


def _show(error: BaseException | None) -> None:
    if error is not None and not isinstance(error, InputError):
        traceback.print_exception(type(error), error, error.__traceback__)
