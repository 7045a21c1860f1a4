"""How much rounding may explain, and a way to take the rounding out of a 16-bit model."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._capture.binding import BoundCall
from ..._capture.tensors import short_name
from ..._data.recording import RecordedNode
from ..copying import copied
from ..passes import Runner, is_dense

_HALF = (torch.bfloat16, torch.float16)
_RECURRENT = ("lstm", "gru", "rnn")


class Precision(NamedTuple):
    """The coarsest dtype in a pass, and the relative difference that its rounding may cause."""

    name: str
    tolerance: float
    rounding: float  # what a few ops give


_FLOAT32 = Precision("float32", 1e-5, 1e-6)
_TF32 = Precision("TensorFloat-32", 8e-3, 1e-3)
_PRECISIONS = (
    Precision("bfloat16", 6e-2, 8e-3),
    Precision("float16", 8e-3, 1e-3),
    _TF32,
    _FLOAT32,
    Precision("float64", 1e-12, 1e-14),
)


def precision_of(nodes: Sequence[RecordedNode]) -> Precision:
    used = {dtype for node in nodes for dtype in node.dtypes}
    on_gpu = [x.op for x in nodes if x.device.startswith("cuda") and "float32" in x.dtypes]
    if any(map(_may_use_tf32, set(on_gpu))):
        used.add(_TF32.name)
    return next((each for each in _PRECISIONS if each.name in used), _FLOAT32)


def _may_use_tf32(op: str) -> bool:
    """Read `fp32_precision` where torch has it: once that is set, `allow_tf32` raises."""
    cudnn: Any = torch.backends.cudnn
    matmul, is_recurrent = torch.backends.cuda.matmul, op.startswith(_RECURRENT)
    uses_cudnn = is_recurrent or op.startswith("conv")
    if not hasattr(cudnn, "conv"):
        return bool(matmul.allow_tf32 or (uses_cudnn and cudnn.allow_tf32))
    settings = [matmul, cudnn.rnn if is_recurrent else cudnn.conv] if uses_cudnn else [matmul]
    return any(each.fp32_precision == "tf32" for each in settings)


def half_dtype(precision: Precision) -> torch.dtype | None:
    return next((each for each in _HALF if short_name(each) == precision.name), None)


def in_float32(runner: Runner, dtype: torch.dtype) -> Runner:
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


class NoHalfPrecision(TorchFunctionMode):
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
