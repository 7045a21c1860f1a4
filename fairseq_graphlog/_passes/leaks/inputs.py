"""Tells a batch's data from its masks, lengths and padding, and makes changed copies of it."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor

from ..._data.graph import format_shape
from ..._data.messages import InputError
from ..numerics import smallest_fill
from ..sandbox import Inputs

_MIN_PREDICTED = 3  # fewer targets may be the next tokens by chance


class BatchSpec(NamedTuple):
    """The roles of a batch's inputs, which go by their full paths, as in `batch/tokens`."""

    causal: str | None
    pad_values: Mapping[str, float]
    left_padded: frozenset[str] = frozenset()  # decides the side if the batch has no padding
    pads_left: Mapping[str, bool] = {}  # where the side is known for sure
    scored: Tensor | None = None  # the `predicted_positions` of the causal input
    swaps: Mapping[str, tuple[int, int]] = {}  # the axes to swap for [batch, time, ...]

    def main_input(self, inputs: Inputs) -> str | None:
        """Return the input whose first axis is taken for the batch axis."""
        tensors = {name: x for name, x in inputs.items() if x.dim() and x.numel()}
        data = (name for name, x in tensors.items() if x.dim() > 1 and not is_mask(x))
        return next(filter(None, (self.causal, *self.pad_values, *data, *tensors)), None)


def parse_spec(inputs: Mapping[str, Tensor], causal: Any, padding: Any) -> BatchSpec:
    """Check the arguments of `check_leaks` against the batch."""
    if padding is not None and not isinstance(padding, Mapping):
        raise TypeError(
            'padding must map the names of inputs to fill values, as in {"tokens": 0}, '
            f"not be of type {type(padding).__name__}"
        )
    pad_values = {}
    for given, value in (padding or {}).items():
        name = _find_input(inputs, given, "padding")
        pad_values[name] = _check_pad_value(value, given, inputs[name])
    causal = None if causal is None else _find_input(inputs, causal, "causal")
    return BatchSpec(causal, pad_values)


def _find_input(inputs: Mapping[str, Tensor], given: Any, option: str) -> str:
    """Return the path of the one sequence among the inputs whose path ends with `given`."""
    known = ", ".join(inputs) or "none"
    if not isinstance(given, str):
        raise TypeError(f"{option} takes the name of an input, not {given!r}; the inputs: {known}")
    ending = "/" + given.replace(".", "/")
    names = [given] if given in inputs else [x for x in inputs if f"/{x}".endswith(ending)]
    if len(names) != 1:
        problem = "fits several inputs" if names else "is no tensor of the batch"
        raise InputError(f"{option} names {given!r}, which {problem}; the inputs: {known}")
    shape = tuple(inputs[names[0]].shape)
    if len(shape) < 2 or 0 in shape:
        raise InputError(
            f"{option} names {given!r}, which needs the shape [batch, time, ...] "
            f"and has {format_shape(shape)}"
        )
    return names[0]


def _check_pad_value(fill: Any, name: str, tensor: Tensor) -> float:
    try:
        value: float = torch.as_tensor(fill, dtype=torch.float64).item()
        fits = tensor.is_floating_point() or torch.tensor(value).to(tensor.dtype).item() == value
    except (TypeError, ValueError, RuntimeError):
        fits = False
    if not fits:
        raise InputError(f"padding gives {name!r} the fill {fill!r}, which is no {tensor.dtype}")
    return value if tensor.is_floating_point() else int(value)


def is_mask(tensor: Tensor) -> bool:
    """Tell whether a tensor holds only 0, 1 and the fills of an additive mask."""
    if tensor.is_complex():
        return False
    additive = tensor <= -smallest_fill(tensor) if tensor.is_floating_point() else False
    return bool(((tensor == 0) | (tensor == 1) | additive).all())


def are_lengths(tensor: Tensor, sequence: Tensor) -> bool:
    """Tell whether `tensor` looks like the length of each example of `sequence`."""
    size, length = sequence.shape[:2]
    is_int_vector = tensor.shape == (size,) and not tensor.is_floating_point()
    return is_int_vector and int(tensor.max()) == length


def predicted_positions(tensor: Tensor, target: Tensor) -> Tensor | None:
    """Tell at which positions the target is the next input. Return None unless most of them are.

    The ends of padded examples are not, nor are the targets that the loss ignores.
    """
    size, length, *rest = tensor.shape
    if length < 2 or target.shape not in (tensor.shape, (size, length - 1, *rest)):
        return None
    target = target[:, : length - 1].to(tensor.device)
    follows = (tensor[:, 1:] == target).reshape(size, length - 1, -1).all(2)
    moves = (tensor[:, 1:] != tensor[:, :-1]).reshape(size, length - 1, -1).any(2)
    right, wrong = target[moves & follows], target[moves & ~follows]
    is_shifted = len(right) > len(wrong) and len(right) >= min(_MIN_PREDICTED, int(moves.sum()))
    are_tokens = not (rest or target.is_floating_point() or target.is_complex())
    if are_tokens and len(wrong) and not is_shifted:  # one value may stand for a long prompt
        ignored = wrong.cpu().mode().values.item()
        is_shifted = bool(
            (right != ignored).sum() >= _MIN_PREDICTED * (1 + (wrong != ignored).sum())
        )
    return follows.cpu() if is_shifted else None


def swapped(inputs: Inputs, swaps: Mapping[str, tuple[int, int]]) -> Inputs:
    """Swap these axes of these inputs. Doing so again restores them."""
    return {**inputs, **{k: inputs[k].transpose(*axes).contiguous() for k, axes in swaps.items()}}


def aligned_with(inputs: Inputs, name: str) -> Inputs:
    """Return the inputs with this one's batch size and length, itself included."""
    return {key: x for key, x in inputs.items() if x.shape[:2] == inputs[name].shape[:2]}


def padding_mask(tensor: Tensor, pad: float) -> Tensor:
    """Tell, for each example and position, whether it holds nothing but padding."""
    same = tensor.isnan() if pad != pad else tensor == pad
    return same.reshape(*tensor.shape[:2], -1).all(2).cpu()


def end_runs(is_padding: Tensor) -> tuple[Tensor, Tensor]:
    """Count each row's leading and trailing padding. A row that is all padding counts as none."""
    runs = is_padding.long() * ~is_padding.all(1, keepdim=True)
    return runs.cumprod(1).sum(1), runs.flip(1).cumprod(1).sum(1)


def unpadded_spans(inputs: Inputs, name: str, pad_values: Mapping[str, float]) -> list[range]:
    """Return each example's positions that no input marks, or seems to mark, as padding."""
    aligned, (size, length) = aligned_with(inputs, name), inputs[name].shape[:2]
    starts, stops = torch.zeros(size, dtype=torch.long), torch.full((size,), length)
    spans = [range(length)] * size
    for key in sorted(aligned, key=lambda key: key not in pad_values):
        pad = pad_values[key] if key in pad_values else _guess_pad_value(aligned[key])
        if pad is not None:
            leading, trailing = end_runs(padding_mask(aligned[key], pad))
            starts, stops = starts.maximum(leading), stops.minimum(length - trailing)
        if key in pad_values:  # these stand if the guesses leave nothing
            spans = _spans(starts, stops, spans)
    for tensor in inputs.values():
        if are_lengths(tensor, inputs[name]) and not starts.any():
            stops = stops.minimum(tensor.cpu())
    return _spans(starts, stops, spans)


def _spans(starts: Tensor, stops: Tensor, if_empty: list[range]) -> list[range]:
    return [range(a, b) or other for a, b, other in zip(starts.tolist(), stops.tolist(), if_empty)]


def _guess_pad_value(tensor: Tensor) -> float | None:
    if tensor.dim() > 2 or not is_mask(tensor):
        return 0 if tensor.is_floating_point() or tensor.is_complex() else int(tensor.min())
    flips = (tensor[:, 1:] != tensor[:, :-1]).sum(1)
    if flips.max() != 1:
        return None  # a padding mask flips once in a padded row
    unpadded = tensor[flips == 0]
    if len(unpadded):
        return tensor[tensor != unpadded[0, 0]][0].item()
    return tensor[0, -1].item() if tensor.dtype is torch.bool else tensor.min().item()


def with_examples(inputs: Inputs, size: int, rows: list[int]) -> Inputs:
    """Pick these rows from each input whose first axis has this size."""
    return {key: x[rows] if x.shape[:1] == (size,) else x for key, x in inputs.items()}


def truncated(inputs: Inputs, name: str, length: int) -> Inputs:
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


def perturbed(tensor: Tensor, where: tuple[slice, ...], pad: float | None) -> Tensor:
    """Return a copy with other valid values at `where`: the neighbours' along its last axis."""
    other = tensor.roll(1, len(where) - 1)
    unchanged = other == tensor
    if pad is not None:
        unchanged |= other == pad
        other = torch.where(unchanged, tensor, other)
    # Any token fits anywhere in a sequence, but each column of a table may have its own range.
    if unchanged[where].all() or (len(where) > 1 and tensor.dim() == 2):
        other = torch.where(unchanged, _other_values(tensor, pad), other)
    if pad is not None:
        is_padding = padding_mask(tensor, pad).to(tensor.device)
        other[is_padding] = tensor[is_padding]
    result = tensor.clone()
    result[where] = other[where]
    return result


def _other_values(tensor: Tensor, pad: float | None) -> Tensor:
    """Mix floats with noise, and replace each integer by the next that occurs in the tensor."""
    if tensor.is_floating_point() or tensor.is_complex():  # stays positive, or within 0 and 1
        noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
        return (tensor + noise.to(tensor)) / 2
    numbers = tensor.long().contiguous()
    values: Tensor = torch.unique(numbers)
    values = values if pad is None else values[values != pad]
    if len(values) < 2:
        return torch.where(numbers > 0, numbers - 1, numbers + 1).to(tensor.dtype)
    return values[(torch.searchsorted(values, numbers) + 1) % len(values)].to(tensor.dtype)
