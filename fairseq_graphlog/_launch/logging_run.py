"""What `fairseq-graphlog run` does in a process that uses torch: it logs the graphs."""

from __future__ import annotations

import itertools
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._log import log_to_stderr, logger
from .._training.fairseq import compat
from .._training.guarded import warn_on_error
from .._training.ignores import parse_ignores
from .._training.script.follower import Follower
from .job import CALLED, EXPLAINED, OTHER_RANK, TORCH, TRAINED, Job

if TYPE_CHECKING:
    from torch import nn

    from .._data.graph import GraphData
    from .._training.destinations import Destination
    from .._training.schedule import RecordingRequest
    from .._training.step_logger import StepLogger


class LoggingFollower(Follower):
    """Writes the graphs of rank 0. It is also their destination, which picks their folder."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job, self._logdir = job, str(job.logdir)
        self.place = f"under {job.logdir}"
        self._run: Destination | None = None
        self._given_reasons: set[str] = set()

    def torch_imported(self) -> None:
        log_to_stderr(logging.INFO)
        self._job.note(TORCH)
        from .._training.destinations import TensorBoardRun

        self._new_run = TensorBoardRun

    def model_called(self, model: nn.Module | None) -> None:
        super().model_called(model)
        self._job.note(CALLED)

    def training_seen(self) -> None:
        super().training_seen()
        self._job.note(TRAINED if self.is_writer() else OTHER_RANK)

    def enter_process(self) -> bool:
        if is_new := super().enter_process():
            self._run = None
        return is_new

    def steps(self, device: Any) -> StepLogger:
        from .._training.step_logger import StepLogger

        ignores = parse_ignores(self._job.ignore)
        return StepLogger([self], frozenset(self._job.at), device=device, ignores=ignores)

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        if self._run is None:
            self._run = self._new_run(self._own_folder(), self._logdir)
            if imported := compat.imported_fairseq():
                logger.info("the job uses %s", imported)
        if self.has_trained or self._job.is_first_process():
            self._job.note(EXPLAINED)
        self._run.write(graph, request)

    def _own_folder(self) -> str:
        """The first process that trains gets the folder itself, and each other a run inside it."""
        if not (self.has_trained or self._job.is_first_process()):
            return f"{self._logdir}/not_trained"
        number = next(n for n in itertools.count(1) if self._job.claim(f"run{n}"))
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
            self._job.note(EXPLAINED)
            logger.warning("%s, and cannot be followed there", reason)

    def finish(self, error: BaseException | None) -> None:
        super().finish(error)
        loop, job = self.loop, self._job
        if loop is None or not self.is_writer() or job.has(EXPLAINED):
            return
        if loop.is_recorded_by_script:
            self._explain("the script records its model itself, so `run` adds none")
        elif loop.attempts.first_call and not job.has(TRAINED) and job.claim("first call"):
            # After any other process, the command may still go on to train.
            level = logging.WARNING if job.is_first_process() else logging.INFO
            name = "the script" if job.is_first_process() else Path(sys.argv[0]).name
            logger.log(level, "%s never trained, so its first model call is drawn", name)
            with warn_on_error("record the graph"):
                request = loop.steps.schedule.request("")
                request = request._replace(title="the first model call", tag=None)
                loop.steps.publish(loop.attempts.first_call, request)

    def _explain(self, message: str) -> None:
        """Say once why there is no graph."""
        if self._job.claim(EXPLAINED):
            logger.info("%s", message)
