"""The job of `fairseq-graphlog check python`: run a script for two updates, and end the process.

No exception would do to stop it: a script can catch one, or save its model on the way out.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import sys
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from ..._data.errors import InputError
from ..guarded import wrap
from .follower import Follower, after_import, log_to_stderr
from .program import Program, without_our_frames

if TYPE_CHECKING:
    from ..step_logger import StepLogger
    from ..verdict import Verdict
    from .checked_steps import Progress

_SAVERS = {"torch": "save", "safetensors.torch": "save_file"}


def check_script(program: Program, report: Callable[[Verdict], int]) -> NoReturn:
    """`report` prints the verdict, and returns the exit status."""
    log_to_stderr(logging.WARNING)
    checker = _Checker(report)
    checker.attach()
    try:
        program.run()
    except (Exception, SystemExit) as error:
        checker.stop("the script ended", error)
        raise
    checker.stop("the script ended")
    sys.exit()  # in a process that the script has forked


class _Checker(Follower):
    """Records the first updates of whatever trains, and stops the script after them."""

    shares_steps = True

    def __init__(self, report: Callable[[Verdict], int]) -> None:
        super().__init__()
        self._report = report
        self._steps: StepLogger | None = None  # the latest
        self._held_log = contextlib.ExitStack()
        self._is_stopping = False

    @functools.cached_property
    def _verdict(self) -> Verdict:
        from ..verdict import Verdict

        verdict = Verdict()
        self._held_log.enter_context(verdict.findings_not_logged())
        return verdict

    @functools.cached_property
    def _progress(self) -> Progress:
        from .checked_steps import Progress

        return Progress(self._verdict)

    def attach(self) -> None:
        super().attach()
        for module, name in _SAVERS.items():
            after_import(module, functools.partial(wrap, name=name, wrapper=self._save))

    def steps(self, device: Any) -> StepLogger:
        from .checked_steps import CheckedSteps

        self._steps = CheckedSteps(self._progress, device, self.stop)
        return self._steps

    def cannot_follow(self, reason: str, advice: str = "") -> None:
        self.stop("", InputError(f"{reason}, and cannot be followed there"))

    def stop(self, why: str, error: BaseException | None = None) -> None:
        """Give the verdict, and end the process without running any more of the script."""
        if self._is_stopping or not self.is_writer():
            return
        self._is_stopping, status = True, 2
        try:
            self._conclude(why, error)
            self._held_log.close()
            status = self._report(self._verdict)
            sys.stderr.flush()
        finally:
            try:
                if hasattr(signal, "SIGCHLD"):  # a DataLoader would report its workers' end
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for worker in multiprocessing.active_children():
                    worker.terminate()
            finally:
                os._exit(status)

    def _conclude(self, why: str, error: BaseException | None) -> None:
        verdict, steps = self._verdict, self._steps
        if isinstance(error, SystemExit):
            error = InputError(f"the script exited with {error.code!r}") if error.code else None
        try:
            raised = None if isinstance(error, InputError) else error
            self.finish(raised)
            if steps is not None:
                steps.stop(raised)
                steps.end_update(raised)
            if isinstance(error, FloatingPointError) and self._progress.updates:
                verdict.stop_at_nan(error)
            elif error is not None:
                verdict.error = without_our_frames(error)
            else:
                self._progress.conclude(steps and steps.clock.device, why)
        except Exception as fault:  # noqa: BLE001 - it is reported
            verdict.error = fault

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stop early rather than let a script save the model that it has begun to train."""
        is_tensor = bool(args) and isinstance(args[0], sys.modules["torch"].Tensor)
        loop, steps = self.loop, self._steps
        if (
            (loop and loop.attempts.has_trained) or (steps and steps.last_recorded)
        ) and not is_tensor:
            self.stop("the script was about to save")
        return original(*args, **kwargs)
