"""The step logger under `check python`. It records every update, until the verdict is in."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

from torch import nn

from ..._capture.settings import Settings
from ..._data.errors import InputError
from ..._data.graph import GraphData
from ..._data.metrics import UPDATE_RATIO
from ..schedule import RecordingRequest
from ..spikes import Models
from ..step_logger import StepLogger
from ..verdict import MAX_STEPS, UPDATES, Collector, Verdict
from .leaks import LeakSearch


class Progress(Collector):
    """Also counts the updates that were really made, and keeps a call for the search for leaks."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.leaks = LeakSearch()
        self.tried = self.made = 0

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        super().write(graph, request)
        self.made += UPDATE_RATIO.name in graph.metrics

    def conclude(self, device: object, why_stopped: str) -> None:
        """Complete the verdict, or raise InputError if there was no update."""
        has_cause = self.tried and self._verdict.status  # such as an optimizer of another model
        if not (self.made or has_cause):
            raise InputError(f"{why_stopped} before any update of a model's weights was seen")
        self.finish(device)
        findings, coverage = self.leaks.run()
        self._verdict.add(findings)
        self._verdict.cover(coverage)


class CheckedSteps(StepLogger):
    """Calls `stop_script` with the reason once it has seen enough."""

    def __init__(self, progress: Progress, device: Any, stop_script: Callable[[str], None]) -> None:
        super().__init__([progress], device=device)
        self._progress, self._stop_script = progress, stop_script

    def begin_update(self, update: int, models: Models) -> None:
        self.schedule.add_default(update)
        self.schedule.add_default(update + 1)
        super().begin_update(update, models)

    def start(self, model: nn.Module, settings: Callable[[], Settings], *more: Any) -> None:
        def with_search() -> Settings:
            given = settings()
            probes = (*given.extra_probes, self._progress.leaks.probe)
            return dataclasses.replace(given, extra_probes=probes)

        super().start(model, with_search, *more)

    def end_update(self, error: BaseException | None = None) -> None:
        has_ended = self._is_in_update and error is None
        super().end_update(error)
        self._progress.tried += has_ended
        if has_ended and (self._progress.made >= UPDATES or self._progress.tried >= MAX_STEPS):
            self._stop_script(f"the script took {MAX_STEPS} steps")
