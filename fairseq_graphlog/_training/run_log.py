"""Keeps a run's findings and curves: says each finding once, and writes what is new of the run."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import uuid
from typing import Callable, Iterable, Mapping, Sequence

from .._capture.compat.optimizers import has_other_ranks
from .._checks import gradients, spike, trends
from .._checks.problems import culprit
from .._data.findings import INFO, WARNING, Diagnosis, Doubt, Finding, Lead, has_same_cause, is_new
from .._data.history import Trends, UpdateNumbers, WeightNumbers
from .._data.recording import Recording
from .._data.run import Run
from .._log import warn_on_error
from .._probes.privacy import MIN_ELEMENTS
from .._session import log_findings
from .._view.curves import Layers, LossCurve
from .destinations import Destination
from .ignores import Ignore, accept
from .schedule import Schedule

_trainings = itertools.count()
_MAX_FAILURES = 3  # of a destination, which then gets only graphs
_KNOWN_STEPS = 512
_FEW = 4  # a message names the layers that it affects only if they are few
_MAX_UNWRITTEN = 256  # points of the loss, in a run without samples
_UNSEEN = {
    "loss": "The loss could not be read.",
    "gradient_norm": "No gradient norm was seen, so only the loss could show a spike.",
    "rates": "The learning rate could not be read.",
    "gradient_rms": "No layer's gradient could be sampled.",
    "update_ratio": "No layer's change could be sampled.",
}


class RunLog:
    """Hears of all that is found in one run, in recordings and in its numbers."""

    def __init__(
        self,
        destinations: Sequence[Destination],
        schedule: Schedule,
        ignores: Sequence[Ignore],
        on_finding: Callable[[Diagnosis], None] | None,
    ) -> None:
        self.trends = Trends()
        self.traced_nans: set[int] = set()  # the updates whose graphs show a NaN
        self.has_ended = False
        self._destinations, self._schedule = destinations, schedule
        self._ignores, self._on_finding = tuple(ignores), on_finding
        self._run = Run(uuid.uuid4().hex, next(_trainings))  # what is not yet written
        self._layers, self._loss = Layers(MIN_ELEMENTS), LossCurve()
        self._first = (0, 0)  # an update, and its step
        self._steps: collections.OrderedDict[int, int] = collections.OrderedDict()  # the latest
        self._updates = 0
        self._unseen = dict(_UNSEEN)
        self._failures: collections.Counter[int] = collections.Counter()
        self._logged: list[Finding] = []
        self._found: list[Finding] = []
        self._infos: list[Finding] = []  # of graphs, as each was first seen
        self._doubtful: list[Diagnosis] = []
        self._followed: set[tuple[str, str]] = set()
        self._of_rate: Finding | None = None

    @property
    def is_training(self) -> bool:
        """Tell whether an update has begun and the run goes on. Inference has no run."""
        return bool(self._steps) and not self.has_ended

    @property
    def doubts_a_gradient(self) -> bool:
        return any(each.doubt in (Doubt.GRADIENT, Doubt.ZERO_TERM) for each in self._doubtful)

    @property
    def doubts_a_factor(self) -> bool:
        return any(each.doubt is Doubt.ZERO_FACTOR for each in self._doubtful)

    def begin_update(self, update: int, step: int) -> None:
        self._steps.setdefault(update, step)
        if len(self._steps) > _KNOWN_STEPS:
            self._steps.popitem(last=False)
        if not self._updates:
            self._first, self._run.first_update = (update, step), update

    def on_recording(self, recording: Recording, update: int) -> None:
        """Call this for the main recording of an update, before its findings are judged."""
        sources = (culprit(recording, each).source for each in gradients.zero_factors(recording))
        self.trends.add_recording(update, sources)
        self._settle(is_final=False)

    def judge(self, diagnosis: Diagnosis, update: int | None, lead: Lead | None) -> Diagnosis:
        """Give a recording's finding its update, and the level that the run so far allows."""
        diagnosis = accept(self._ignores, diagnosis)
        finding = dataclasses.replace(diagnosis.finding, update=update)
        if finding.level != WARNING:
            old = next((x for x in self._infos if has_same_cause(x, finding)), None)
            self._infos += [] if old else [finding]
            finding = dataclasses.replace(finding, update=(old or finding).update)
        elif lead and not (diagnosis.doubt or set(lead.about).isdisjoint(finding.affected)):
            message = f"{finding.message}. It has been so since update {lead.update}"
            finding = dataclasses.replace(finding, message=message, update=lead.update)
        diagnosis = diagnosis._replace(finding=finding)
        if finding.level != WARNING or update is None:
            return diagnosis
        if diagnosis.doubt is Doubt.RATE and self._of_rate is not None:
            return diagnosis._replace(finding=self._of_rate)
        for old in self._found:
            if old.level == WARNING and has_same_cause(old, finding):
                return diagnosis._replace(finding=dataclasses.replace(finding, update=old.update))
        if diagnosis.doubt is None:
            return diagnosis
        if isinstance(verdict := trends.settle(self.trends, diagnosis, False), Finding):
            return self._confirmed(diagnosis, verdict)
        if verdict and not any(has_same_cause(x.finding, finding) for x in self._doubtful):
            self._doubtful.append(diagnosis)
        return _doubted(diagnosis, may_last=verdict)._replace(excerpts=())

    def report(self, diagnoses: Iterable[Diagnosis], prefix: str = "", *, is_of_run: bool) -> None:
        """Hand on findings. The run keeps the warnings and, unless a graph has it, the info."""
        for diagnosis in diagnoses:
            if is_of_run:
                diagnosis = accept(self._ignores, diagnosis)
            finding = diagnosis.finding
            if (is_of_run or finding.level == WARNING) and is_new(finding, self._found):
                self._found.append(finding)
                self._run.findings.append(finding)
                self._name_step(finding.update)
                if finding.level == WARNING:
                    owners = dict.fromkeys(name.rpartition(".")[0] for name in finding.affected)
                    self._layers.add([finding.module, *(owners if len(owners) <= _FEW else ())])
            if self._on_finding is not None:
                self._on_finding(diagnosis)
                continue
            new = [each for each in diagnosis.logged if is_new(each, self._logged)]
            log_findings(new, prefix)
            self._logged += new
        if is_of_run and self._run.findings:
            self.write()

    def report_beside(self, diagnoses: Iterable[Diagnosis]) -> None:
        """Take findings from beside the steps. A job may save or test after its run has ended."""
        has_ended, self.has_ended = self.has_ended, False
        try:
            self.report(diagnoses, is_of_run=True)
        finally:
            self.has_ended = has_ended

    def note_graph(self, update: int, tag: str | None, failed: Iterable[Destination]) -> None:
        self._failures.update(map(id, failed))
        self._run.recorded[update] = tag or ""
        self._name_step(update)
        self.write()

    def on_numbers(self, numbers: UpdateNumbers, step: int) -> None:
        run = self._run
        self._updates, run.last_update = self._updates + 1, numbers.update
        if numbers.loss is not None:
            self._loss.add(step, numbers.loss)
        for name in ("loss", "gradient_norm", "rates"):
            if getattr(numbers, name) not in (None, ()):
                self._unseen.pop(name, None)
        if self._doubtful:
            self._settle(is_final=False)
        if len(self._loss.points) >= _MAX_UNWRITTEN:
            self.write()

    def on_sample(self, step: int, weights: Mapping[str, WeightNumbers]) -> None:
        self._settle(is_final=False)
        self._run.curves = self._layers.curves(step, weights)
        if any(each.is_shard for each in weights.values()):
            self._unseen["shards"] = "Of sharded weights, the curves have only rank 0's part."
        self._run.sampled += any(self._run.curves.values())
        self._unseen = {x: why for x, why in self._unseen.items() if not self._run.curves.get(x)}
        self.write()

    def on_lead(self, lead: Lead, ids: Sequence[str] = ()) -> None:
        """Report what is new, and have it recorded. Only the log names the batch's examples."""
        subjects = {(lead.topic, each) for each in lead.about}
        if subjects <= self._followed:
            return
        self._followed |= subjects
        said = lead.finding or lead.otherwise
        warnings = (x for x in self._found if x.level == WARNING and said and x.kind == said.kind)
        if {name for each in warnings for name in each.affected}.issuperset(lead.about):
            return
        if lead.finding is not None:
            found = accept(self._ignores, Diagnosis(self._with_step(lead.finding)))
            logged = spike.with_examples(found.finding, ids, has_other_ranks())
            self._loss.close()  # so that a spike has a point of its own
            self.report([found._replace(excerpts=(logged,))], is_of_run=True)
            lead = lead._replace(finding=found.finding)
            if lead.topic == Doubt.RATE.name:
                self._of_rate = found.finding
        if lead.is_recorded and not self._schedule.follow(lead):
            self.report_unexplained(lead)

    def report_unexplained(self, lead: Lead) -> None:
        """Say what is known of a lead that no recording can look into."""
        if lead.otherwise is not None:
            self.report([Diagnosis(self._with_step(lead.otherwise))], is_of_run=True)

    def end(self, ending: str) -> None:
        self._settle(is_final=True)
        for lead in trends.at_end(self.trends):
            self.on_lead(lead)
        self._loss.close()
        self._run.ending = ending
        if self._updates or self._run.recorded or self._found:
            self.write()
        self.has_ended = True

    def write(self) -> None:
        """Write what is new."""
        part = self._run
        part.skipped, part.loss, self._loss.points = self.trends.all_skipped, self._loss.points, []
        if part.sampled > 1 or part.ending or len(part.loss) >= _MAX_UNWRITTEN:
            part.unwatched = tuple(self._unseen.values()) if self._updates else ()
        self._name_step(part.last_update if part.ending else None)
        self._run = dataclasses.replace(
            part, findings=[], recorded={}, steps={}, loss=[], curves={}
        )
        for destination in self._destinations if self.is_training else ():
            if (failures := self._failures[id(destination)]) < _MAX_FAILURES:
                action = f"write the run's curves and findings {destination.place}"
                is_first = self._updates <= 1  # the first graph follows, and has its own warning
                is_quiet = failures or is_first
                with contextlib.suppress(Exception) if is_quiet else warn_on_error(action):
                    destination.write_run(part)
                    continue
                self._failures[id(destination)] += not is_first

    def _settle(self, is_final: bool) -> None:
        doubtful, self._doubtful = self._doubtful, []
        for each in doubtful:
            verdict = trends.settle(self.trends, each, is_final)
            if isinstance(verdict, Finding):
                is_later = each.finding.update != self._first[0]
                prefix = f"update {each.finding.update}: " if is_later else ""
                self.report([self._confirmed(each, verdict)], prefix, is_of_run=True)
            elif verdict and is_final:
                self.report([_doubted(each, may_last=True)], is_of_run=True)
            elif verdict:
                self._doubtful.append(each)

    def _confirmed(self, diagnosis: Diagnosis, finding: Finding) -> Diagnosis:
        if diagnosis.doubt is Doubt.RATE:
            self._of_rate = finding
            self._followed.add((Doubt.RATE.name, ""))
        return diagnosis._replace(finding=finding)

    def _step_of(self, update: int) -> int:
        """Estimate it for an update of long ago. Lightning may count several for a step."""
        if update in self._steps or not self._steps:
            return self._steps.get(update, update)
        (first, first_step), (latest, step) = self._first, next(iter(self._steps.items()))
        return first_step + round((update - first) * (step - first_step) / (latest - first or 1))

    def _name_step(self, update: int | None) -> None:
        if update is not None:
            self._run.steps[update] = self._step_of(update)

    def _with_step(self, finding: Finding) -> Finding:
        if finding.update is None or (step := self._step_of(finding.update)) == finding.update:
            return finding
        where = f"On the trainer's curves, update {finding.update} is step {step}"
        first, _, rest = finding.message.partition(". ")
        return dataclasses.replace(finding, message=f"{first}. {where}. {rest}")


def _doubted(diagnosis: Diagnosis, may_last: bool) -> Diagnosis:
    why = "This is a fault only if it lasts"
    if diagnosis.doubt is Doubt.ZERO_TERM and not may_last:
        why = "But this part of the loss has fallen to 0, as a margin does once it is satisfied"
    message = f"{diagnosis.finding.message}. {why}"
    finding = dataclasses.replace(diagnosis.finding, message=message, level=INFO)
    return diagnosis._replace(finding=finding)
