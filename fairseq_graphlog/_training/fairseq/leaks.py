"""Gives the extra passes of `check` the call that fairseq's criterion made, and its roles."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor, nn

from ..._capture.binding import BoundCall
from ..._capture.compat import private
from ..._capture.containers import find_tensors, walk
from ..._data.findings import not_checked
from ..._passes.leaks.inputs import BatchSpec, are_lengths, is_mask, predicted_positions
from ..._passes.sandbox import Inputs, is_dense
from ..._passes.training_call import Outcome, Question, check_training_call, left_open
from ..._patching import intercepted, replaced
from . import compat

# The names that fairseq's datasets give to a decoder's input, to the source, and to its mask.
_DECODER_INPUT = "prev_output_tokens"
_SOURCES = ("src_tokens", "source")
_MASK = "padding_mask"


@dataclasses.dataclass(frozen=True)
class _ScoredCall(BoundCall):
    """Goes on through `get_normalized_probs`, as the criterion did."""

    normalize: Callable[[Any], Tensor]

    def __call__(self) -> Tensor:
        return self.normalize(super().__call__())


class ModelCall:
    """Captures the first training call of the model, or of a fairseq model inside it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._sample: Any = None
        self._call: BoundCall | None = None
        self._result: Any = None  # of that call, until its gradients are made
        self._scored: _ScoredCall | None = None  # if the model works on after that
        self._trained: dict[Tensor, str] = {}

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """Watch for that call, and for the sample that it was made from, during the block."""
        trainer = self._trainer

        # Not a bound method: a step that copies the model, as for an EMA, would copy the trainer.
        def note_probs(*args: Any, **kwargs: Any) -> Any:
            return self._note_probs(*args, **kwargs)

        with contextlib.ExitStack() as changes:
            changes.enter_context(intercepted(trainer, "_prepare_sample", self._capture_sample))
            for module in trainer.get_model().modules():
                if isinstance(module, BaseFairseqModel):
                    forward = self._capturing_forward(module)
                    changes.enter_context(replaced(module, "forward", forward))
                    changes.enter_context(intercepted(module, "get_normalized_probs", note_probs))
            for name, weight in trainer.get_model().named_parameters():
                if weight.requires_grad:
                    hook = weight.register_hook(functools.partial(self._note_trained, weight, name))
                    changes.callback(hook.remove)
            yield

    def leaks(self, questions: Sequence[Question]) -> Outcome:
        """Return the findings, and what was checked. A fault of ours is raised."""
        model, call, gaps = self._trainer.get_model(), self._call, []
        if call is None:
            why = "the criterion never calls the model as a whole"
            given = self._sample.get("net_input") if isinstance(self._sample, Mapping) else None
            if not isinstance(given, Mapping):
                return left_open(why, questions)
            call = BoundCall(model, (), dict(given))
            gaps = [not_checked("the criterion's own calls", f"{why}, so the check did")]
        findings, coverage = check_training_call(
            model,
            call,
            functools.partial(_roles, self._trainer, self._sample),
            scored=self._scored,
            trained=self._trained,
            questions=questions,
        )
        return findings, [*coverage, *gaps]

    def _note_trained(self, weight: Tensor, name: str, gradient: Tensor) -> None:
        self._trained[weight], self._result = name, None

    def _note_probs(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        probs = original(*args, **kwargs)
        if self._call and args and args[0] is self._result and isinstance(probs, Tensor):
            with private.disable_torch_function(), torch.no_grad():
                is_plain = _is_softmax(probs, args[0])
            rest, call = args[1:], vars(self._call)
            if not is_plain:
                self._scored = _ScoredCall(**call, normalize=lambda x: original(x, *rest, **kwargs))
        return probs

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
                self._result = result = original(*args, **kwargs)
                return result
            return original(*args, **kwargs)

        return forward


def _is_softmax(probs: Tensor, result: Any) -> bool:
    """Tell whether these are no more than the softmax of one of the model's results, or its log."""
    for _, logits in find_tensors(result):
        if logits.shape == probs.shape and logits.dim() > 1:
            expected, given = logits[:1].float().log_softmax(-1), probs[:1].float()
            if any(each.allclose(given, atol=1e-4) for each in (expected, expected.exp())):
                return True
    return False


def _roles(trainer: Any, sample: Any, inputs: Inputs) -> BatchSpec:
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

    causal, scored = _causal_input(sequences, [x for _, x in find_tensors(sample) if is_dense(x)])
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
    return BatchSpec(causal, pad_values, frozenset(named(*left)), scored=scored)


def _causal_input(sequences: Inputs, targets: Sequence[Tensor]) -> tuple[str | None, Tensor | None]:
    """Return the input whose next tokens are among the targets, and where they are.

    The last is tried first, since a source that is to be copied comes before the decoder's input.
    """
    for name, tensor in reversed(sequences.items()):
        for target in targets if not is_mask(tensor) else ():
            if target.dtype == tensor.dtype and target.dim() > 1 and len(target):
                rows = tensor[: len(target)]  # a criterion may have repeated the batch
                if (found := predicted_positions(rows, target)) is not None:
                    return name, found
    return None, None


def _pad_index(task: Any, is_source: bool) -> int | None:
    names = ("source_dictionary", "target_dictionary")
    for name in (*(names if is_source else names[::-1]), "dictionary"):
        with contextlib.suppress(AttributeError, NotImplementedError):
            return int(getattr(task, name).pad())
    return None


def _is_on(trainer: Any, option: str) -> bool:
    return str(compat.setting(compat.config_of(trainer), f"task.{option}")).lower() == "true"
