"""Decides whether two calls differ: by more than rounding, and more than chance.

To look under the rounding of a 16-bit model, it compares float32 copies of the two.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._capture.binding import BoundCall
from ..._capture.tensors import short_name
from ..._data.findings import Coverage, checked, not_checked
from ..numerics import Precision
from ..objects import copied
from ..sandbox import ModelRaised, Runner, is_dense
from .comparison import Comparison
from .explanation import Explanation, explain
from .samples import Subject

# How far rounding errors may add up in a deep model, in multiples of the tolerance. A choice: in
# bfloat16, the 30 layers of SmolLM2-135M use up two thirds of the tolerance.
_DEEP, _DEEP_IN_HALF = 10, 4
_UNDER_ROUNDING = "differences smaller than the rounding"

_HALF = (torch.bfloat16, torch.float16)


class Judgement(NamedTuple):
    """The outcome of comparing two calls."""

    given: Comparison  # of the models as they are
    decisive: Comparison  # the same, or that of their float32 copies
    explanation: Explanation | None = None  # of `decisive`, if it differs
    coverage: tuple[Coverage, ...] = ()
    is_rounding: bool = False  # it differs, but no more than rounding errors can add up to
    agrees_in_float32: bool = False


class Randomness(NamedTuple):
    """A model whose output changes from call to call."""

    is_reference: bool
    comparison: Comparison  # of the model with itself


def find_randomness(given: Comparison) -> list[Randomness]:
    """Call a model again with other random numbers, if it drew any or the outputs differ."""
    found = []
    for subject, side in zip(given.subjects, (given.reference, given.candidate)):
        if given.differs or side.result.is_random:
            again = Comparison(subject, subject, given.tolerance, reseed=True)
            if again.differs:
                found.append(Randomness(side is given.reference, again))
    return found


def judge(given: Comparison) -> Judgement:
    """Look under the rounding of 16-bit models. With a given tolerance, only outputs count."""
    coverage: tuple[Coverage, ...] = ()
    agrees_in_float32 = False
    is_paired = any(each.size for each in given.outputs)
    if _half_dtype(given.precision) and is_paired and (given.differs or not given.is_strict):
        fine = _judge_in_float32(given)
        if isinstance(fine, str):
            coverage = (not_checked(_UNDER_ROUNDING, fine),)
        elif fine.explanation is not None and not fine.is_rounding:
            return fine._replace(given=given)
        else:
            coverage, agrees_in_float32 = fine.coverage, True
    if not given.differs:
        return Judgement(given, given, coverage=coverage)
    is_rounding = not given.is_strict and _is_rounding(given, agrees_in_float32)
    return Judgement(
        given,
        given,
        explain(given),
        coverage=coverage,
        is_rounding=is_rounding,
        agrees_in_float32=agrees_in_float32,
    )


def _is_rounding(given: Comparison, agrees_in_float32: bool) -> bool:
    """Tell whether a difference above the tolerance is still that of a sound, deep model."""
    if _half_dtype(given.precision):
        return agrees_in_float32 and given.size <= _DEEP_IN_HALF * given.tolerance
    if any(each.is_exact for each in given.differing):
        return False
    return given.size <= _DEEP * given.tolerance and not given.divergence.is_sudden


def _judge_in_float32(given: Comparison) -> Judgement | str:
    """Compare float32 copies of both models, or say why that tells nothing."""
    dtype = _half_dtype(given.precision)
    assert dtype is not None
    try:
        subjects = [Subject(_in_float32(x.runner, dtype), x.is_ignored) for x in given.subjects]
    except (MemoryError, RuntimeError) as error:
        return f"float32 copies could not be made: {type(error).__name__}"
    try:
        with _NoHalfPrecision():
            fine = Comparison(subjects[0], subjects[1], None)
            if _half_dtype(fine.precision):
                return f"even a float32 copy computes in {fine.precision.name}"
            if not (fine.compared or fine.differs):
                return "the float32 copies return no numbers to compare"
            judgement = judge(fine)
    except ModelRaised as error:
        return f"a float32 copy raised {error.for_graph()}"
    found = judgement.explanation
    size = fine.size if found is None or found.size is None else found.size
    if found and found.may_be_stored and size <= given.precision.tolerance:
        return f"the two round a weight or a table differently, which {found.place.text} reads"
    limit = _DEEP * fine.tolerance if judgement.is_rounding else fine.tolerance
    how = f"in float32 copies with the weights rounded alike, to within {limit:g}"
    return judgement._replace(coverage=(checked(_UNDER_ROUNDING, how),))


def _half_dtype(precision: Precision) -> torch.dtype | None:
    return next((each for each in _HALF if short_name(each) == precision.name), None)


def _in_float32(runner: Runner, dtype: torch.dtype) -> Runner:
    """Return a runner of a float32 copy of the model, whose weights and inputs `dtype` can hold.

    Two such copies differ only in what they compute, though one model was cast and one was not.
    """
    model, call = runner.model, runner.call
    memo: dict[int, Any] = {}
    for tensor in (*model.parameters(), *model.buffers(), *runner.inputs.values()):
        if is_dense(tensor) and tensor.is_floating_point():
            wide = tensor.detach().to(dtype).float()
            is_weight = isinstance(tensor, nn.Parameter)
            memo[id(tensor)] = nn.Parameter(wide, tensor.requires_grad) if is_weight else wide
    model, part, args, kwargs = copied((model, call.model, call.args, call.kwargs), memo, [])
    call = dataclasses.replace(call, model=part, args=args, kwargs=kwargs)
    return Runner(model, call, all_outputs=True)


class _NoHalfPrecision(TorchFunctionMode):
    """Makes casts to 16 bits give float32, and switches autocast off."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        def widened(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value

        func = Tensor.float if func in (Tensor.half, Tensor.bfloat16) else func
        with contextlib.ExitStack() as stack:
            for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
                stack.enter_context(torch.autocast(device, enabled=False))
            return func(*map(widened, args), **{k: widened(x) for k, x in (kwargs or {}).items()})


def with_inputs_cast(call: BoundCall, other: nn.Module) -> BoundCall:
    """Cast inputs from the dtype of the other model's weights to that of this one's."""
    own, given = _main_dtype(call.model), _main_dtype(other)
    if own is None or own is given:
        return call
    memo = {id(x): x.detach().to(own) if x.dtype is given else x for _, x in call.named_inputs()}
    return BoundCall(call.model, *copied((call.args, call.kwargs), memo, []))


def _main_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the dtype of the first weight, which is the likeliest to meet the inputs."""
    return next((each.dtype for each in model.parameters() if each.is_floating_point()), None)
