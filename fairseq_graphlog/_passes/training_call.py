"""The extra passes of `check`, on a call of the model that was seen in training.

A trainer adds two things: the roles of its batch's inputs, and any questions of its own. Unlike a
caller of `check_leaks`, the user has made no claim here, so a leak that may be intended is info.
"""

from __future__ import annotations

import contextlib
from typing import Callable, Iterable, List, NamedTuple, Sequence, Tuple

from torch import nn

from .._capture.binding import BoundCall
from .._capture.compat.optimizers import has_other_ranks
from .._checks.problems import culprit
from .._data.families import names
from .._data.findings import Coverage, Diagnosis, not_checked
from .._data.graph import Kind
from .._data.recording import Recording
from .._data.walk import downstream_of, upstream_of
from .._headroom import headroom
from .leaks.gates import Factors, closed_weights, opened
from .leaks.inputs import BatchSpec, swapped
from .leaks.reach import Trained, narrowed, unseen_weights
from .leaks.replay import Replay
from .leaks.scores import Flow, find_scores
from .leaks.search import BATCH, FUTURE, PADDING, SECONDARY, Leak, Report, find_leaks
from .sandbox import Inputs, ModelRaised, Runner

Outcome = Tuple[List[Diagnosis], List[Coverage]]  # the findings, and what was checked

ATTENTION = names("multi_head_attention_forward scaled_dot_product_attention")
_MASKLESS_OPS = ("conv1d", "conv2d", "conv_tbc", "group_norm")
_MAX_RETRIES = 3  # each costs a search, and adds at least four positions of padding


class Question(NamedTuple):
    """A trainer's own check of the call, which runs once the leaks are known."""

    subject: str
    ask: Callable[[Runner, BatchSpec, Sequence[Leak]], Outcome]


def check_training_call(
    model: nn.Module,
    call: BoundCall,
    find_roles: Callable[[Inputs], BatchSpec],
    *,
    scored: BoundCall | None = None,
    inputs: Inputs | None = None,
    trained: Trained | None = None,
    questions: Sequence[Question] = (),
) -> Outcome:
    """Look for leaks in a call of the model or of a part of it, then ask the questions.

    The search repeats `scored` instead, if the loss reads what that returns, and takes `inputs` for
    the call's own tensors. The `trained` weights that no pass shows are left open.
    """
    try:
        with headroom():
            runner = Runner(model, call)
            spec = find_roles(runner.inputs)
            batch = swapped(inputs or runner.inputs, spec.swaps)
            leaks, (findings, coverage) = _search(model, scored or call, spec, batch, trained or {})
            for question in questions:
                found, covered = question.ask(runner, spec, leaks)
                findings, coverage = [*findings, *found], [*coverage, *covered]
            return findings, coverage
    except ModelRaised as error:  # it trains, so the other checks stand
        return left_open(f"in eval mode the model raised {error}", questions)
    except Exception as fault:
        raise RuntimeError(
            f"the search for leaks failed through a fault of fairseq_graphlog's own: {fault!r}"
        ) from fault


def left_open(why: str, questions: Iterable[Question] = ()) -> Outcome:
    """Return the outcome where no pass can be made."""
    return [], [not_checked(what, why) for what in ("leaks", *(x.subject for x in questions))]


def _search(
    model: nn.Module, call: BoundCall, spec: BatchSpec, inputs: Inputs, trained: Trained
) -> tuple[list[Leak], Outcome]:
    """Find the scores and the gates in a first pass, and then the leaks, with the gates open."""
    replay, factors = Replay(model, call, spec), Factors()
    seen = replay.run(inputs, probe=factors.probe)
    flow = Flow(seen)
    scores, head = find_scores(seen, flow, inputs, spec) or ({}, ())
    results = [seen.edges[key][0] for key in scores.values() or seen.outputs if key in seen.edges]
    gates = closed_weights(flow, factors)
    unseen = unseen_weights(flow, factors, results, gates=gates, head=head, trained=trained)
    del seen  # its outputs may fill much of the device
    training = Replay(model, call, spec, is_training=True)
    replay.scores = training.scores = scores
    with opened(gates.values()):
        recording, leaks, coverage, _ = find_leaks(replay, spec, inputs=inputs)
        leaks = [_behind_front_end(leak, replay, spec) for leak in leaks]
        findings = [x.diagnosis(recording, _why_harmless(x, recording, spec)) for x in leaks]
        found = {leak.kind for leak in leaks if leak.reaches_main_output}
        for index, each in enumerate(coverage):
            if each.is_checked and each.what in {FUTURE, PADDING} - found:
                report = (
                    _future_in_training(training, spec, inputs) if each.what == FUTURE else None
                )
                if report is None:
                    sequences = [spec.causal] if each.what == FUTURE else spec.pad_values
                    place = _batch_norm_over_time(flow, results, list(sequences))
                else:
                    more, place = _leaks_of_training(report)
                    findings += more
                if place is not None:
                    coverage[index] = not_checked(
                        each.what, f"in training, {place} mixes positions"
                    )
    if gates:
        how = ", with the weights near zero scaled up"
        coverage = [x._replace(detail=x.detail + how) if x.is_checked else x for x in coverage]
    return leaks, (findings, narrowed(coverage, unseen))


def _future_in_training(training: Replay, spec: BatchSpec, inputs: Inputs) -> Report | None:
    """Repeat the trials for a future leak in training mode, if that can be done.

    They keep the batch's shape, so dropout drops the same elements in each.
    """
    if not has_other_ranks():  # or a norm might wait for them
        with contextlib.suppress(ModelRaised):
            report = find_leaks(training, spec, inputs=inputs, kinds=[FUTURE])
            return None if report.failures else report
    return None


def _leaks_of_training(report: Report) -> tuple[list[Diagnosis], str | None]:
    """Return a warning if attention looks ahead. Any other op may do so by design, and is named."""
    for leak in report.leaks:
        if leak.reaches_main_output and leak.place.op in ATTENTION:
            leak = leak._replace(description=f"in training mode, {leak.description}")
            return [leak.diagnosis(report.recording)], None
        if leak.reaches_main_output:
            return [], leak.place.text
    return [], None


def _batch_norm_over_time(
    flow: Flow, results: Iterable[int], inputs: Sequence[object]
) -> str | None:
    """Name a batch norm between these inputs and the results, if it is given several positions."""
    nodes = flow.nodes
    starts = (i for i, x in enumerate(nodes) if x.kind is Kind.INPUT and "/".join(x.path) in inputs)
    for index in sorted(downstream_of(flow.readers, starts) & upstream_of(nodes, results)):
        if nodes[index].op == "batch_norm" and len(nodes[index].shapes[0] or ()) > 2:
            return culprit(flow.recording, index).text
    return None


def _why_harmless(leak: Leak, recording: Recording, spec: BatchSpec) -> str | None:
    """Return why a leak may be intended, if so."""
    if not leak.reaches_main_output:
        return SECONDARY
    if _is_in_front_end(leak, spec):
        return "This op takes no mask, and speech models are usually trained that way"
    if leak.kind == FUTURE and (frames := _predicted_frames(leak, spec)):
        for name, shape in leak.shapes.items():
            if shape == frames and name not in leak.leaking:
                return f"`{name}` is causal, so this may be a postnet, which looks ahead by design"
    if leak.kind == BATCH and _reads_all_pairs(leak, recording):
        return "It reads scores of all pairs of examples, as a contrastive loss does"
    is_norm = leak.place.op == "batch_norm" or _keeps_statistics(leak, recording)
    return "Batch norm does so by design" if is_norm else None


def _keeps_statistics(leak: Leak, recording: Recording) -> bool:
    """Tell whether the leak's module writes a running mean, as a norm does that is told to train."""
    nodes = recording.nodes
    own = {i for i, x in enumerate(nodes) if (x.module or "") == leak.place.module}
    means = (i for i in own if nodes[i].op in ("mean", "var_mean"))
    updates = (nodes[i] for i in downstream_of(recording.readers, means, own.__contains__))
    return any(x.writes and [len(each or ()) for each in x.shapes] == [1] for x in updates)


def _is_in_front_end(leak: Leak, spec: BatchSpec) -> bool:
    """Tell whether padding enters a speech model by an op that takes no mask.

    That is the padding of frames or of a waveform, or any in a model that predicts frames.
    """
    are_frames = any(leak.inputs[name].is_floating_point() for name in leak.padded)
    is_speech = are_frames or _predicted_frames(leak, spec) is not None
    return leak.kind == PADDING and leak.place.op in _MASKLESS_OPS and is_speech


def _predicted_frames(leak: Leak, spec: BatchSpec) -> tuple[int, ...] | None:
    """Return the shape of the causal input, if it holds frames and not tokens."""
    causal = leak.inputs.get(spec.causal or "")
    return tuple(causal.shape) if causal is not None and causal.is_floating_point() else None


def _behind_front_end(leak: Leak, runner: Runner, spec: BatchSpec) -> Leak:
    """Return a leak that one in a speech model's front end hides, or else `leak` itself.

    A convolution reads only the first few padded positions, so it stops leaking once they exist.
    """
    leaks = [leak]
    for _ in range(_MAX_RETRIES):
        if leaks and _is_in_front_end(leaks[0], spec):
            leaks = find_leaks(runner, spec, inputs=leaks[0].inputs, kinds=[PADDING]).leaks
    hidden = (x for x in leaks if x.reaches_main_output and not _is_in_front_end(x, spec))
    return next(hidden, leak)


def _reads_all_pairs(leak: Leak, recording: Recording) -> bool:
    """Tell whether the leak's op reads a computed square matrix, with rows for each example."""
    if leak.node is None:
        return False
    nodes = recording.nodes
    sizes = {len(each) for each in leak.inputs.values() if each.dim() > 1 and len(each)}
    computed = [(index, slot) for index, slot in nodes[leak.node].inputs if nodes[index].inputs]
    shapes = [shape for index, slot in computed for shape in nodes[index].shapes[slot : slot + 1]]
    sides = [shape[0] for shape in shapes if shape and shape == (shape[0],) * 2]
    return any(side % size == 0 for side in sides for size in sizes)
