"""Follows the backward passes that no step has followed, and the weights that they left unmoved."""

from __future__ import annotations

import dataclasses
from typing import Iterable, NamedTuple

import torch
from torch import nn

from .._capture.compat import private
from .._capture.compat.optimizers import held_by
from .._capture.tensors import size_of
from .._checks import trends
from .._checks.optimizer import no_update, standing_still
from .._data.findings import INFO, Diagnosis
from .._data.recording import Recording
from .._probes.updates.optimizers import Sample, sample_of
from .._probes.updates.tracker import UpdateTracker
from .sampling import Models

MIN_PASSES = 16  # a generator or an actor waits for fewer steps of its critic
MAX_PASSES = 1025  # more than any update has
_ALL = 0  # in place of a witness's id, for a run in which nothing trains
_WITNESSES = 4  # the smallest weights, since they are kept alive


class _Suspicion(NamedTuple):
    """A finding that holds as long as its witnesses stay as they were."""

    diagnosis: Diagnosis
    passes: int  # of the run, before the update in which it arose
    witnesses: list[tuple[torch.Tensor, Sample]]
    is_apart: bool

    @property
    def is_bystander(self) -> bool:
        """Tell a model of its own whose gradients only pile up, as a generator's that waits."""
        with private.disable_torch_function():
            gradient = self.witnesses[0][0].grad
            additions = 0 if gradient is None else private.version_of(gradient)
        return self.is_apart and 2 * additions >= MIN_PASSES


class Standstill:
    """One optimizer of several may begin late, so only the end of the run makes that a warning."""

    def __init__(self, stops_early: bool) -> None:
        self._stops_early = stops_early
        self._suspicions: dict[int, _Suspicion | None] = {}  # by a witness's id. None if cleared
        self._has_stepped = False
        self._passes = self._usual = 0  # since the last step, and the most between two
        self._since = 0  # the update of the first of them
        self._models: Models = dict  # only while a step is overdue
        self._versions: list[int] = []

    def note(self, tracker: UpdateTracker, recording: Recording, passes: int) -> None:
        """Take the suspicions of an update that has just ended, and began after `passes`."""
        if recording.observations.updates.steps:
            self._has_stepped = True
            self._suspicions.pop(_ALL, None)
        if not (found := list(standing_still(recording))):
            return
        table = tracker.table
        held = held_by([*table.named, *table.unstepped])
        tensors = {id(x): x for x in (*held, *(each.parameter for each in table.weights))}
        for problem, identities, is_apart, needs_no_step in found:
            with private.disable_torch_function():
                smallest = sorted(map(tensors.__getitem__, identities), key=size_of)
                samples = [(x, sample_of(x, is_coarse=False)) for x in smallest[:_WITNESSES]]
            if witnesses := [(x, sample) for x, sample in samples if sample is not None]:
                diagnosis = problem.diagnosis(recording, no_update.kind)._replace(affected=())
                finding = dataclasses.replace(
                    diagnosis.finding, update=recording.observations.updates.earlier
                )
                suspicion = _Suspicion(
                    diagnosis._replace(finding=finding), passes, witnesses, is_apart
                )
                self._suspicions.setdefault(_ALL if needs_no_step else id(smallest[0]), suspicion)

    def note_step(self) -> None:
        """Only a trainer that tells of every step may call this."""
        self._suspicions.pop(_ALL, None)
        self._has_stepped, self._usual, self._passes = True, max(self._usual, self._passes), 0
        self._models = dict

    def note_pass(self, update: int, models: Models) -> list[Diagnosis]:
        """Count a backward pass of the training loop. Return the finding if steps have stopped."""
        self._passes += 1
        self._since = update if self._passes == 1 else self._since
        if self._passes == self._usual + 1 and self._usual:
            self._models, self._versions = models, _versions(models().values())
        is_due = self._passes == trends.passes_without_step(self._usual)
        return self.stopped_steps(is_final=False) if is_due else []

    def stopped_steps(self, is_final: bool) -> list[Diagnosis]:
        if not 0 < self._usual < self._passes:
            return []
        finding = trends.steps_have_stopped(self._since, self._passes, self._usual, is_final)
        # A compiled step tells no hook, but it does write to the weights.
        is_true = self._versions and self._versions == _versions(self._models().values())
        return [Diagnosis(finding)] if finding and is_true else []

    def findings(self, passes: int, is_final: bool) -> list[Diagnosis]:
        """Return what has lasted until the run has had this many passes. It waits for a device."""
        found = []
        for key, suspicion in self._suspicions.items():
            if suspicion is None or (count := passes - suspicion.passes) < MIN_PASSES:
                continue
            if any(_has_changed(*each) for each in suspicion.witnesses):
                self._suspicions[key] = None
                continue
            finding = suspicion.diagnosis.finding
            message = finding.message.replace("{count}", f"{count:,}")
            is_sure = is_final and not (self._stops_early and suspicion.is_bystander)
            is_sure |= count >= MAX_PASSES and not self._has_stepped
            if not is_sure:
                message += ", unless that is to begin later"
            level = finding.level if is_sure else INFO
            finding = dataclasses.replace(finding, message=message, level=level)
            found.append(suspicion.diagnosis._replace(finding=finding))
        return found


def _versions(models: Iterable[nn.Module]) -> list[int]:
    with private.disable_torch_function():
        return [private.version_of(each) for model in models for each in model.parameters()]


def _has_changed(weight: torch.Tensor, old: Sample) -> bool:
    with private.disable_torch_function():
        new = sample_of(weight, is_coarse=False)
        return new is None or not torch.equal(new.values.to(old.values), old.values)
