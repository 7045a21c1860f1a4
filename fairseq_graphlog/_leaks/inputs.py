"""Reads a batch (what is data, what is padding) and makes changed copies of it."""

from __future__ import annotations

from typing import Mapping

import torch
from torch import Tensor

from .passes import Inputs


def is_mask(tensor: Tensor) -> bool:
    if tensor.is_complex():
        return False
    additive = tensor <= -1e4 if tensor.is_floating_point() else False
    return bool(((tensor == 0) | (tensor == 1) | additive).all())


def are_lengths(tensor: Tensor, sequence: Tensor) -> bool:
    size, length = sequence.shape[:2]
    is_list = tensor.shape == (size,) and not tensor.is_floating_point()
    return is_list and int(tensor.max()) == length


def beside(inputs: Inputs, name: str) -> Inputs:
    """Return the inputs that have this one's examples and positions, itself included."""
    return {key: x for key, x in inputs.items() if x.shape[:2] == inputs[name].shape[:2]}


def filled(tensor: Tensor, fill: float) -> Tensor:
    """Tell, for each example and position, whether it holds nothing but the fill."""
    same = tensor.isnan() if fill != fill else tensor == fill
    return same.reshape(*tensor.shape[:2], -1).all(2).cpu()


def end_runs(is_fill: Tensor) -> tuple[Tensor, Tensor]:
    """Count the fills with which each example starts and ends, unless it has nothing else."""
    runs = is_fill.long() * ~is_fill.all(1, keepdim=True)
    return runs.cumprod(1).sum(1), runs.flip(1).cumprod(1).sum(1)


def real_spans(inputs: Inputs, name: str, fills: Mapping[str, float]) -> list[range]:
    """Return each example's positions that no input marks as padding. In doubt, fewer."""
    size, length = inputs[name].shape[:2]
    starts, stops = torch.zeros(size, dtype=torch.long), torch.full((size,), length)
    for key, tensor in beside(inputs, name).items():
        fill = fills[key] if key in fills else _likely_fill(tensor)
        if fill is not None:
            leading, trailing = end_runs(filled(tensor, fill))
            starts, stops = starts.maximum(leading), stops.minimum(length - trailing)
    for tensor in inputs.values():
        if are_lengths(tensor, inputs[name]) and not starts.any():
            stops = stops.minimum(tensor.cpu())
    spans = map(range, starts.tolist(), stops.tolist())
    return [span or range(length) for span in spans]


def _likely_fill(tensor: Tensor) -> float | None:
    if tensor.dim() > 2 or not is_mask(tensor):
        return 0 if tensor.is_floating_point() or tensor.is_complex() else int(tensor.min())
    steps = (tensor[:, 1:] != tensor[:, :-1]).sum(1)
    if steps.max() != 1:
        return None  # it marks something else, or nothing
    whole = tensor[steps == 0]
    if len(whole):
        return tensor[tensor != whole[0, 0]][0].item()
    return tensor[0, -1].item() if tensor.dtype is torch.bool else tensor.min().item()


def with_examples(inputs: Inputs, size: int, rows: list[int]) -> Inputs:
    return {key: x[rows] if x.shape[:1] == (size,) else x for key, x in inputs.items()}


def shortened(inputs: Inputs, name: str, length: int) -> Inputs:
    """Cut an input to this length, and its masks and lengths with it."""
    sequence, cut = inputs[name], dict(inputs)
    for key, tensor in inputs.items():
        if are_lengths(tensor, sequence):
            cut[key] = tensor.clamp(max=length)
        elif tensor.dim() > 1:
            is_square = tensor.shape[-2:] == (sequence.shape[1],) * 2
            is_square &= tensor.shape[:2] != sequence.shape[:2] or tensor.dim() > 2
            if is_square and key != name and is_mask(tensor):
                cut[key] = tensor[..., :length, :length]
            elif tensor.shape[1] == sequence.shape[1]:
                cut[key] = tensor[:, :length]
    return cut


def altered(tensor: Tensor, where: tuple[slice, ...], fill: float | None) -> Tensor:
    """Put other valid values there: those of the neighbours along the last axis of `where`."""
    other = tensor.roll(1, len(where) - 1)
    is_stuck = other == tensor
    if fill is not None:
        is_stuck |= other == fill
        other = torch.where(is_stuck, tensor, other)
    # The columns of a table may each have their own range, where a sequence has one vocabulary.
    if is_stuck[where].all() or (len(where) > 1 and tensor.dim() == 2):
        other = torch.where(is_stuck, _made_up(tensor, fill), other)
    if fill is not None:
        is_padding = filled(tensor, fill).to(tensor.device)
        other[is_padding] = tensor[is_padding]
    result = tensor.clone()
    result[where] = other[where]
    return result


def _made_up(tensor: Tensor, fill: float | None) -> Tensor:
    if tensor.is_floating_point() or tensor.is_complex():  # stays positive, or within 0 and 1
        noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
        return (tensor + noise.to(tensor)) / 2
    numbers = tensor.long().contiguous()
    values: Tensor = torch.unique(numbers)
    values = values if fill is None else values[values != fill]
    if len(values) < 2:
        return torch.where(numbers > 0, numbers - 1, numbers + 1).to(tensor.dtype)
    return values[(torch.searchsorted(values, numbers) + 1) % len(values)].to(tensor.dtype)
