"""Describing a tensor, and referring to one without keeping it alive."""

from __future__ import annotations

import functools
import weakref
from typing import Callable, Sequence

import torch
from torch import Tensor, nn

from .._data.graph import Node, Shape
from .compat import private

_PLAIN = (Tensor, nn.Parameter)
_LAZY = nn.parameter.UninitializedTensorMixin  # type: ignore[attr-defined]


def shape_of(tensor: Tensor) -> Shape:
    if tensor.is_nested:
        return None
    if type(tensor) in _PLAIN:
        return tuple(tensor.shape)
    return None if is_lazy(tensor) else tuple(map(int, tensor.shape))  # sizes may be symbolic


def size_of(tensor: Tensor) -> int:
    return 0 if isinstance(tensor, _LAZY) else tensor.numel()


def parameter_devices(modules: Sequence[nn.Module]) -> set[torch.device]:
    return {
        p.device
        for module in modules
        for p in private.parameters_of(module).values()
        if p is not None
    }


def is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)  # which is slow


def is_lazy(tensor: Tensor) -> bool:
    return isinstance(tensor, _LAZY)


@functools.lru_cache(maxsize=None)
def short_name(value: torch.dtype | torch.device) -> str:
    return str(value).replace("torch.", "")


def describe(node: Node, outputs: Sequence[Tensor]) -> None:
    """Give a node the shapes, dtypes and device of its outputs."""
    if len(outputs) == 1:
        (only,) = outputs
        shape = only.shape if type(only) in _PLAIN and not only.is_nested else shape_of(only)
        node.shapes, node.dtypes, node.device = _shared(shape, only.dtype, only.device)
    elif outputs:
        node.shapes = tuple(map(shape_of, outputs))
        node.dtypes = tuple([short_name(each.dtype) for each in outputs])
        node.device = short_name(outputs[0].device)


@functools.lru_cache(maxsize=1024)
def _shared(
    shape: Shape, dtype: torch.dtype, device: torch.device
) -> tuple[tuple[Shape], tuple[str], str]:
    """Return the same tuples for nodes that look alike, which makes a large graph smaller."""
    return (None if shape is None else tuple(shape),), (short_name(dtype),), short_name(device)


@functools.lru_cache(maxsize=1024)
def shared_shape(shape: Shape) -> Shape:
    """Return the same tuple for equal shapes."""
    return shape


def reference(tensor: Tensor) -> Callable[[], Tensor | None]:
    """Refer to a tensor weakly, unless it is a parameter: `swap_tensors` would refuse that."""
    return (lambda: tensor) if is_parameter(tensor) else weakref.ref(tensor)
