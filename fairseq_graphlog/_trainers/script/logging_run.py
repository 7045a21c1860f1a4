"""The job of `fairseq-graphlog run`: run a script to its end, and log its graphs."""

from __future__ import annotations

import functools
import logging
from typing import TYPE_CHECKING, Any

from ..._log import logger
from ..guarded import warn_on_error
from .follower import LAUNCHER, Follower, log_to_stderr, rank
from .program import Program, print_next_as_python_would

if TYPE_CHECKING:
    from ..destinations import Destination
    from ..step_logger import StepLogger


def run_logged(program: Program, logdir: str, at: frozenset[int]) -> None:
    """Run the program. Whatever it raises, also `SystemExit`, is meant to end the process."""
    log_to_stderr(logging.INFO)
    follower = LoggingFollower(logdir, at)
    if follower.is_writer():
        follower.attach()
    try:
        program.run()
    except BaseException as error:
        follower.finish(error)
        if not isinstance(error, SystemExit):
            print_next_as_python_would(error)
        raise
    follower.finish(None)


class LoggingFollower(Follower):
    """Writes the graphs of rank 0 to one folder, and says why if there are none."""

    def __init__(self, logdir: str, at: frozenset[int]) -> None:
        super().__init__()
        self._logdir, self._at = logdir, at
        self._has_explained = False
        self._loggers: list[StepLogger] = []

    @functools.cached_property
    def _destination(self) -> Destination:
        from ..destinations import TensorBoardRun

        return TensorBoardRun(self._logdir, self._logdir)

    def steps(self, device: Any) -> StepLogger:
        from ..step_logger import StepLogger

        self._loggers[1:] = []
        self._loggers.append(StepLogger([self._destination], self._at, device=device))
        return self._loggers[-1]

    def is_writer(self) -> bool:
        return super().is_writer() and rank() == 0

    def takes_over(self, is_first_rank: bool, script_logs_itself: bool) -> bool:
        logger.disabled = False
        is_ours = super().takes_over(is_first_rank, script_logs_itself)
        if is_ours and script_logs_itself:
            self._explain("the script logs its graphs itself, so `run` adds none", logging.INFO)
        return is_ours and not script_logs_itself

    def cannot_follow(self, reason: str, advice: str = "") -> None:
        self._explain(f"{reason}, and cannot be followed there{advice}")

    def finish(self, error: BaseException | None) -> None:
        super().finish(error)
        has_failed = error is not None and (not isinstance(error, SystemExit) or error.code)
        loop = self.loop
        if not self.is_writer() or any(each.last_recorded for each in self._loggers):
            return
        if loop is not None and loop.is_recorded_by_script:
            self._explain("the script records its model itself, so `run` adds none", logging.INFO)
        elif loop is not None and loop.attempts.first_call is not None and not self.has_trained:
            where = " in this process" if self._has_explained else ""
            logger.warning("the script never trained%s, so its first model call is drawn", where)
            with warn_on_error("record the graph"):
                request = loop.steps.schedule.request("")
                request = request._replace(title="the first model call", tag=None)
                loop.steps.publish(loop.attempts.first_call, request)
        elif self.has_trained and not has_failed:
            self._explain("no graph was logged: the script ended before a step could be recorded")
        elif loop is not None and error is None:
            self._explain(
                "no graph was logged: the script called no model in this process. If it starts "
                f"other programs, launch those with `run`, or with: {LAUNCHER}"
            )
        elif error is None:
            self._explain("no graph was logged: the script did not import torch")

    def _explain(self, message: str, level: int = logging.WARNING) -> None:
        """Say once why there may be no graph."""
        if not self._has_explained:
            self._has_explained, logger.disabled = True, False
            logger.log(level, "%s", message)
