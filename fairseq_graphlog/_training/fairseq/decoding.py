"""Tries a fairseq model's generation for `check`, with the generator of its task."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from typing import Any, Mapping, Sequence

from fairseq.models import (
    BaseFairseqModel,
    FairseqDecoder,
    FairseqEncoder,
    FairseqIncrementalDecoder,
)
from fairseq.sequence_generator import EnsembleModel
from torch import Tensor, nn

from ..._capture.containers import find_tensors, walk
from ..._data.findings import INFO, WARNING, checked, not_checked
from ..._data.messages import is_out_of_memory, one_line
from ..._passes.decoding import DECODING, Decoding, check_decoding, with_net_input
from ..._passes.leaks.inputs import BatchSpec
from ..._passes.leaks.search import Leak
from ..._passes.sandbox import Runner
from ..._passes.training_call import Outcome, Question
from ..._patching import wrap
from . import compat
from .errors import error_finding, frames_of, receivers

_SEARCH = "beam search"
_BEAMS, _TOKENS = 3, 4


def decoding_question(trainer: Any, sample: Any) -> Question:
    """Ask it last: a generator may change the model for good."""
    return Question(DECODING, functools.partial(_check, trainer, sample))


def _check(
    trainer: Any, sample: Any, runner: Runner, spec: BatchSpec, leaks: Sequence[Leak]
) -> Outcome:
    model, name = runner.call.model, spec.causal
    # A language model without a cache may be meant only for scoring.
    kind = FairseqDecoder if hasattr(model, "encoder") else FairseqIncrementalDecoder
    if not isinstance(getattr(model, "decoder", None), kind):
        return [], [not_checked(DECODING, "the model has no incremental decoder", by_design=True)]
    if name is None:
        return [], [not_checked(DECODING, "no input is known to be causal")]
    if runner.inputs[name].dim() != 2 or runner.inputs[name].is_floating_point():
        return [], [not_checked(DECODING, "the decoder's input is not text", by_design=True)]
    tokens = runner.inputs[name]
    if not _scores_each_position(runner, tokens):
        why = "training does not score the token at each position"
        return [], [not_checked(DECODING, why, by_design=True)]
    # A multilingual task's sample has a batch for each language.
    prepared = compat.prepared_batch(trainer._prepare_sample(sample))
    parts = (x for _, _, x, _ in walk(prepared) if isinstance(x, Mapping))
    batch = next((x for x in parts if isinstance(x.get("net_input"), Mapping)), None)
    if batch is None:
        return [], [not_checked(DECODING, "the batch has no `net_input` for a generator")]
    generation = _Generation(trainer, model)
    decoding = Decoding(with_net_input(runner, batch["net_input"]), name, generation.begin)
    findings, coverage = check_decoding(decoding, spec, leaks, generation.judge_error)
    found, searched = generation.search(batch, tokens)
    if generation.has_other_calls:
        why = "the task's generator calls the model in its own way"
        findings, coverage = [], [not_checked(DECODING, why)]
    return [*found, *findings], [*coverage, *searched]


def _scores_each_position(runner: Runner, tokens: Tensor) -> bool:
    """A classifier on top of a decoder does not, and is not meant to generate."""
    outputs = runner.run(runner.inputs).outputs.values()
    return any(x.shape[:2] == tokens.shape for x in itertools.islice(outputs, 1))


class _Generation:
    """The task's generator for one model. Its ensemble makes all the calls of that model."""

    def __init__(self, trainer: Any, model: Any) -> None:
        self._task, self._cfg = trainer.task, compat.config_of(trainer)
        self._root, self._model = trainer.get_model(), model
        self.has_other_calls = False  # than `_Beams` makes
        self._ensemble: Any = None
        with contextlib.suppress(Exception):  # it may need settings, such as a target language
            ensemble = getattr(self._generator(beams=1), "model", None)
            self.has_other_calls = not hasattr(ensemble, "reorder_incremental_state")
            self._ensemble = None if self.has_other_calls else type(ensemble)
        home = getattr(getattr(model, "forward_decoder", None), "__module__", None)
        has_own_step = home not in (None, BaseFairseqModel.__module__)
        # fairseq's ensemble never calls that method, so the project generates by other means.
        self._is_bypassed = has_own_step and self._ensemble is EnsembleModel
        self._calls = _OwnStep if has_own_step else EnsembleModel
        if self._ensemble not in (None, EnsembleModel):
            self._calls = self._ensemble

    def begin(self, model: nn.Module, net_input: Mapping[str, Any]) -> _Beams:
        return _Beams(self._calls([model]), net_input)

    def search(self, batch: Mapping[str, Any], tokens: Tensor) -> Outcome:
        """Generate a few tokens as fairseq-generate does."""
        # Without a prefix, a language model would only be made to repeat its batch.
        prefix = None if hasattr(self._model, "encoder") else tokens[:, :0]
        try:
            if hasattr(self._model, "prepare_for_inference_"):
                self._set_beams(_BEAMS)
                self._model.prepare_for_inference_(self._cfg)
            generator = self._generator(_BEAMS)
            if self._ensemble is not None:
                wrap(generator.model, "forward_decoder", self._note_step)
            self._task.inference_step(generator, [self._model], batch, prefix_tokens=prefix)
        except Exception as error:  # noqa: BLE001 - it is reported
            if self._is_bypassed:
                why = "the task's generator does not call the model's own `forward_decoder`"
                return [], [not_checked(_SEARCH, f"{why}, and raised {one_line(error)}")]
            return self.judge_error(_SEARCH, error)
        how = f"{_TOKENS} tokens with {_BEAMS} beams, by the task's generator"
        return [], [checked(_SEARCH, how)]

    def judge_error(self, what: str, error: Exception) -> Outcome:
        """Blame the model only for an error inside of it, or of the ensemble that calls it."""
        modules = set(map(id, self._model.modules()))
        is_inside = any(type(x) is self._ensemble or id(x) in modules for x in receivers(error))
        is_real = what == _SEARCH or self._ensemble is not None  # or we have guessed the calls
        if is_out_of_memory(error) or not (is_inside and is_real):
            return [], [not_checked(what, error_finding("it", error, self._root).finding.message)]
        # A model may say that it does not generate. One that inherits the stub has forgotten it.
        is_stub = frames_of(error)[-1].f_code is FairseqEncoder.reorder_encoder_out.__code__
        level = INFO if isinstance(error, NotImplementedError) and not is_stub else WARNING
        advice = "The model trains, but cannot generate"
        finding = error_finding(what, error, self._root, advice=advice, level=level)
        return [finding], [not_checked(what, "the model raised")]

    def _set_beams(self, beams: int) -> Any:
        settings = compat.group(self._cfg, "generation")
        settings.beam, settings.max_len_a = beams, 0
        settings.min_len = settings.max_len_b = _TOKENS
        return settings

    def _generator(self, beams: int) -> Any:
        build = self._task.build_generator
        takes_more = "extra_gen_cls_kwargs" in inspect.signature(build).parameters
        more: dict[str, Any] = {"extra_gen_cls_kwargs": {}} if takes_more else {}
        return build([self._model], self._set_beams(beams), **more)

    def _note_step(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.has_other_calls |= bool(find_tensors([args[3:], kwargs]))
        return original(*args, **kwargs)


class _Beams:
    """Makes the calls of an ensemble that `SequenceGenerator` makes."""

    def __init__(self, ensemble: Any, net_input: Mapping[str, Any]) -> None:
        self._ensemble = ensemble
        self._states: list[dict[str, Any]] = [{}]
        self._encoded = ensemble.forward_encoder(net_input)

    def step(self, tokens: Tensor) -> Tensor:
        scores: Tensor = self._ensemble.forward_decoder(tokens, self._encoded, self._states)[0]
        return scores

    def expand(self, order: Tensor) -> None:
        self._encoded = self._ensemble.reorder_encoder_out(self._encoded, order)

    def reorder(self, order: Tensor) -> None:
        self._ensemble.reorder_incremental_state(self._states, order)
        self.expand(order)


class _OwnStep(EnsembleModel):  # type: ignore[misc]
    """An ensemble of one, which decodes through the model's `forward_decoder`."""

    def forward_decoder(self, tokens: Tensor, encoded: Any, states: Any) -> tuple[Tensor]:
        model = self.single_model
        scores, *rest = model.forward_decoder(
            tokens, encoder_out=encoded[0] if encoded else None, incremental_state=states[0]
        )
        last = scores[:, -1:], rest[0] if rest else None
        return (model.get_normalized_probs(last, log_probs=True, sample=None)[:, -1],)
