"""Gathers the result of `fairseq-graphlog check` from the steps of any trainer."""

from __future__ import annotations

import contextlib
import logging.handlers
import sys
from dataclasses import dataclass, field
from typing import Iterable, Iterator

from .._data.coverage import Coverage, checked, not_checked
from .._data.errors import InputError
from .._data.findings import WARNING, Finding
from .._data.graph import GraphData, Status
from .._log import logger
from .guarded import replaced
from .schedule import RecordingRequest
from .step_logger import FATAL_KINDS

UPDATES = 2  # a layer that starts at zero lets gradients through only in the second
MAX_STEPS = 16  # a loss scaler skips updates until it has found its scale


@dataclass
class Verdict:
    """The findings of a check, and how far it looked."""

    findings: list[Finding] = field(default_factory=list)
    coverage: list[Coverage] = field(default_factory=list)
    start: str = ""  # the line on which checkpoint was loaded
    has_trained: bool = False
    error: BaseException | None = None  # why it could not run. An InputError needs no traceback

    def add(self, findings: Iterable[Finding]) -> None:
        """Add the findings that no earlier step has shown."""
        known = {_identity(each) for each in self.findings}
        self.findings += [each for each in findings if _identity(each) not in known]

    def cover(self, coverage: Iterable[Coverage]) -> None:
        self.coverage = list(dict.fromkeys([*self.coverage, *coverage]))

    def checked(self, what: str, detail: str) -> None:
        self.cover([checked(what, detail)])

    def not_checked(self, what: str, why: str, by_design: bool = False) -> None:
        """`by_design` is for what no check ever looks at. It does not count as left open."""
        self.cover([not_checked(what, why, by_design)])

    def stop_at_nan(self, error: BaseException) -> None:
        """Note that the trainer raised `error` because of a NaN, which is then a finding."""
        if not any(map(_is_fatal, self.findings)):
            self.add([Finding(Status.NAN.value, "", "", "", f"training stopped: {error}")])
        self.has_trained = True
        self.not_checked("leaks, and everything after the NaN", "training stopped there")

    @contextlib.contextmanager
    def findings_not_logged(self) -> Iterator[None]:
        """Hold our log messages back, then emit those that the report won't repeat."""
        held = logging.handlers.BufferingHandler(sys.maxsize)
        try:
            with replaced(logger, "propagate", False), replaced(logger, "handlers", [held]):
                yield
        finally:
            messages = tuple(each.message for each in self.findings)
            for record in held.buffer:
                if not record.getMessage().endswith(messages):
                    logger.handle(record)


class Collector:
    """The step logger's destination under `check`. It fills in a verdict, and writes nothing."""

    place = "into the report"

    def __init__(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self.updates: set[int] = set()  # those that were recorded

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        self.updates.add(request.update)
        causes = [each for each in graph.findings if _is_fatal(each)]
        self._verdict.add(causes if request.is_nan_rerun else graph.findings)
        for gap in graph.gaps:
            self._verdict.not_checked("part of the step", gap)
        if graph.cut_short_at is not None:
            self._verdict.not_checked(
                "gradients", f"recording stopped at {graph.cut_short_at:,} ops"
            )

    def finish(self, device: object) -> None:
        """Call this after the last update, to say what the recorded steps have covered."""
        if not self.updates:
            raise InputError("no step could be recorded")
        verdict = self._verdict
        verdict.has_trained = True
        updates = " and ".join(map(str, sorted(self.updates)))
        verdict.checked(
            "gradients, optimizer, loss, modes and scale", f"update {updates}, {device}"
        )
        later = "validation, saving, and later updates"
        verdict.not_checked(later, "the check stops before them", by_design=True)


def _identity(finding: Finding) -> tuple[str, ...]:
    return finding.kind, finding.level, finding.op, finding.source or finding.module


def _is_fatal(finding: Finding) -> bool:
    return finding.level == WARNING and finding.kind in FATAL_KINDS
