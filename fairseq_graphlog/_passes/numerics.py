"""The relative difference of two tensors: the RMS of their difference over the reference's RMS."""

from __future__ import annotations

import itertools
import math
from typing import Any, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from .._data.recording import RecordedNode

RELATED = 0.5  # results that differ by more may be two different things
_CHUNK = 1 << 18
_DEVICE_CHUNK = 1 << 22  # elements that are compared at a time
_LARGE, _HUGE = 1e4, 1e8  # below minus these, one in each tensor, two values are masks anywhere

# A fill is what a mask writes over scores, or adds to them. See `_smallest_fill`.
_MIN_FILL = 50  # up to here, a confident `log_softmax` has only rounding errors beside such values
_GAP, _LONE_GAP = 3, 100  # times the largest score. A single element stands out by chance sooner
_STEP = 0.75  # parts one fill from the next, as where two masks add up
_SPREAD = 8  # times the largest score: how much the scores under an added mask may vary
_ROUNDING = 0.01  # and by this share of the fill, as in bfloat16
_FEWEST = 8  # fewer values can look so by chance, and then a fill must be a whole number
_SAMPLE = 1 << 14

_GOLDEN = (math.sqrt(5) - 1) / 2

_RECURRENT = ("lstm", "gru", "rnn")


def positions(size: int, count: int) -> Tensor:
    """Return up to `count` flat indices. Any run of them is spread evenly along every axis."""
    step = next(x for x in itertools.count(int(size * _GOLDEN)) if math.gcd(x, size) == 1)
    return torch.arange(min(size, count), device="cpu") * step % size


def chunks(tensor: Tensor, size: int = _DEVICE_CHUNK) -> Iterator[Tensor]:
    """Yield small parts in full precision, since logits may fill much of the device."""
    if tensor.numel() > size:
        for half in tensor.chunk(2, tensor.shape.index(max(tensor.shape))):
            yield from chunks(half, size)
    elif tensor.numel():
        yield tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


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


class Measure(NamedTuple):
    """How two tensors differ, and how many of their elements say nothing about that."""

    difference: float
    masked: int = 0  # both hold a fill
    refilled: int = 0  # those of them where it is not the same
    undefined: int = 0  # both hold NaN, or plus infinity


def distance(values: Tensor, reference: Tensor) -> float:
    return measure(values, reference).difference


def measure(values: Tensor, reference: Tensor) -> Measure:
    """Compare two real tensors of one shape, on any devices."""
    fills = _smallest_fill(values), _smallest_fill(reference)
    gap = scale = 0.0
    masked = refilled = undefined = 0
    for a, b in zip(chunks(values, _CHUNK), chunks(reference, _CHUNK)):
        a, b = a.cpu(), b.cpu()
        size = float(torch.linalg.vector_norm(b))
        is_plain = 0 < size < _LARGE and math.isinf(fills[1])
        error = float(torch.linalg.vector_norm(a - b)) if is_plain else math.inf
        if error < _LARGE:  # the usual case, several times faster: nothing is masked or NaN
            gap, scale = gap + error**2, scale + size**2
            continue
        is_masked, is_undefined = _left_out(a, b, fills)
        gaps, scales = _squares(a, b, is_masked | is_undefined)
        gap, scale = gap + float(gaps.sum()), scale + float(scales.sum())
        masked, undefined = masked + int(is_masked.sum()), undefined + int(is_undefined.sum())
        refilled += int((is_masked & (a != b)).sum())
    return Measure(ratio(gap, scale), masked, refilled, undefined)


def squares(values: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squares of the difference and of the reference, but for what both have masked."""
    fills = _smallest_fill(values), _smallest_fill(reference)
    return _squares(values, reference, torch.logical_or(*_left_out(values, reference, fills)))


def _squares(values: Tensor, reference: Tensor, is_left_out: Tensor) -> tuple[Tensor, Tensor]:
    a, b = (each.double().masked_fill(is_left_out, 0) for each in (values, reference))
    return (a - b).square().nan_to_num(math.inf, math.inf), b.nan_to_num(0, 0, 0).square()


def _left_out(a: Tensor, b: Tensor, fills: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Return where both are masked, and where both are undefined. Negative fills may differ."""
    a, b = a.double(), b.double()
    is_masked = (a <= -fills[0]) & (b <= -fills[1])
    is_masked |= (a.maximum(b) <= -_LARGE) & (a.minimum(b) <= -_HUGE)
    is_masked |= (a == b) & (b.abs() >= fills[1]) & b.isfinite()
    return is_masked, (a.isnan() & b.isnan()) | (a.isposinf() & b.isposinf())


def _smallest_fill(tensor: Tensor) -> float:
    """Return the magnitude from which a tensor's values are fills, or infinity if none are.

    Fills are known by their look: they lie far beyond all other values, the scores, and bunch
    around a few levels. A positive level must be one exact value, unlike a matrix's diagonal.
    """
    extremes = (float(x) for part in chunks(tensor) for x in part.aminmax())
    if not tensor.is_floating_point() or all(abs(x) < _MIN_FILL for x in extremes):
        return math.inf
    values = _sample_with_extremes(tensor)
    sizes, order = values.abs().sort(descending=True)
    ends = ((sizes[:-1] >= _MIN_FILL) & (sizes[1:] < _STEP * sizes[:-1])).nonzero().flatten() + 1
    found, spread, start = math.inf, 0.0, 0
    for end in ends.tolist():
        low, high = map(float, values[order[start:end]].aminmax())
        is_whole = low == high and low.is_integer()
        if high > max(low, 0) or (len(values) < _FEWEST and not is_whole):
            break
        fill, score = sizes[end - 1 : end + 1].tolist()
        spread, start = max(spread, high - low - _ROUNDING * fill), end
        if fill >= (_GAP if end > 1 else _LONE_GAP) * score and spread <= _SPREAD * score:
            found = (fill + score) / 2  # the sample may have missed some on either side
    return found


def _sample_with_extremes(tensor: Tensor) -> Tensor:
    """Return finite values that stand for a tensor, even if few are masked, or few are not."""
    parts = [tensor.take(positions(tensor.numel(), _SAMPLE).to(tensor.device))]
    if tensor.numel() > _SAMPLE:
        parts += [torch.stack(x.nan_to_num(0, 0, 0).aminmax()) for x in chunks(tensor, _CHUNK)]
    values = torch.cat([each.cpu().double() for each in parts])
    return values[values.isfinite()]


def ratio(gap: float, scale: float) -> float:
    """Turn sums of `squares` into a relative difference. Against zeros, any difference is 1."""
    return math.sqrt(gap / scale) if scale else gap if math.isinf(gap) else float(gap > 0)


def unmasked(values: Tensor) -> Tensor:
    """Return the values in double precision, with zeros for NaNs and for what a mask has filled."""
    finite = values.double().nan_to_num(0, 0, 0)
    return finite.masked_fill(finite.abs() >= min(_smallest_fill(values), _HUGE), 0)
