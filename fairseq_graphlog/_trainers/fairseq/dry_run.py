"""Runs the training steps and leak passes of `fairseq-graphlog check` on fairseq's trainer."""

from __future__ import annotations

import contextlib
import itertools
import logging.handlers
import sys
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator

from ..._data.errors import InputError
from ..._data.findings import WARNING, Finding
from ..._data.graph import GraphData, Status
from ..._log import logger
from ..guarded import replaced
from ..schedule import RecordingRequest
from ..step_logger import FATAL_KINDS, StepLogger
from . import compat
from .hook import TrainHook
from .leaks import ModelCall

_UPDATES = 2  # a layer that starts at zero lets gradients through only in the second
_MAX_STEPS = 16  # a loss scaler skips updates until it has found its scale


@dataclass
class Verdict:
    """The findings of a check, and (`coverage`) the lines on what it did and did not check."""

    findings: list[Finding] = field(default_factory=list)
    coverage: list[str] = field(default_factory=list)
    start: str = ""  # the line on which checkpoint was loaded
    has_trained: bool = False
    error: BaseException | None = None

    def add(self, findings: Iterable[Finding]) -> None:
        """Add the findings that no earlier step has shown."""
        known = {_identity(each) for each in self.findings}
        self.findings += [each for each in findings if _identity(each) not in known]

    def not_checked(self, what: str, why: str) -> None:
        self.coverage.append(f"Not checked: {what} ({why}).")


def _identity(finding: Finding) -> tuple[str, ...]:
    return finding.kind, finding.level, finding.op, finding.source or finding.module


class _Collector:
    """The step logger's destination. It keeps the findings, and writes nothing."""

    place = "into the report"

    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self.updates: set[int] = set()

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        self.updates.add(request.update)
        causes = [each for each in graph.findings if _is_fatal(each)]
        self._verdict.add(causes if request.is_nan_rerun else graph.findings)
        coverage = self._verdict.coverage
        coverage += [line for gap in graph.gaps if (line := f"Not checked: {gap}") not in coverage]
        if graph.cut_short_at is not None:
            self._verdict.not_checked(
                "gradients", f"recording stopped at {graph.cut_short_at:,} ops"
            )


def dry_run(trainer: Any, epoch_itr: Any, verdict: Verdict) -> None:
    """Fill in the verdict. An error in training is raised, but a NaN becomes a finding."""
    first = trainer.get_num_updates()
    collector = _Collector(verdict)
    call = ModelCall(trainer)
    try:
        with _findings_not_logged(verdict), call.awaited():
            _train(trainer, epoch_itr, collector)
    except FloatingPointError as error:
        if not any(map(_is_fatal, verdict.findings)):
            verdict.add([Finding(Status.NAN.value, "", "", "", f"training stopped: {error}")])
        verdict.has_trained = True
        verdict.not_checked("leaks, and everything after the NaN", "training stopped there")
        return
    if trainer.get_num_updates() == first:
        raise InputError("every batch was empty, overflowed or ran out of memory")
    if not collector.updates:
        raise InputError("no step could be recorded")
    verdict.has_trained = True
    updates = " and ".join(map(str, sorted(collector.updates)))
    what = "gradients, optimizer, loss, modes and scale"
    verdict.coverage.append(f"Checked: {what} (update {updates}, {trainer.device}).")
    trainer.zero_grad()
    findings, coverage = call.leaks()
    verdict.add(findings)
    verdict.coverage += coverage
    verdict.not_checked("validation, saving, and later updates", "the check stops before them")


def _train(trainer: Any, epoch_itr: Any, collector: _Collector) -> None:
    updates = range(trainer.get_num_updates(), trainer.get_num_updates() + _UPDATES)
    hook = TrainHook(StepLogger([collector], frozenset(updates)), is_master=True)
    # On an error the trainer saves crash.pt, whatever --no-save says.
    with replaced(trainer, "save_checkpoint", lambda *args, **kwargs: None):
        for sample in itertools.islice(_batches(trainer, epoch_itr), _MAX_STEPS):
            with hook.around_step(trainer):
                trainer.train_step([sample], raise_oom=True)
            if trainer.get_num_updates() not in updates:
                break


def _batches(trainer: Any, epoch_itr: Any) -> Iterator[Any]:
    curriculum = compat.setting(compat.config_of(trainer), "dataset.curriculum")
    for _ in range(_MAX_STEPS):
        is_shuffled = epoch_itr.next_epoch_idx > curriculum
        batches = epoch_itr.next_epoch_itr(shuffle=is_shuffled)
        trainer.begin_epoch(epoch_itr.epoch)
        yield from batches


def _is_fatal(finding: Finding) -> bool:
    return finding.level == WARNING and finding.kind in FATAL_KINDS


@contextlib.contextmanager
def _findings_not_logged(verdict: Verdict) -> Iterator[None]:
    """Hold our log messages back, then emit those that the report won't repeat."""
    held = logging.handlers.BufferingHandler(sys.maxsize)
    try:
        with replaced(logger, "propagate", False), replaced(logger, "handlers", [held]):
            yield
    finally:
        messages = tuple(each.message for each in verdict.findings)
        for record in held.buffer:
            if not record.getMessage().endswith(messages):
                logger.handle(record)
