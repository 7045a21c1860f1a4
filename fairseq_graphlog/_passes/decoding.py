"""Checks that a decoder gives training's scores when it runs step by step, as in generation.

The model's `decoder` must take `incremental_state` and reorder it, as fairseq's do.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .._capture.binding import BoundCall
from .._checks.problems import diagnosis
from .._data.findings import Coverage, Diagnosis, checked, not_checked
from .._patching import replaced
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
_BEAM_STEPS = 12
_ORDER = (2, 0, 0)  # as in beam search, one beam ends and another is continued twice

# Is given the decoder, its `forward` with all other arguments bound, and the tokens.
_Decode = Callable[[Any, Callable[..., Tensor], Tensor], Tensor]


def check_decoding(runner: Runner, spec: BatchSpec, leaks: Sequence[Leak]) -> Outcome:
    """Check the cache, and if that is right, its reordering."""
    name = spec.causal
    if name is None:
        return [], [not_checked(DECODING, "no input is known to be causal")]
    if runner.inputs[name].dim() != 2 or runner.inputs[name].is_floating_point():
        return [], [not_checked(DECODING, "the decoder's input is not text", by_design=True)]
    if any(leak.kind != PADDING and leak.reaches_main_output for leak in leaks):
        why = "with that leak, no cache could give the scores of training"
        return [], [not_checked(DECODING, why)]
    sentences = _longest_sentences(runner.inputs, name, spec.pad_values.get(name))
    coverage: list[Coverage] = []
    for what, trial in ((DECODING, _try_cache), (_REORDERING, _try_reordering)):
        try:
            findings, done = trial(runner, sentences, name)
        except CannotCheck as reason:
            return [], [*coverage, not_checked(what, str(reason))]
        except ModelRaised as raised:
            is_ours = isinstance(raised.error, CannotCheck)
            why = str(raised.error) if is_ours else f"step by step, the decoder raised {raised}"
            return [], [*coverage, not_checked(what, why)]
        coverage += done
        if findings:
            later = [not_checked(_REORDERING, "the cache is wrong")] if what == DECODING else []
            return findings, [*coverage, *later]
    return [], coverage


def _try_cache(runner: Runner, inputs: Inputs, name: str) -> Outcome:
    steps = inputs[name].shape[1]
    if steps < 2:
        raise CannotCheck("no target has two tokens")

    def in_one_pass(decoder: Any, forward: Callable[..., Tensor], tokens: Tensor) -> Tensor:
        return forward(tokens)

    def step_by_step(decoder: Any, forward: Callable[..., Tensor], tokens: Tensor) -> Tensor:
        return _decode(forward, tokens, {}, range(steps))

    subjects = (Subject(_runner(runner, inputs, x)) for x in (in_one_pass, step_by_step))
    judgement = _judge(*subjects)
    findings = _findings(
        judgement,
        "the cache is wrong: step by step, the decoder's scores differ from training's",
        "Check what it keeps in incremental_state, and which positions and mask one step gets",
    )
    how = f"{steps} steps with the cache against training's one pass, {_limit(judgement)}"
    return findings, [checked(DECODING, how), *(x for x in judgement.coverage if x.is_open)]


def _try_reordering(runner: Runner, sentences: Inputs, name: str) -> Outcome:
    """Beams share one source, since attention over the encoder does not reorder its cache."""
    tokens = sentences[name][:, :_BEAM_STEPS]
    beams = torch.stack([_rolled(tokens[k % len(tokens)], k) for k in range(len(_ORDER))])
    inputs = {**with_examples(sentences, len(tokens), [0] * len(_ORDER)), name: beams}
    steps = beams.shape[1]
    half = (steps + 1) // 2
    if beams[list(_ORDER), :half].equal(beams[:, :half]):
        raise CannotCheck("the targets are too short or too alike to make beams of")
    is_early = threading.Event()

    def subject(reorders: bool) -> Subject:
        def decode(decoder: Any, forward: Callable[..., Tensor], tokens: Tensor) -> Tensor:
            state: dict[str, Any] = {}
            order = tokens.new_tensor(_ORDER)
            is_early.set()  # the two have other beams in these steps, so they are not compared
            try:
                _decode(forward, tokens if reorders else tokens[order], state, range(half))
            finally:
                is_early.clear()
            if reorders:
                decoder.reorder_incremental_state_scripting(state, order)
            return _decode(forward, tokens[order], state, range(half, steps))

        return Subject(_runner(runner, inputs, decode), is_early.is_set)

    judgement = _judge(subject(False), subject(True))
    findings = _findings(
        judgement,
        "the cache is right, but its reordering is wrong: after beams change places, "
        "the decoder's scores differ from those of the same beams left in place",
        "Select new_order from all that it caches, in reorder_incremental_state",
    )
    how = f"{len(_ORDER)} beams of one sentence, {_limit(judgement)}"
    return findings, [checked(_REORDERING, how)]


def _decode(forward: Callable[..., Tensor], tokens: Tensor, state: Any, steps: range) -> Tensor:
    scores = [forward(tokens[:, : i + 1], incremental_state=state)[:, -1] for i in steps]
    return torch.stack(scores, 1)


def _longest_sentences(inputs: Inputs, name: str, pad: float | None) -> Inputs:
    """Pick a few examples. Generation meets no padding, so the longest's tokens replace it."""
    tokens = inputs[name]
    is_real = torch.ones_like(tokens, dtype=torch.bool) if pad is None else tokens != pad
    longest = is_real.sum(1).sort(descending=True, stable=True)[1][:_SENTENCES].tolist()
    filled = torch.where(is_real, tokens, tokens[longest[0]])[:, is_real[longest[0]]]
    rows = sorted({0, *longest})  # a recurrent encoder needs the longest source, and it first
    return with_examples({**inputs, name: filled[:, :_STEPS]}, len(tokens), rows)


def _rolled(tokens: Tensor, shift: int) -> Tensor:
    return torch.cat([tokens[:1], tokens[1:].roll(shift)])


def _runner(runner: Runner, inputs: Inputs, decode: _Decode) -> Runner:
    call, _ = runner.call_with(inputs)
    return Runner(runner.model, _DecoderCall(call.model, call.args, call.kwargs, decode))


class _Scores(BaseException):
    """Ends the model's call once the decoder has given its scores."""


@dataclasses.dataclass(frozen=True)
class _DecoderCall(BoundCall):
    """Calls the model up to its decoder, and returns what `decode` makes of that."""

    decode: _Decode

    def __call__(self) -> Tensor:
        decoder: Any = self.model.decoder
        intercept = functools.partial(self._intercept, decoder.forward)
        try:
            with replaced(decoder, "forward", intercept):
                super().__call__()
        except _Scores as scores:
            return scores.args[0]  # type: ignore[no-any-return]
        raise CannotCheck("the model does not call its decoder as a whole")

    def _intercept(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        tokens, *rest = args or [kwargs.pop("prev_output_tokens")]
        given = (x for x in (*rest, *kwargs.values()) if isinstance(x, Tensor))
        if any(each.shape[:2] == tokens.shape for each in given):
            raise CannotCheck("the decoder takes another input for each position")

        def forward(tokens: Tensor, **more: Any) -> Tensor:
            result = original(tokens, *rest, **{**kwargs, **more})
            return result if isinstance(result, Tensor) else result[0]

        raise _Scores(self.decode(self.model.decoder, forward, tokens))


def _judge(reference: Subject, candidate: Subject) -> Judgement:
    comparison = Comparison(reference, candidate, None)
    if comparison.has_other_shape:
        raise CannotCheck("the decoder does not give one row of scores for each position")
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
