"""Runs the trials of each kind of leak, finds the op at which a leak begins, and reports it."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple

from torch import Tensor, nn

from ..._capture.binding import BoundCall
from ..._checks.problems import Culprit, culprit, diagnosis
from ..._data.findings import INFO, WARNING, Coverage, Diagnosis, checked, not_checked
from ..._data.graph import Edge, GraphData, Kind
from ..._data.recording import Recording, Role
from ..._log import logger
from ..._session import graph_of
from ..numerics import changed_upstream, same_ops, sample_of
from ..sandbox import CannotCheck, Inputs, Key, Runner
from .baseline import Baseline, Trial, least_difference
from .inputs import BatchSpec, parse_spec
from .trials import batch_trials, future_trials, padding_trials

BATCH, FUTURE, PADDING = "batch leak", "future leak", "padding leak"
SECONDARY = "The model's main output does not leak, so this may be intended"

# Elements that are kept of one tensor, and of a whole pass, for which that is 64 MB in float32.
_MAX_SAMPLE = 8192
_MIN_SAMPLE = 16
_BUDGET = 1 << 24


class _Kind(NamedTuple):
    """One kind of leak: its trials, and the two halves of its message."""

    trials: Callable[[Baseline], Iterator[Trial]]
    problem: str
    advice: str


_KINDS = {
    BATCH: _Kind(
        batch_trials,
        "one example's result depends on the others in the batch",
        "Check which axis it treats as the batch: batch_first, dim=, or a view used as a transpose",
    ),
    FUTURE: _Kind(
        future_trials,
        "a position's result depends on later positions of {}",
        "Mask later positions, pad convolutions on the left only, and take no statistic over time",
    ),
    PADDING: _Kind(
        padding_trials,
        "the result depends on how much padding {} has",
        "Keep padded positions out of attention, convolutions, pooling and the count of positions",
    ),
}


class Leak(NamedTuple):
    """One leak, and the op at which it begins."""

    kind: str
    place: Culprit
    node: int | None  # in the report's recording
    description: str
    shapes: dict[str, tuple[int, ...]]  # of the outputs that were compared, the main one first
    leaking: list[str]
    change: float  # of the first of those, as a share of its largest value
    reaches_main_output: bool
    is_returned: bool  # or else it shows in what the model's own loss reads
    inputs: Inputs  # the changed batch that showed it
    padded: list[str]  # the inputs that are longer in it

    def diagnosis(self, recording: Recording, why_harmless: str | None = None) -> Diagnosis:
        """Return a warning with advice, or, given `why_harmless`, info that says so instead."""
        if self.kind == PADDING and not self.reaches_main_output:
            why_harmless = f"{SECONDARY}, as in a recurrent state or a cache"
        message = f"{self.description}. {why_harmless or _KINDS[self.kind].advice}"
        causes = () if self.node is None else (self.node,)
        level = INFO if why_harmless else WARNING
        return diagnosis(
            recording, self.kind, self.place, message=message, causes=causes, level=level
        )


class Report(NamedTuple):
    """What the passes showed."""

    recording: Recording  # of the unchanged batch
    leaks: list[Leak]
    coverage: list[Coverage]
    failures: list[Coverage]  # the kinds that were asked for, but could not be checked


def check_call(model: nn.Module, call: BoundCall, *, causal: Any, pad_values: Any) -> GraphData:
    """Do the work of `check_leaks`, given its arguments."""
    # One tensor may serve as both tokens and labels, which have different pad values.
    padded = [key for key in call.kwargs if isinstance(pad_values, Mapping) and key in pad_values]
    aliases = {key: x.detach() for key in padded if isinstance(x := call.kwargs[key], Tensor)}
    runner = Runner(model, BoundCall(call.model, call.args, {**call.kwargs, **aliases}))
    report = find_leaks(runner, parse_spec(runner.inputs, causal, pad_values))
    for failure in report.failures:
        logger.warning("%s", failure.line)
    leaks = [leak.diagnosis(report.recording) for leak in report.leaks]
    return graph_of(report.recording, leaks, report.coverage)


def find_leaks(
    runner: Runner, spec: BatchSpec, *, inputs: Inputs | None = None, kinds: Iterable[str] = _KINDS
) -> Report:
    """Run the trials of each kind. Raises `ModelRaised` if the unchanged batch fails."""
    base = Baseline(runner, inputs or runner.inputs, spec)
    report = Report(base.original.recording, leaks=[], coverage=[], failures=[])
    recording, leaks, coverage, failures = report
    subjects = {
        BATCH: "the batch",
        FUTURE: spec.causal and f"`{spec.causal}`",
        PADDING: " or ".join(f"`{name}`" for name in spec.pad_values),
    }
    for kind in kinds:
        if not (subject := subjects[kind]):
            wanted = "causal" if kind == FUTURE else "padded"
            coverage.append(not_checked(kind, f"no input is known to be {wanted}"))
            continue
        trials = []
        try:
            for trial in _compared_trials(base, kind):
                trials.append(trial)
            limit = _percent(max(trial.tolerance for trial in trials))
            coverage.append(checked(kind, f"by changing {subject} in eval mode, to within {limit}"))
        except CannotCheck as reason:
            coverage.append(not_checked(kind, str(reason)))
            failures.append(coverage[-1])
        if leaking := [trial for trial in trials if trial.leaking]:
            worst = max(leaking, key=lambda trial: trial.reaches_main_output)
            leaks.append(_describe(worst, kind, subject, recording=recording))
    if any(node.op == "batch_norm" for node in recording.nodes):
        why = "in training it mixes examples and positions, by design"
        coverage.append(not_checked("what batch norm lets through", why, by_design=True))
    return report


def _compared_trials(base: Baseline, kind: str) -> Iterator[Trial]:
    """Yield trials until one leaks into the main output.

    If none does, and they do not show that it is free of this leak either, raise `CannotCheck`.
    """
    if not base.original.outputs:
        raise CannotCheck("the model returned no tensor with values")
    was_compared = has_effect = False
    for trial in _KINDS[kind].trials(base):
        yield trial
        if trial.reaches_main_output:
            return
        was_compared |= bool(trial.changes)
        has_effect |= trial.has_effect
    if not was_compared:
        unit = "position" if kind == FUTURE else "example"
        raise CannotCheck(f"no result could be compared {unit} by {unit}")
    if not has_effect:
        raise CannotCheck("the result did not respond to the change at all")
    if not next(iter(base.original.outputs.values())).isfinite().any():
        raise CannotCheck("the result is not finite")


def _describe(trial: Trial, kind: str, subject: str, *, recording: Recording) -> Leak:
    """Find where a trial's leak begins, and put it into words."""
    base, original = trial.baseline, trial.baseline.original
    place, node, where = Culprit(""), None, "in a call too long to record whole"
    if (index := _first_leaking_op(trial)) is not None:
        place = culprit(original.recording, index)
        where = f"first through {place.text}"
        # The trial may have started from a doubled or truncated batch, with another recording.
        node = same_ops(original.recording.nodes, recording.nodes).get(index)
    padded = [x for x in base.spec.pad_values if trial.inputs[x].shape != base.inputs[x].shape]
    if kind == PADDING:
        subject = " or ".join(f"`{name}`" for name in padded)
    change = trial.changes[trial.leaking[0]]
    amount = f"by {_percent(change)}" if math.isfinite(change) else "to or from NaN or infinity"
    is_returned = trial.leaking[0] in original.paths
    output = f"`{trial.leaking[0]}`" if len(original.paths) > 1 else "the output"
    output = output if is_returned else "what the loss reads"
    description = f"{_KINDS[kind].problem.format(subject)} ({output} changed {amount}), {where}"
    shapes = {name: original.shapes[name] for name in original.outputs if name in trial.changes}
    return Leak(
        kind,
        place,
        node,
        description=description,
        shapes=shapes,
        leaking=trial.leaking,
        change=change,
        reaches_main_output=trial.reaches_main_output,
        is_returned=is_returned,
        inputs=trial.inputs,
        padded=padded,
    )


def _percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"


def _first_leaking_op(trial: Trial) -> int | None:
    """Return the earliest op whose change reaches the output, or None if the recording is cut.

    It compares a sample of every op's results in two more passes.
    """
    original = trial.baseline.original
    if original.recording.cut_short_at is not None:
        return None
    nodes = original.recording.nodes
    before, after = _samples(trial, trial.baseline.inputs), _samples(trial, trial.inputs)
    is_unchanged = {
        original.edges[key]: change <= trial.tolerance
        for key, views in before.items()
        if (change := least_difference(views, after.get(key, ()))) is not None
    }

    def may_leak(edge: Edge) -> bool:
        node = nodes[edge[0]]
        is_computed = node.kind is Kind.OP and node.role is not Role.UNINITIALISED
        return is_computed and not is_unchanged.get(edge)

    output = original.edges[trial.leaking[0]]
    reached = changed_upstream(nodes, [output], may_leak)
    changed = reached & is_unchanged.keys()
    # Prefer tensors with a batch axis: a table of relative positions may change with the length.
    batched = {edge for key, edge in original.edges.items() if trial.region.batch_axes.get(key)}
    return min(changed & batched or changed, default=output)[0]


def _samples(trial: Trial, inputs: Inputs) -> dict[Key, list[Tensor]]:
    """Run a pass, and return a sample of the trial's region in each op's results."""
    share = _BUDGET // len(trial.baseline.original.shapes)
    count = max(_MIN_SAMPLE, min(_MAX_SAMPLE, share))
    samples = {}

    def keep_sample(key: Key, tensor: Tensor) -> None:
        samples[key] = [sample_of(view, count) for view in trial.region.views(key, tensor)]

    trial.baseline.runner.run(inputs, hook=keep_sample)
    return samples
