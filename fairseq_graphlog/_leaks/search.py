"""Looks for each kind of leak, and says what it found and what it could not look for."""

from __future__ import annotations

import math
from typing import Callable, Iterable, Iterator, NamedTuple

from .._checks.wording import Culprit, culprit, diagnosis, shortened
from .._data.findings import INFO, WARNING, Diagnosis
from .._data.recording import Recording
from . import batch, future, padding
from .claims import Claims
from .origin import first_op
from .passes import Inputs, Runner
from .study import CannotCheck, Study, Trial

BATCH, FUTURE, PADDING = "batch leak", "future leak", "padding leak"


class _Kind(NamedTuple):
    """How one kind of leak is tried, and worded."""

    trials: Callable[[Study], Iterator[Trial]]
    fault: str
    mend: str


_KINDS = {
    BATCH: _Kind(
        batch.trials,
        "one example's result depends on the others in the batch",
        "Check which axis it takes for the batch: batch_first, dim=, or a view for a transpose",
    ),
    FUTURE: _Kind(
        future.trials,
        "a position's result depends on later positions of {}",
        "Mask those, pad a convolution on the left only, and take no statistic over time",
    ),
    PADDING: _Kind(
        padding.trials,
        "the result depends on how much padding {} has",
        "Keep padded positions out of attention, convolutions, pooling and the count of positions",
    ),
}


class Leak(NamedTuple):
    """One leak, and where it begins."""

    kind: str
    place: Culprit
    node: int | None  # in the report's recording
    fault: str  # what and where
    results: dict[str, tuple[int, ...]]  # the shapes of all that were compared
    leaking: list[str]
    inputs: Inputs  # the changed batch that showed it

    def diagnosis(self, recording: Recording, excuse: str | None = None) -> Diagnosis:
        """An excuse takes the place of the mend, and makes the finding mere information."""
        message = f"{self.fault}. {excuse or _KINDS[self.kind].mend}"
        causes = () if self.node is None else (self.node,)
        level = INFO if excuse else WARNING
        return diagnosis(recording, self.kind, self.place, message, causes=causes, level=level)


class Coverage(NamedTuple):
    """Whether one kind was looked for."""

    kind: str
    detail: str
    is_checked: bool = False
    has_failed: bool = False  # it was asked for

    @property
    def text(self) -> str:
        return f"{'Checked' if self.is_checked else 'Not checked'}: {self.kind} ({self.detail})."


class Report(NamedTuple):
    """What the passes showed."""

    recording: Recording  # of the batch as it was given
    leaks: list[Leak]
    coverage: list[Coverage]


def find_leaks(
    runner: Runner, claims: Claims, inputs: Inputs | None = None, kinds: Iterable[str] = _KINDS
) -> Report:
    """Raises `ModelRaised` if the model raises on the batch as it was given."""
    study = Study(runner, inputs or runner.inputs, claims)
    report = Report(study.base.recording, [], [])
    subjects = {
        BATCH: "the batch",
        FUTURE: claims.causal and f"`{claims.causal}`",
        PADDING: " or ".join(f"`{name}`" for name in claims.fills),
    }
    for kind in kinds:
        if not (subject := subjects[kind]):
            wanted = "causal" if kind == FUTURE else "padded"
            report.coverage.append(Coverage(kind, f"no input is known to be {wanted}"))
            continue
        try:
            trial = _telling_trial(study, kind)
        except CannotCheck as reason:
            report.coverage.append(Coverage(kind, str(reason), has_failed=True))
            continue
        detail = f"by changing {subject} in eval mode, to within {_percent(trial.tolerance)}"
        report.coverage.append(Coverage(kind, detail, is_checked=True))
        if trial.states:
            names = shortened([f"`{name}`" for name in trial.states], limit=2)
            why = "a recurrent state or cache follows the padding, by design"
            report.coverage.append(Coverage(f"what padding does to {names}", why))
        if trial.leaking:
            report.leaks.append(_leak(study, kind, subject, trial))
    if any(node.op == "batch_norm" for node in report.recording.nodes):
        why = "in training it mixes examples and positions, by design"
        report.coverage.append(Coverage("what batch norm lets through", why))
    return report


def _telling_trial(study: Study, kind: str) -> Trial:
    """Return a trial that leaks, into the main result if any does, or else one that could have."""
    if not study.base.results:
        raise CannotCheck("the model returned no tensor with values")
    compared, has_effect = [], False
    try:
        for trial in _KINDS[kind].trials(study):
            if trial.leaking and trial.leaking[0] == next(iter(trial.moved)):
                return trial
            compared += [trial] * bool(trial.moved)
            has_effect |= trial.has_effect
    except CannotCheck:
        if not any(trial.leaking for trial in compared):
            raise
    if not compared:
        unit = "position" if kind == FUTURE else "example"
        raise CannotCheck(f"no result could be compared {unit} by {unit}")
    if not has_effect:
        raise CannotCheck("the result did not respond to the change at all")
    if not next(iter(study.base.results.values())).isfinite().any():
        raise CannotCheck("the result is not finite")
    states = tuple(dict.fromkeys(name for trial in compared for name in trial.states))
    return max(compared, key=lambda x: (bool(x.leaking), x.tolerance))._replace(states=states)


def _leak(study: Study, kind: str, subject: str, trial: Trial) -> Leak:
    base, edge = trial.study.base, first_op(trial)
    place = culprit(base.recording, edge[0], in_backward=False) if edge else Culprit("")
    same = (study.base.edges.get(key) for key, each in base.edges.items() if each == edge)
    node = next((each[0] for each in same if each is not None), None)
    if kind == PADDING:
        before = trial.study.inputs
        longer = (x for x in study.claims.fills if trial.inputs[x].shape != before[x].shape)
        subject = " or ".join(f"`{name}`" for name in longer)
    size = trial.moved[trial.leaking[0]]
    amount = f"by {_percent(size)}" if math.isfinite(size) else "to or from NaN or infinity"
    which = f"its part `{trial.leaking[0]}`" if len(base.results) > 1 else "it"
    where = f"first through {place.text}" if edge else "in a call too long to record whole"
    fault = f"{_KINDS[kind].fault.format(subject)} ({which} moved {amount}), {where}"
    results = {name: base.shapes[name] for name in base.results if name in trial.moved}
    return Leak(kind, place, node, fault, results, trial.leaking, trial.inputs)


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
