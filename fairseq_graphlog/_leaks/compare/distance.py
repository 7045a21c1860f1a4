"""The relative difference of two tensors: the RMS of their difference over the reference's RMS."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..regions import chunks

RELATED = 0.5  # results that differ by more may be two different things
_CHUNK = 1 << 18
_LARGE = 1e4  # masks fill with its negative, or with anything down to minus infinity
_HUGE = 1e8


def squares(values: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Return the squares of the difference and of the reference, but for what both have masked."""
    a, b = values.double(), reference.double()
    is_masked = (a.maximum(b) <= -_LARGE) & (a.minimum(b) <= -_HUGE)
    same = (a == b) | (a.isnan() & b.isnan()) | is_masked
    gap = (a - b).square().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
    return gap, b.square().masked_fill(~b.isfinite() | (same & (b <= -_LARGE)), 0)


def ratio(gap: float, scale: float) -> float:
    """Turn sums of `squares` into a relative difference. Against zeros, any difference is 1."""
    return math.sqrt(gap / scale) if scale else gap if math.isinf(gap) else float(gap > 0)


def distance(values: Tensor, reference: Tensor) -> float:
    """Return the relative difference of two tensors of one shape, on any devices."""
    gap = scale = 0.0
    for a, b in zip(chunks(values, _CHUNK), chunks(reference, _CHUNK)):
        a, b = as_real(a).cpu(), as_real(b).cpu()
        size = float(torch.linalg.vector_norm(b))
        error = float(torch.linalg.vector_norm(a - b)) if 0 < size < _LARGE else math.inf
        if error < _LARGE:  # the usual case, several times faster: nothing is masked or NaN
            gap, scale = gap + error**2, scale + size**2
        else:
            gaps, scales = squares(a, b)
            gap, scale = gap + float(gaps.sum()), scale + float(scales.sum())
    return ratio(gap, scale)


def unmasked(values: Tensor) -> Tensor:
    """Return the values in double precision, with zeros for NaNs and for what a mask has filled."""
    finite = values.double().nan_to_num(0, 0, 0)
    return finite.masked_fill(finite <= -_HUGE, 0)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
