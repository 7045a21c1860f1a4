"""The dry run of `check`: it records every update of any trainer, until the verdict is in."""

from __future__ import annotations

import contextlib
from typing import Callable, Sequence

import torch
from torch import nn

from .._capture.compat import private
from .._capture.probe import Context, Probe
from .._checks import beside
from .._checks.gradients import not_run
from .._data.findings import GRADIENTS, INFO, OPTIMIZER, SUBJECTS, not_checked
from .._data.graph import GraphData, Status
from .._data.messages import InputError
from .._data.metrics import UPDATE_RATIO
from .._data.recording import Recording
from .._data.run import Run
from .._passes.training_call import Outcome
from .._training.beside import BesideWatcher
from .._training.monitor import TrainingMonitor
from .._training.schedule import EveryUpdate, RecordingRequest
from .evidence import MOVES, Evidence
from .verdict import Verdict

_LATER = {"validation": [beside.VALIDATION_MODE], "saving": [beside.SAVED_WEIGHTS]}
MAX_STEPS = 20  # those that a loss scaler skips too
# Past these, a script is not on its way to an update that we would recognise.
_MAX_CALLS = 100_000  # an evaluation of ImageNet, one image at a time, has half as many
_MAX_PASSES = 4096  # twice those of two updates with 1,024 micro-batches each
_MAX_CHANGES = 32  # of a model's weights; loading and initialising them makes a few


class DryRun:
    """Fills in a verdict from the graphs of its monitors, whose destination it is."""

    place = "into the report"

    def __init__(self, verdict: Verdict, wants_more: Callable[[], bool] = bool) -> None:
        self._wants_more = wants_more
        self._beside: BesideWatcher | None = None
        self.tried = self.made = 0  # steps, and those of them that were seen to be updates
        self.unchecked: dict[int, dict[str, str]] = {}  # of each update that was recorded
        self._verdict = verdict
        self._evidence = Evidence()
        self._last_move: int | None = None
        self.monitor: TrainingMonitor | None = None  # the latest

    @property
    def is_done(self) -> bool:
        has_nan = any(each.kind == Status.NAN.value for each in self._verdict.findings)
        if self.tried >= (MOVES if has_nan else MAX_STEPS):
            return True
        is_undecided = self._beside is not None and beside.is_undecided(self._beside.seen)
        is_undecided |= self.monitor is not None and self.monitor.doubts_a_factor
        return self._evidence.is_enough and not (is_undecided or self._wants_more())

    def new_monitor(
        self,
        on_done: Callable[[], None] = lambda: None,
        probes: Sequence[Callable[[Context], Probe]] = (),
    ) -> TrainingMonitor:
        def count(recordings: Sequence[Recording], updates: int) -> None:
            self.tried += updates
            self._beside = self._beside or BesideWatcher.shared
            self._evidence.add(recordings)
            if self.is_done:
                on_done()

        self.monitor = TrainingMonitor(
            [self], EveryUpdate(), on_finding=self._verdict.add, on_update=count, probes=probes
        )
        return self.monitor

    def write(self, graph: GraphData, request: RecordingRequest) -> None:
        if request.is_run_graph and not request.is_nan_rerun:  # it speaks for all micro-batches
            self.unchecked[request.update] = graph.unchecked
            if UPDATE_RATIO.name in graph.metrics:
                self.made, self._last_move = self.made + 1, request.update

    def write_run(self, part: Run) -> None:
        """Keep no curves. The findings reach the verdict by themselves."""

    def conclude(self, why_stopped: str, questions: Callable[[], Outcome]) -> None:
        """Complete the verdict with a trainer's own checks, or raise if there was no update."""
        if self.monitor is not None:
            self.monitor.end_run()
        if self._beside is not None:
            self._beside.finish(is_cut_short=True)
        has_cause = self.tried and self._verdict.status  # such as an optimizer of another model
        if not (self.made or has_cause):
            reason = f"{why_stopped} before any update of a model's weights was seen"
            hint = ". A step is no update if its gradients overflow, or if no optimizer follows it"
            raise InputError(reason + hint * bool(self.tried))
        if not self.unchecked:
            raise InputError("no step could be recorded")
        self._cover_updates()
        findings, coverage = questions()
        seen = [] if self._beside is None else list(beside.coverage(self._beside.seen))
        self._verdict.add(*findings)
        self._verdict.cover([*coverage, *seen])
        covered = {each.what for each in (*coverage, *seen)}
        later = [what for what, parts in _LATER.items() if covered.isdisjoint((what, *parts))]
        what = ", ".join([*later, "and later updates" if later else "later updates"])
        self._verdict.not_checked(what, "the check stops before them", by_design=True)

    def _cover_updates(self) -> None:
        verdict, numbers, gaps = self._verdict, list(self.unchecked), self._evidence.gaps()
        span = f"{numbers[0]} to {numbers[-1]}" if numbers[2:] else " and ".join(map(str, numbers))
        how = f"update {span}, {self.monitor and self.monitor.device}"
        for subject in SUBJECTS:
            # Early updates may overflow, and the last one shows all that they would.
            judged = [self._last_move or numbers[-1]] if subject == OPTIMIZER else numbers
            reasons = (self.unchecked[number].get(subject) for number in judged)
            if why := next(filter(None, reasons), gaps.get(subject)):
                verdict.not_checked(subject, why)
            else:
                verdict.checked(subject, how)
        if GRADIENTS not in gaps:  # each layer has had its turn, as under LayerDrop
            verdict.drop(not_run.kind, INFO)
        for unchecked in self.unchecked.values():
            verdict.cover(
                not_checked(*each) for each in unchecked.items() if each[0] not in SUBJECTS
            )
        if len(self.unchecked) < MOVES:
            verdict.not_checked("a second update", "only one could be recorded")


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
