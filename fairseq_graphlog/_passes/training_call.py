"""The extra passes of `check`, on a call of the model that was seen in training.

A trainer adds two things: the roles of its batch's inputs, and any questions of its own. Unlike a
caller of `check_leaks`, the user has made no claim here, so a leak that may be intended is info.
"""

from __future__ import annotations

from typing import Callable, Iterable, List, NamedTuple, Sequence, Tuple

from torch import nn

from .._capture.binding import BoundCall
from .._data.findings import Coverage, Diagnosis, not_checked
from .._headroom import headroom
from .leaks.gates import Factors, closed_weights, opened
from .leaks.inputs import BatchSpec, swapped
from .leaks.intended import behind_front_end, why_harmless
from .leaks.modes import batch_norm_over_time, future_in_training
from .leaks.reach import Trained, narrowed, unseen_weights
from .leaks.replay import Replay
from .leaks.scores import Flow, find_scores
from .leaks.search import FUTURE, PADDING, Leak, find_leaks
from .sandbox import Inputs, ModelRaised, Runner

Outcome = Tuple[List[Diagnosis], List[Coverage]]  # the findings, and what was checked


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
    flow = Flow(seen.recording)
    scores, head = find_scores(seen, flow, inputs, spec) or ({}, ())
    results = [seen.edges[key][0] for key in scores.values() or seen.outputs if key in seen.edges]
    gates = closed_weights(flow, factors)
    unseen = unseen_weights(flow, factors, results, gates=gates, head=head, trained=trained)
    del seen  # its outputs may fill much of the device
    training = Replay(model, call, spec, is_training=True)
    replay.scores = training.scores = scores
    with opened(gates.values()):
        recording, leaks, coverage, _ = find_leaks(replay, spec, inputs=inputs)
        leaks = [behind_front_end(leak, replay, spec) for leak in leaks]
        findings = [x.diagnosis(recording, why_harmless(x, recording, spec, model)) for x in leaks]
        passed = {x.what for x in coverage if x.is_checked}
        passed -= {leak.kind for leak in leaks if leak.reaches_main_output}
        mixing = {PADDING: batch_norm_over_time(flow, spec.pad_values, results)}
        found = future_in_training(training, spec, inputs) if FUTURE in passed else None
    if isinstance(found, Diagnosis):
        findings.append(found)
    else:
        mixing[FUTURE] = found or batch_norm_over_time(flow, [spec.causal], results)
    for index, each in enumerate(coverage):
        if each.what in passed and (place := mixing.get(each.what)):
            coverage[index] = not_checked(each.what, f"in training, {place} mixes positions")
    if gates:
        how = ", with the weights near zero scaled up"
        coverage = [x._replace(detail=x.detail + how) if x.is_checked else x for x in coverage]
    return leaks, (findings, narrowed(coverage, unseen))
