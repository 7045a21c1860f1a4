"""Checks that the calls of generation give training's scores, step by step and across beams.

Scores are log-probabilities, from the model's `get_normalized_probs`, as in fairseq.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from typing import Any, Callable, Mapping, Protocol, Sequence

import torch
from torch import Tensor, nn

from .._capture.binding import BoundCall
from .._checks.problems import diagnosis
from .._data.findings import Coverage, Diagnosis, checked, not_checked
from .._data.messages import one_line
from .compare.comparison import Comparison
from .compare.explanation import by
from .compare.judgement import Judgement, find_randomness, judge
from .compare.samples import Subject
from .leaks.inputs import BatchSpec, with_examples
from .leaks.search import PADDING, Leak
from .sandbox import CannotCheck, Inputs, ModelRaised, Runner
from .training_call import Outcome

KIND = "decoding differs"
DECODING = "decoding"
_REORDERING = "the reordering of beams"
# Each step is a recorded call, so only this much of the batch is decoded.
_SENTENCES = 4
_STEPS = 64
_BEAM_STEPS = 8
_BEAMS = 3
_ORDER = (2, 0, 0)  # as in beam search, one beam ends and another is continued twice
_NET_INPUT = "net_input of generation"  # a keyword that no model has


class Beams(Protocol):
    """One batch in generation, with its encoder's output and the decoder's state."""

    def step(self, tokens: Tensor) -> Tensor:
        """Return the scores of the token that follows these."""

    def expand(self, order: Tensor) -> None:
        """Select rows before the first step."""

    def reorder(self, order: Tensor) -> None:
        """Select rows between two steps."""


Begin = Callable[[nn.Module, Mapping[str, Any]], Beams]  # encodes a `net_input` with a model


@dataclasses.dataclass(frozen=True)
class Decoding:
    """Training's call of a model, and how the same model generates."""

    runner: Runner  # from `with_net_input`
    causal: str
    begin: Begin

    def subject(
        self,
        inputs: Inputs,
        decode: Callable[[Callable[[], Beams], Tensor], Tensor] | None,
        is_ignored: Callable[[], bool] = lambda: False,
    ) -> Subject:
        """`decode` gets what begins generation, and the tokens. None is training's one pass."""
        call, _ = self.runner.call_with(inputs)
        scoring = _Scoring(call.model, call.args, call.kwargs, self.causal, self.begin, decode)
        return Subject(Runner(self.runner.model, scoring), is_ignored)


def with_net_input(runner: Runner, net_input: Mapping[str, Any]) -> Runner:
    """Add what generation is given to training's call, so that both get the same examples."""
    call = runner.call
    given = {**dict(zip(call.positional_names(), call.args)), **call.kwargs}
    shared = {key: given.get(key, value) for key, value in net_input.items()}
    return Runner(
        runner.model, BoundCall(call.model, call.args, {**call.kwargs, _NET_INPUT: shared})
    )


def check_decoding(
    decoding: Decoding,
    spec: BatchSpec,
    leaks: Sequence[Leak],
    on_error: Callable[[str, Exception], Outcome],
) -> Outcome:
    """Check the cache, and if that is right, its reordering. `on_error` judges what they raise."""
    if any(leak.kind != PADDING and leak.reaches_main_output for leak in leaks):
        why = "with that leak, no cache could give the scores of training"
        return [], [not_checked(DECODING, why)]
    sentences = _longest_sentences(decoding, spec.pad_values.get(decoding.causal))
    coverage: list[Coverage] = []
    for what, trial in ((DECODING, _try_cache), (_REORDERING, _try_reordering)):
        try:
            findings, done = trial(decoding, sentences)
        except CannotCheck as reason:
            return [], [*coverage, not_checked(what, str(reason))]
        except ModelRaised as raised:
            if isinstance(raised.error, CannotCheck):
                return [], [*coverage, not_checked(what, str(raised.error))]
            findings, done = on_error(what, raised.error)
            return findings, [*coverage, *done]
        coverage += done
        if findings:
            later = [not_checked(_REORDERING, "the cache is wrong")] if what == DECODING else []
            return findings, [*coverage, *later]
    return [], coverage


def _try_cache(decoding: Decoding, inputs: Inputs) -> Outcome:
    steps = inputs[decoding.causal].shape[1]
    if steps < 2:
        raise CannotCheck("no target has two tokens")

    def step_by_step(begin: Callable[[], Beams], tokens: Tensor) -> Tensor:
        return _decode(begin(), tokens, range(steps))

    judgement = _judge(decoding.subject(inputs, None), decoding.subject(inputs, step_by_step))
    findings = _findings(
        judgement,
        "the cache is wrong: step by step, the decoder's scores differ from training's",
        "Check what it keeps in incremental_state, and which positions and mask one step gets",
    )
    how = f"{steps} steps of generation against training's one pass, {_limit(judgement)}"
    return findings, [checked(DECODING, how), *(x for x in judgement.coverage if x.is_open)]


def _try_reordering(decoding: Decoding, sentences: Inputs) -> Outcome:
    judgement = _judge_reordering(decoding, sentences, kept=2)
    if judgement.explanation is None:  # or this would only raise, and name no op
        judgement = _judge_reordering(decoding, sentences, kept=1)
    findings = _findings(
        judgement,
        "the cache is right, but its reordering is wrong: after beams change places, "
        "the decoder's scores differ from those of the same beams left in place",
        "Select new_order from all that reorder_incremental_state and reorder_encoder_out get",
    )
    return findings, [checked(_REORDERING, f"{_BEAMS} beams of 2 sentences, {_limit(judgement)}")]


def _judge_reordering(decoding: Decoding, sentences: Inputs, kept: int) -> Judgement:
    """Give two sentences beams, and let those of the first `kept` go on in another order.

    Beams never leave their sentence, since attention over the encoder does not reorder its cache.
    """
    name, count = decoding.causal, len(sentences[decoding.causal])
    tokens, rows = sentences[name][:, :_BEAM_STEPS], [0, count - 1]
    beams = torch.stack([_rolled(tokens[k % count], k) for k in range(2 * _BEAMS)])
    order = [k * _BEAMS + each for k in range(kept) for each in _ORDER]
    steps = beams.shape[1]
    half = (steps + 1) // 2
    if beams[order, :half].equal(beams[: len(order), :half]):
        raise CannotCheck("the targets are too short or too alike to make beams of")
    is_early = threading.Event()  # the two have other beams until then, so they are not compared

    def decode(reorders: bool, begin: Callable[[], Beams], tokens: Tensor) -> Tensor:
        is_early.set()
        state = begin()
        if reorders:
            state.expand(tokens.new_tensor([0] * _BEAMS + [1] * _BEAMS))
        _decode(state, tokens, range(half))
        if reorders:
            state.reorder(tokens.new_tensor(order))
            tokens = tokens[order]
        is_early.clear()
        return _decode(state, tokens, range(half, steps))

    def subject(rows: list[int], tokens: Tensor, reorders: bool) -> Subject:
        inputs = {**with_examples(sentences, count, rows), name: tokens}
        return decoding.subject(inputs, functools.partial(decode, reorders), is_early.is_set)

    in_place = subject([rows[each // _BEAMS] for each in order], beams[order], False)
    return _judge(in_place, subject(rows, beams, True))


def _decode(beams: Beams, tokens: Tensor, steps: range) -> Tensor:
    return torch.stack([beams.step(tokens[:, : i + 1]) for i in steps], 1)


def _longest_sentences(decoding: Decoding, pad: float | None) -> Inputs:
    """Pick a few examples. Generation meets no padding, so the longest's tokens replace it."""
    inputs, name = decoding.runner.inputs, decoding.causal
    tokens = inputs[name]
    is_real = torch.ones_like(tokens, dtype=torch.bool) if pad is None else tokens != pad
    longest = is_real.sum(1).sort(descending=True, stable=True)[1][:_SENTENCES].tolist()
    filled = torch.where(is_real, tokens, tokens[longest[0]])[:, is_real[longest[0]]]
    rows = sorted({0, *longest})  # a recurrent encoder needs the longest source, and it first
    return with_examples({**inputs, name: filled[:, :_STEPS]}, len(tokens), rows)


def _rolled(tokens: Tensor, shift: int) -> Tensor:
    return torch.cat([tokens[:1], tokens[1:].roll(shift)])


@dataclasses.dataclass(frozen=True)
class _Scoring(BoundCall):
    """Returns the scores of each position, by `decode` or else by the call itself."""

    causal: str
    begin: Begin
    decode: Callable[[Callable[[], Beams], Tensor], Tensor] | None

    def __call__(self) -> Tensor:
        kwargs = dict(self.kwargs)
        net_input = kwargs.pop(_NET_INPUT)
        tokens = next(x for path, x in self.named_inputs() if "/".join(path) == self.causal)
        if self.decode is not None:
            return self.decode(lambda: self.begin(self.model, net_input), tokens)
        model: Any = self.model
        try:
            output = model(*self.args, **kwargs)
            while isinstance(output[0], (tuple, list)):  # the decoder's output, among others
                output = output[0]
            scores: Tensor = model.get_normalized_probs(output, log_probs=True, sample=None)
        except Exception as error:
            raise CannotCheck(f"training's call gives no scores: {one_line(error)}") from error
        if scores.dim() != 3 or scores.shape[:2] != tokens.shape:
            raise CannotCheck("training does not give one row of scores for each position")
        return scores


def _judge(reference: Subject, candidate: Subject) -> Judgement:
    comparison = Comparison(reference, candidate, None)
    if comparison.has_other_shape:
        raise CannotCheck("generation scores other classes than training")
    if not (comparison.compared or comparison.differs):
        raise CannotCheck("the decoder's scores are all NaN or masked")
    if comparison.differs and find_randomness(comparison):
        raise CannotCheck("the decoder is random even in eval mode")
    return judge(comparison)


def _limit(judgement: Judgement) -> str:
    return f"to within {judgement.given.tolerance:g}"


def _findings(judgement: Judgement, problem: str, advice: str) -> list[Diagnosis]:
    found = judgement.explanation
    if found is None or judgement.is_rounding:
        return []
    where = f", first at {found.place.text}" if found.op is not None else ""
    message = f"{problem} {by(judgement.decisive.size)} (relative RMS){where}. {advice}"
    return [diagnosis(judgement.decisive.recording, KIND, found.place, message=message)]
