"""Repeats the call that the criterion made, to check for leaks and to check decoding."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator, Mapping

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor, nn

from ..._capture.binding import BoundCall
from ..._capture.containers import walk
from ..._data.findings import Coverage, Diagnosis, not_checked
from ..._headroom import headroom
from ..._passes.decoding import DECODING, check_decoding
from ..._passes.leaks.inputs import BatchSpec, are_lengths, is_shifted
from ..._passes.runner import Inputs, ModelRaised, Runner
from ..._passes.search import FUTURE, PADDING, SECONDARY, Leak, find_leaks
from ..guarded import intercepted, replaced
from . import compat

# The names that fairseq's datasets give to a decoder's input, to the source, and to its mask.
_DECODER_INPUT = "prev_output_tokens"
_SOURCES = ("src_tokens", "source")
_MASK = "padding_mask"
_MASKLESS_OPS = ("conv1d", "conv2d", "conv_tbc", "group_norm")
_MAX_RETRIES = 3


class ModelCall:
    """Captures the first training call of the model, or of a fairseq model inside it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._sample: Any = None
        self._call: BoundCall | None = None

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """Watch for that call, and for the sample that it was made from, during the block."""
        trainer = self._trainer
        with contextlib.ExitStack() as changes:
            changes.enter_context(intercepted(trainer, "_prepare_sample", self._capture_sample))
            for module in trainer.get_model().modules():
                if isinstance(module, BaseFairseqModel):
                    forward = self._capturing_forward(module)
                    changes.enter_context(replaced(module, "forward", forward))
            yield

    def leaks(self) -> tuple[list[Diagnosis], list[Coverage]]:
        """Return the findings, and what was checked. A fault of ours is raised."""
        if self._call is None:
            return [], _neither_checked("the criterion never calls the model as a whole")
        try:
            with headroom():
                return self._search(self._call)
        except ModelRaised as error:  # it trains, so the other checks stand
            return [], _neither_checked(f"in eval mode the model raised {error}")
        except Exception as fault:
            raise RuntimeError(
                f"the search for leaks failed through a fault of fairseq_graphlog's own: {fault!r}"
            ) from fault

    def _search(self, call: BoundCall) -> tuple[list[Diagnosis], list[Coverage]]:
        model = self._trainer.get_model()
        runner = Runner(model, call)
        spec = _infer_spec(self._trainer, self._sample, runner.inputs)
        report = find_leaks(runner, spec)
        leaks = [_retry_with_more_padding(each, runner, spec) for each in report.leaks]
        causal = runner.inputs.get(spec.causal or "")
        findings = [x.diagnosis(report.recording, _why_harmless(x, causal)) for x in leaks]
        if any(x.kind != PADDING and not _why_harmless(x, causal) for x in leaks):
            why = "with that leak, no cache could give the scores of training"
            return findings, [*report.coverage, not_checked(DECODING, why)]
        more, coverage = check_decoding(runner, spec)
        return [*findings, *more], [*report.coverage, *coverage]

    def _capture_sample(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = original(*args, **kwargs)
        if self._call is None:
            self._sample = compat.prepared_batch(prepared)
        return prepared

    def _capturing_forward(self, module: nn.Module) -> Any:
        original = module.forward

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self._call is None and torch.is_grad_enabled():  # not a teacher, nor generation
                self._call = BoundCall(module, args, kwargs)
            return original(*args, **kwargs)

        return forward


def _neither_checked(why: str) -> list[Coverage]:
    return [not_checked("leaks", why), not_checked(DECODING, why)]


def _infer_spec(trainer: Any, sample: Any, inputs: Inputs) -> BatchSpec:
    """Work out from the task and its sample which input is causal, and how inputs are padded."""
    sequences = {name: x for name, x in inputs.items() if x.dim() > 1 and x.numel()}
    # A multilingual task's sample has a batch for each language.
    parts = [x for _, _, x, _ in walk(sample) if isinstance(x, Mapping)]
    batches = [each for each in parts if isinstance(each.get("net_input"), Mapping)]
    given = [each for batch in batches for each in batch["net_input"].items()]

    def named(*keys: str) -> list[str]:
        """Return the model's own names for these entries of `net_input`."""
        tensors = [tensor for key, tensor in given if key in keys]
        return [n for n, x in sequences.items() if n in keys or any(x is y for y in tensors)]

    # A decoder that is not autoregressive gets a noised input in place of the dataset's.
    teacher_forced = [x for key, x in given if key == _DECODER_INPUT]
    targets = [batch.get("target") for batch in batches]
    causal = [
        name
        for name in named(_DECODER_INPUT) or named(*_SOURCES)
        if any(_starts_with(sequences[name], each) for each in teacher_forced)
        or any(is_shifted(sequences[name], each) for each in targets)
    ]
    pad_values: dict[str, float] = {}
    for name in named(*_SOURCES, _DECODER_INPUT):
        tensor, is_source = sequences[name], name in named(*_SOURCES)
        if not tensor.is_floating_point():
            if (pad := _pad_index(trainer.task, is_source)) is not None:
                pad_values[name] = pad
        elif _MASK in sequences and sequences[_MASK].shape[:2] == tensor.shape[:2]:
            pad_values.update({name: 0.0, _MASK: True})
        elif any(are_lengths(each, tensor) for each in inputs.values()):
            pad_values[name] = 0.0
    sides = {"left_pad_source": _SOURCES, "left_pad_target": (_DECODER_INPUT,)}
    left = [key for option, keys in sides.items() if _is_on(trainer, option) for key in keys]
    return BatchSpec(next(iter(causal), None), pad_values, frozenset(named(*left)))


def _starts_with(tensor: Tensor, batch: Any) -> bool:
    """Tell whether the tensor's first rows are `batch`, which a criterion may have repeated."""
    is_alike = isinstance(batch, Tensor) and batch.dtype == tensor.dtype
    return is_alike and torch.equal(tensor[: len(batch)], batch)


def _pad_index(task: Any, is_source: bool) -> int | None:
    names = ("source_dictionary", "target_dictionary")
    for name in (*(names if is_source else names[::-1]), "dictionary"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            return int(getattr(task, name).pad())
    return None


def _is_on(trainer: Any, option: str) -> bool:
    return str(compat.setting(compat.config_of(trainer), f"task.{option}")).lower() == "true"


def _is_in_front_end(leak: Leak, causal: Tensor | None) -> bool:
    """Tell whether padding enters a speech model by an op that takes no mask."""
    are_frames = any(leak.inputs[name].is_floating_point() for name in leak.padded)
    predicts_frames = causal is not None and causal.is_floating_point()
    is_speech = leak.kind == PADDING and (are_frames or predicts_frames)
    return is_speech and leak.place.op in _MASKLESS_OPS


def _retry_with_more_padding(leak: Leak, runner: Runner, spec: BatchSpec) -> Leak:
    """Return a leak that one in a speech model's front end hides, or else `leak` itself.

    A convolution reads only the first few padded positions, so it stops leaking once they exist.
    """
    leaks, causal = [leak], runner.inputs.get(spec.causal or "")
    for _ in range(_MAX_RETRIES):
        if leaks and _is_in_front_end(leaks[0], causal):
            leaks = find_leaks(runner, spec, leaks[0].inputs, [PADDING]).leaks
    return leaks[0] if leaks and not _is_in_front_end(leaks[0], causal) else leak


def _why_harmless(leak: Leak, causal: Tensor | None) -> str | None:
    """Return why a leak may be intended, if so. The user made no claim, so it is then info."""
    if not leak.reaches_main_output:
        return SECONDARY
    if _is_in_front_end(leak, causal):
        return "This op takes no mask, and speech models are usually trained that way"
    if leak.kind == FUTURE and causal is not None and causal.is_floating_point():
        for name, shape in leak.shapes.items():
            if shape == causal.shape and name not in leak.leaking:
                return f"`{name}` is causal, so this may be a postnet, which looks ahead by design"
    return None
