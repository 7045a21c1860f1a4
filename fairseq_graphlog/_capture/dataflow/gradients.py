"""Tells work on the weights' gradients, such as clipping, from the model's own work."""

from __future__ import annotations

import weakref
from typing import Iterable, Sequence

import torch
from torch import Tensor


class GradientTensors:
    """The `.grad` of each parameter that was asked for it, and all that was computed from those."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.is_empty = True

    def __contains__(self, tensor: Tensor) -> bool:
        return self._known.get(id(tensor)) is tensor

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if not tensor.requires_grad:  # with create_graph, a gradient is part of the model
                self._known[id(tensor)] = tensor
                self.is_empty = False

    def forget(self, tensor: Tensor) -> None:
        self._known.pop(id(tensor), None)

    def are_operands(self, read: Sequence[Tensor], written: Sequence[Tensor]) -> bool:
        """Tell whether an op works on gradients, and autograd does not follow its result."""
        if torch.is_grad_enabled() and any(each.requires_grad for each in read):
            return False
        return any(each in self for each in (*read, *written))
