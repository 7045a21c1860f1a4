"""The step logger under `check python`. It records every update, until the verdict is in."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable

import torch
from torch import nn

from ..._capture.compat import private
from ..._capture.settings import Settings
from ..._data.graph import GraphData
from ..._data.messages import InputError
from ..._data.metrics import UPDATE_RATIO
from ..._launch.verdict import MAX_STEPS, UPDATES, Collector, Verdict
from ..schedule import RecordingRequest
from ..spikes import Models
from ..step_logger import StepLogger
from .leaks import LeakSearch

# Past these, a script is not on its way to an update that we would recognise.
_MAX_CALLS = 100_000  # an evaluation of ImageNet, one image at a time, has half as many
_MAX_PASSES = 4096  # twice those of two updates with 1,024 micro-batches each
_MAX_CHANGES = 32  # of a model's weights; loading and initialising them makes a few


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
            reason = f"{why_stopped} before any update of a model's weights was seen"
            hint = ". A step is no update if its gradients overflow, or if no optimizer follows it"
            raise InputError(reason + hint * bool(self.tried))
        self.finish(device)
        findings, coverage = self.leaks.run()
        self._verdict.add(findings)
        self._verdict.cover(coverage)


class Stall:
    """Stops a script that works on and on without an update, such as an evolution strategy."""

    def __init__(self, stop_script: Callable[[str], None]) -> None:
        self._stop_script = stop_script
        self.passes = self._calls = self._changes = 0
        self._sums: dict[int, float] = {}  # of one weight of each model, by the model's id

    def count_pass(self) -> None:
        self.passes += 1
        if self.passes > _MAX_PASSES:
            self._stop_script(f"{_MAX_PASSES:,} backward passes")

    def count_call(self, model: nn.Module | None) -> None:
        """Count a call, and look whether the weights of `model` have changed since its last."""
        self._calls += 1
        if model is not None and (now := _sum_of_last_weight(model)) is not None:
            self._changes += self._sums.get(id(model), now) != now
            self._sums[id(model)] = now
        if self._changes > _MAX_CHANGES:
            self._stop_script(f"{_MAX_CHANGES} changes of its weights without a backward pass")
        if self._calls > _MAX_CALLS:
            self._stop_script(f"{_MAX_CALLS:,} calls of a model")


def _sum_of_last_weight(model: nn.Module) -> float | None:
    # Reading a sharded weight would need the other ranks, and one under `vmap` raises.
    with contextlib.suppress(Exception), private.disable_torch_function():
        *_, weight = (x for x in model.parameters() if type(x) in (nn.Parameter, torch.Tensor))
        return float(weight.detach().flatten()[:1024].sum())
    return None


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
