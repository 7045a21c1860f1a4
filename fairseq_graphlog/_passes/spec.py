"""What is known of a batch: which input is causal, and how inputs are padded."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import torch
from torch import Tensor

from .._data.graph import format_shape
from .._data.messages import InputError


class BatchSpec(NamedTuple):
    """The roles of a batch's inputs, which go by their full paths, as in `batch/tokens`."""

    causal: str | None
    pad_values: Mapping[str, float]
    left_padded: frozenset[str] = frozenset()  # decides the side if the batch has no padding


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
