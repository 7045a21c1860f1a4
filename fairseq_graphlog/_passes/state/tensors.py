"""Saves one tensor, and restores it."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._capture.compat import private


class SavedTensor:
    """A tensor's storage, layout and gradient. Its values are copied only by `copy_values`."""

    __slots__ = ("data", "grad", "layout", "requires_grad", "tensor", "values", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.data = tensor.data  # an alias, which outlives `tensor.data = ...`
        self.layout = _layout(tensor)
        self.requires_grad = tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None
        self.version = private.version_of(tensor)
        self.values: Tensor | None = None

    def copy_values(self) -> None:
        if self.values is None and not self.data.is_meta:
            self.values = self.data.clone()

    def is_lost(self) -> bool:
        """Tell whether it was written to before its values were copied."""
        was_written = private.version_of(self.tensor) != self.version
        return was_written and self.values is None and not self.data.is_meta

    def restore(self) -> bool:
        """Restore the tensor, and tell whether its values had changed."""
        tensor, data, values = self.tensor, self.data, self.values
        changed = values is not None and not _same_values(values, data)
        if values is not None and changed:
            with torch.inference_mode(data.is_inference()):
                _without_repeats(data, data).copy_(_without_repeats(values, data))
        if _layout(tensor) != self.layout:
            tensor.data, changed = data, True
        if not (self.requires_grad or tensor.is_leaf) and private.base_of(tensor) is None:
            tensor.detach_()  # a buffer that was updated in place from an activation
        if tensor.is_leaf:
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            if tensor.grad is not self.grad:
                tensor.grad = self.grad
        return changed


def storage_key(tensor: Tensor) -> int:
    """Return a number that the tensors with this one's storage share."""
    storage = private.storage_of(tensor)
    return id(tensor) if storage is None else int(private.address_of(storage))


def _layout(tensor: Tensor) -> tuple[object, ...]:
    """Return the `storage_key`, followed by how the values lie in that storage."""
    key = storage_key(tensor)
    if key == id(tensor) or tensor.is_nested:
        return (key,)
    return key, tensor.dtype, tensor.shape, tensor.stride()


def _without_repeats(tensor: Tensor, like: Tensor) -> Tensor:
    """Cut the axes along which `like` is expanded to size 1, or torch refuses to write to it."""
    strides = like.stride() if like.layout is torch.strided and not like.is_nested else ()
    for dim, stride in enumerate(strides):
        if not stride and tensor.shape[dim]:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _same_values(one: Tensor, other: Tensor) -> bool:
    try:
        return one.equal(other) or bool(((one == other) | (one.isnan() & other.isnan())).all())
    except RuntimeError:  # sparse tensors
        return False
