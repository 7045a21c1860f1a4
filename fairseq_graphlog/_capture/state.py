"""Puts back what a call changed in a model."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Iterator, Sequence

import torch
from torch import Tensor, nn

from .._log import logger
from .compat import private, shards, wrappers
from .tensors import is_lazy

_PLAIN_VALUES = (bool, int, float, str, type(None))
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))
_TORCHS_STORES = tuple(name for name, value in vars(nn.Module()).items() if isinstance(value, dict))
_MAX_ITEMS = 1000


def own_objects(module: nn.Module) -> Iterator[Any]:
    """Yield what a module keeps beside torch's own attributes, also in a list or a dict."""
    attributes = vars(module)
    for name in attributes.keys() - _TORCHS_ATTRIBUTES:
        value = attributes[name]
        if type(value) in (list, tuple, dict):
            yield from itertools.islice(
                value.values() if type(value) is dict else value, _MAX_ITEMS
            )
        elif type(value) not in _PLAIN_VALUES:
            yield value


class _SavedTensor:
    """A tensor as it was. Its values are copied only when asked."""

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
                _without_repeats(data, data).copy_(_without_repeats(values, data))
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


class _SavedModule:
    """What a module held, by reference."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.kind = type(module)
        self.attributes = vars(module).copy()
        self.parameters = dict(private.parameters_of(module).items())
        self.buffers = dict(private.buffers_of(module).items())
        self.tensors = [each for each in own_objects(module) if isinstance(each, Tensor)]
        self._filled = {
            name: dict(store)
            for name in (_TORCHS_STORES if self.parameters else ())
            if (store := self.attributes.get(name)) and isinstance(store, dict)
        }

    def restore_structure(self) -> None:
        """Pruning and its kin move a weight, and add hooks, buffers or a class that compute it."""
        self.module.__class__ = self.kind
        vars(self.module).clear()
        vars(self.module).update(self.attributes)
        for name in _TORCHS_STORES:
            if isinstance(store := self.attributes.get(name), dict):
                store.clear()
                store.update(self._filled.get(name, {}))


class ModelState:
    """Buffers are copied at once; a parameter or gradient only just before a write to it."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        layers = [wrappers.layers_of(module) for module in modules]
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(shards.sharding_kept(layers))
        # Sharding swaps these weights and their storage itself, and must find them as it left them.
        slots = [slot for slot in shards.find_slots(layers) if slot.is_sharded]
        managed = {id(each) for slot in slots for each in (slot.shard, *slot.stand_ins())}
        self._modules = [_SavedModule(each[0]) for each in layers if len(each) == 1]
        self._saved: dict[int, _SavedTensor] = {}
        self._by_storage: dict[int, list[_SavedTensor]] = {}
        self._gradients: list[_SavedTensor] = []
        for module in self._modules:
            for tensor in (*module.parameters.values(), *module.tensors):
                if tensor is not None and id(tensor) not in managed:
                    saved = self._save(tensor)
                    if saved is not None and (gradient := self._save(saved.grad)) is not None:
                        self._gradients.append(gradient)
            for buffer in module.buffers.values():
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
        self._undo.close()
        changed = {key for key, saved in self._saved.items() if saved.restore()}
        for each in self._modules:
            self._restore_module(each, changed)

    def _restore_module(self, saved: _SavedModule, changed: set[int]) -> None:
        module, attributes = saved.module, saved.attributes
        if "training" in attributes:
            vars(module)["training"] = attributes["training"]
        now = private.parameters_of(module)
        moved = [name for name in saved.parameters if name not in now]
        if moved and any(id(saved.parameters[name]) in self._saved for name in moved):
            saved.restore_structure()
        was_changed = False
        stores = (now, private.buffers_of(module), vars(module))
        for store, before in zip(
            stores, (saved.parameters, saved.buffers, attributes if saved.tensors else {})
        ):
            for name, tensor in before.items():
                if id(tensor) not in self._saved:
                    continue  # what a first call creates stays
                if store is vars(module) and not tensor.numel():
                    continue  # an empty attribute stands for a cache that is yet to be made
                if name not in store or store[name] is not tensor:
                    store[name], was_changed = tensor, True
                was_changed |= id(tensor) in changed
                self._warn_if_lost(module, name, self._saved[id(tensor)])
        if was_changed:
            # A flag such as `initialised` must agree with the tensors that it describes.
            vars(module).update({k: v for k, v in attributes.items() if type(v) in _PLAIN_VALUES})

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


def _without_repeats(tensor: Tensor, like: Tensor) -> Tensor:
    """An expanded tensor refuses to be written, since its elements share their memory."""
    strides = like.stride() if like.layout is torch.strided and not like.is_nested else ()
    for dim, stride in enumerate(strides):
        if not stride and tensor.shape[dim]:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _same_values(one: Tensor, other: Tensor) -> bool:
    try:
        return torch.equal(one, other) or bool(
            ((one == other) | (one.isnan() & other.isnan())).all()
        )
    except RuntimeError:  # sparse tensors
        return False
