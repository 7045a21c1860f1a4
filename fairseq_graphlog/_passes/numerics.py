"""How the results of two passes are compared, for leaks and for `compare` alike.

There are two norms. `rms_difference` says how far a port is from its reference. `max_difference`
finds a leak into one position, which would vanish in an RMS. Both leave out the *fills*: the large
values that a mask writes over scores, or adds to them, and that would drown the scores beside them.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from .._data.graph import Edge
from .._data.identity import align, op_keys
from .._data.recording import RecordedNode
from .._data.walk import reachable

_CHUNK = 1 << 22  # elements that are compared at a time, on their own device
_CPU_CHUNK = 1 << 18  # and that are fetched at a time, where the two devices may differ
_GOLDEN = (math.sqrt(5) - 1) / 2

# How a fill is known. These are choices, each with the look-alike that it tells a fill from.
_MIN_FILL = 50  # up to here, a confident `log_softmax` has only rounding errors beside such values
_GAP, _LONE_GAP = 3, 100  # times the largest score. A single element stands out by chance sooner
_STEP = 0.75  # parts one fill from the next, as where two masks add up
_SPREAD = 8  # times the largest score: how much the scores under an added mask may vary
_FILL_ROUNDING = 0.01  # and by this share of the fill, as in bfloat16
_MIN_VALUES = 8  # fewer values can look so by chance, and then a fill must be a whole number
_FILL_SAMPLE = 1 << 14
# People's usual fills. Below minus these, one in each tensor, two values are fills in any company.
LARGE_FILL, _HUGE_FILL = 1e4, 1e8


class Precision(NamedTuple):
    """The coarsest dtype in a pass, and the relative differences that its rounding may cause."""

    name: str
    tolerance: float  # for a whole model
    rounding: float  # what a few ops give


# Against its eager self in float32, SmolLM2-135M with fused attention differs by 5e-7 in float32,
# 2e-3 in float16 and 4e-2 in bfloat16. A faithful port of four layers differs by 1e-7, 7e-4, 6e-3,
# and in float64 by 3e-16. TensorFloat-32 has as many digits as float16.
_FLOAT32 = Precision("float32", 1e-5, 1e-6)
TF32 = Precision("TensorFloat-32", 8e-3, 1e-3)
_PRECISIONS = (
    Precision("bfloat16", 6e-2, 8e-3),
    Precision("float16", 8e-3, 1e-3),
    TF32,
    _FLOAT32,
    Precision("float64", 1e-12, 1e-14),
)


def precision_of(nodes: Sequence[RecordedNode]) -> Precision:
    """Return the coarsest precision in which these ops computed."""
    used = {dtype for node in nodes for dtype in node.dtypes}
    on_gpu = [x.op for x in nodes if x.device.startswith("cuda") and "float32" in x.dtypes]
    if any(map(_may_use_tf32, set(on_gpu))):
        used.add(TF32.name)
    return next((each for each in _PRECISIONS if each.name in used), _FLOAT32)


def _may_use_tf32(op: str) -> bool:
    """Read `fp32_precision` where torch has it: once that is set, `allow_tf32` raises."""
    cudnn: Any = torch.backends.cudnn
    matmul, is_recurrent = torch.backends.cuda.matmul, op.startswith(("lstm", "gru", "rnn"))
    uses_cudnn = is_recurrent or op.startswith("conv")
    if not hasattr(cudnn, "conv"):
        return bool(matmul.allow_tf32 or (uses_cudnn and cudnn.allow_tf32))
    settings = [matmul, cudnn.rnn if is_recurrent else cudnn.conv] if uses_cudnn else [matmul]
    return any(each.fp32_precision == "tf32" for each in settings)


def sample_of(tensor: Tensor, count: int) -> Tensor:
    """Return up to `count` elements, on the CPU. Tensors of one size give the same ones."""
    return take(tensor, sample_indices(tensor.numel(), count))


def sample_indices(size: int, count: int) -> Tensor:
    """Return up to `count` flat indices. Any run of them is spread evenly along every axis."""
    step = next(x for x in itertools.count(int(size * _GOLDEN)) if math.gcd(x, size) == 1)
    return torch.arange(min(size, count), device="cpu") * step % size


def take(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return `tensor.take(indices)` on the CPU, by indexing, which more backends implement."""
    if tensor.is_contiguous():
        return tensor.detach().view(-1)[indices].cpu()
    return tensor.detach()[unravel(indices, tensor.shape)].cpu()


def unravel(indices: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    """Turn flat indices into one index for each axis."""
    found = []
    for size in reversed(shape):
        found.append(indices % size)
        indices = indices.div(size, rounding_mode="floor")
    return tuple(reversed(found))


def chunks(tensor: Tensor, size: int = _CHUNK) -> Iterator[Tensor]:
    """Yield small parts in full precision, since logits may fill much of the device."""
    if tensor.numel() > size:
        for half in tensor.chunk(2, tensor.shape.index(max(tensor.shape))):
            yield from chunks(half, size)
    elif tensor.numel():
        yield tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def max_difference(one: Tensor, other: Tensor) -> float:
    """Return the largest change between two tensors, as a share of their largest value."""
    one, other = as_real(one), as_real(other)
    if one.shape != other.shape:
        return math.inf
    if one.dtype is other.dtype and one.equal(other):
        return 0.0
    fills = smallest_fill(one), smallest_fill(other)
    gap = scale = 0.0
    for a, b in zip(chunks(one), chunks(other)):
        is_left_out = torch.logical_or(*_left_out(a, b, fills))
        a, b = a.masked_fill(is_left_out, 0), b.masked_fill(is_left_out, 0)
        gap = max(gap, float((a - b).abs().nan_to_num(math.inf, math.inf).max()))
        scale = max(scale, float(a.abs().maximum(b.abs()).nan_to_num(0, 0).max()))
    return gap and (gap / scale if scale else math.inf)


class Measure(NamedTuple):
    """How two tensors differ, and how many of their elements say nothing about that."""

    difference: float
    masked: int = 0  # both hold a fill
    refilled: int = 0  # those of them where it is not the same
    undefined: int = 0  # both hold NaN, or plus infinity


def rms_difference(values: Tensor, reference: Tensor) -> Measure:
    """Divide the RMS of two real tensors' difference by the reference's. Devices may differ."""
    fills = smallest_fill(values), smallest_fill(reference)
    gap = scale = 0.0
    masked = refilled = undefined = 0
    for a, b in zip(chunks(values, _CPU_CHUNK), chunks(reference, _CPU_CHUNK)):
        a, b = a.cpu(), b.cpu()
        size = float(torch.linalg.vector_norm(b))
        is_plain = 0 < size < LARGE_FILL and math.isinf(fills[1])
        error = float(torch.linalg.vector_norm(a - b)) if is_plain else math.inf
        if error < LARGE_FILL:  # the usual case, several times faster: nothing is masked or NaN
            gap, scale = gap + error**2, scale + size**2
            continue
        is_masked, is_undefined = _left_out(a, b, fills)
        gaps, scales = _squares(a, b, is_masked | is_undefined)
        gap, scale = gap + float(gaps.sum()), scale + float(scales.sum())
        masked, undefined = masked + int(is_masked.sum()), undefined + int(is_undefined.sum())
        refilled += int((is_masked & (a != b)).sum())
    return Measure(rms_ratio(gap, scale), masked=masked, refilled=refilled, undefined=undefined)


def squares(values: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squares of the difference and of the reference, but for what both have masked."""
    fills = smallest_fill(values), smallest_fill(reference)
    a, b = values.double(), reference.double()
    return _squares(a, b, torch.logical_or(*_left_out(a, b, fills)))


def _squares(values: Tensor, reference: Tensor, is_left_out: Tensor) -> tuple[Tensor, Tensor]:
    a, b = (each.double().masked_fill(is_left_out, 0) for each in (values, reference))
    return (a - b).square().nan_to_num(math.inf, math.inf), b.nan_to_num(0, 0, 0).square()


def rms_ratio(gap: float, scale: float) -> float:
    """Turn sums of `squares` into a relative difference. Against zeros, any difference is 1."""
    return math.sqrt(gap / scale) if scale else gap if math.isinf(gap) else float(gap > 0)


def _left_out(a: Tensor, b: Tensor, fills: tuple[float, float]) -> tuple[Tensor, Tensor]:
    """Return where both are masked, and where both are undefined. Negative fills may differ."""
    is_masked = (a <= -fills[0]) & (b <= -fills[1])
    is_masked |= (a.maximum(b) <= -LARGE_FILL) & (a.minimum(b) <= -_HUGE_FILL)
    is_masked |= (a == b) & (b.abs() >= fills[1]) & b.isfinite()
    return is_masked, (a.isnan() & b.isnan()) | (a.isposinf() & b.isposinf())


def unmasked(values: Tensor) -> Tensor:
    """Return the values in double precision, with zeros for NaNs and for fills."""
    finite = values.double().nan_to_num(0, 0, 0)
    return finite.masked_fill(finite.abs() >= min(smallest_fill(values), _HUGE_FILL), 0)


def smallest_fill(tensor: Tensor) -> float:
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
        if high > max(low, 0) or (len(values) < _MIN_VALUES and not is_whole):
            break
        fill, score = sizes[end - 1 : end + 1].tolist()
        spread, start = max(spread, high - low - _FILL_ROUNDING * fill), end
        if fill >= (_GAP if end > 1 else _LONE_GAP) * score and spread <= _SPREAD * score:
            found = (fill + score) / 2  # the sample may have missed some on either side
    return found


def _sample_with_extremes(tensor: Tensor) -> Tensor:
    """Return finite values that stand for a tensor, even if few are masked, or few are not."""
    parts = [sample_of(tensor, _FILL_SAMPLE)]
    if tensor.numel() > _FILL_SAMPLE:
        parts += [torch.stack(x.nan_to_num(0, 0, 0).aminmax()) for x in chunks(tensor, _CPU_CHUNK)]
    values = torch.cat([each.cpu().double() for each in parts])
    return values[values.isfinite()]


def changed_upstream(
    nodes: Sequence[RecordedNode], outputs: Iterable[Edge], is_changed: Callable[[Edge], bool]
) -> set[Edge]:
    """Return these outputs, and the results that lead to them through changed results only.

    So an op whose change is undone later, as by a mask, is never among them.
    """
    return reachable(outputs, lambda edge: filter(is_changed, nodes[edge[0]].inputs))


def same_ops(nodes: Sequence[RecordedNode], others: Sequence[RecordedNode]) -> dict[int, int]:
    """Map the nodes of one pass to those that the same code made in another, where it did."""
    pairs = align(op_keys(nodes), op_keys(others))
    return {one: other for one, other in pairs if one is not None and other is not None}
