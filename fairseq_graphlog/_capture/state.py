"""Puts back what a call changed in a model and in the random generators."""

from __future__ import annotations

import contextlib
import random
import sys
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from .._log import logger
from .compat import private
from .tensors import is_lazy, parameter_devices

_PLAIN_VALUES = (bool, int, float, str)


@contextlib.contextmanager
def generators_kept(modules: Sequence[nn.Module]) -> Iterator[None]:
    numpy = sys.modules.get("numpy")
    devices = parameter_devices(modules)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        restore.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        if numpy is not None:
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        for device in devices:
            backend = getattr(torch, device.type, None)
            if backend is not None and hasattr(backend, "get_rng_state"):
                restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        for module in modules:
            for value in vars(module).values():
                if type(value) is torch.Generator:
                    restore.callback(value.set_state, value.get_state())
        yield


class _SavedTensor:
    __slots__ = ("data", "grad", "requires_grad", "tensor", "values", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.data = tensor.data  # an alias, which outlives `tensor.data = ...`
        self.requires_grad = tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None
        self.version = private.version_of(tensor)
        self.values: Tensor | None = None

    def copy_values(self) -> None:
        if self.values is None and not self.data.is_meta:
            self.values = self.data.clone()

    def restore(self) -> bool:
        """Put the tensor back, and tell whether its values had changed."""
        tensor, data, values = self.tensor, self.data, self.values
        changed = values is not None and not _same_values(values, data)
        if values is not None and changed:
            with torch.inference_mode(data.is_inference()):
                data.copy_(values)
        if _layout(tensor) != _layout(data):
            tensor.data, changed = data, True
        if (
            not self.requires_grad
            and tensor.grad_fn is not None
            and private.base_of(tensor) is None
        ):
            tensor.detach_()  # a buffer that was updated in place from an activation
        if tensor.is_leaf:
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad_(self.requires_grad)
            if tensor.grad is not self.grad:
                tensor.grad = self.grad
        return changed


class ModelState:
    """Buffers are copied at once; a parameter or gradient only just before a write to it."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = [
            (
                module,
                vars(module).copy(),
                dict(private.parameters_of(module)),
                dict(private.buffers_of(module)),
            )
            for module in modules
        ]
        self._saved: dict[int, _SavedTensor] = {}
        self._by_storage: dict[int, list[_SavedTensor]] = {}
        self._gradients: list[_SavedTensor] = []
        for _, _, parameters, buffers in self._modules:
            for tensor in parameters.values():
                saved = self._save(tensor)
                if saved is not None and (gradient := self._save(saved.grad)) is not None:
                    self._gradients.append(gradient)
            for buffer in buffers.values():
                if (saved := self._save(buffer)) is not None:
                    saved.copy_values()

    def before_write(self, tensors: Sequence[Tensor]) -> None:
        with private.unobserved():
            for tensor in tensors:
                for saved in self._by_storage.get(_storage_key(tensor), ()):
                    saved.copy_values()

    def before_backward(self) -> None:
        for saved in self._gradients:
            saved.copy_values()

    def restore(self) -> None:
        changed = {key for key, saved in self._saved.items() if saved.restore()}
        for module, attributes, parameters, buffers in self._modules:
            if "training" in attributes:
                vars(module)["training"] = attributes["training"]
            was_changed = False
            stores: Any = (
                (private.parameters_of(module), parameters),
                (private.buffers_of(module), buffers),
            )
            for store, before in stores:
                for name, tensor in before.items():
                    if tensor is None or id(tensor) not in self._saved:
                        continue  # what a first call creates stays
                    if name not in store or store[name] is not tensor:
                        store[name], was_changed = tensor, True
                    was_changed |= id(tensor) in changed
                    self._warn_if_lost(module, name, self._saved[id(tensor)])
            if was_changed:
                # A flag such as `initialised` must agree with the tensors that it describes.
                plain = {k: v for k, v in attributes.items() if type(v) in _PLAIN_VALUES}
                vars(module).update(plain)

    def _save(self, tensor: Tensor | None) -> _SavedTensor | None:
        if tensor is None or is_lazy(tensor) or id(tensor) in self._saved:
            return None
        saved = self._saved[id(tensor)] = _SavedTensor(tensor)
        self._by_storage.setdefault(_storage_key(tensor), []).append(saved)
        return saved

    @staticmethod
    def _warn_if_lost(module: nn.Module, name: str, saved: _SavedTensor) -> None:
        was_written = private.version_of(saved.tensor) != saved.version
        if was_written and saved.values is None and not saved.data.is_meta:
            logger.warning(
                "%s.%s was written to by code that cannot be watched, and was not put back",
                type(module).__name__,
                name,
            )


def _storage_key(tensor: Tensor) -> int:
    storage = private.storage_of(tensor)
    return id(tensor) if storage is None else int(private.address_of(storage))


def _layout(tensor: Tensor) -> object:
    storage = private.storage_of(tensor)
    if storage is None or tensor.is_nested:
        return None
    return private.address_of(storage), tensor.dtype, tensor.shape, tensor.stride()


def _same_values(one: Tensor, other: Tensor) -> bool:
    try:
        return torch.equal(one, other)
    except RuntimeError:  # sparse tensors
        return False
