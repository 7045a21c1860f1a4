"""Looks at tensors for zeros, infinities and NaNs without making a GPU wait."""

from __future__ import annotations

import collections
import math

import torch
from torch import Tensor

from .._tape import Level
from . import compat


class Probes:
    """Raises `target.attribute` to the level of each tensor, once `settle` is called."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact  # otherwise only zero is told from all else
        self._pending: list[tuple[object, str, Tensor, Tensor]] = []

    def look(self, tensor: Tensor, target: object, attribute: str) -> None:
        try:
            level = self._start(tensor, target, attribute)
        except Exception:  # noqa: BLE001 - an exotic tensor, and this may be a backward pass
            level = Level.FINITE
        _raise_to(level, target, attribute)

    def settle(self) -> None:
        """Fetch all the results, with one transfer for each device and dtype."""
        groups = collections.defaultdict(list)
        for probe in self._pending:
            groups[probe[2].device, probe[2].dtype].append(probe)
        self._pending = []
        for probes in groups.values():
            bounds = torch.stack([bound for probe in probes for bound in probe[2:]]).tolist()
            for (target, attribute, _, _), low, high in zip(probes, bounds[::2], bounds[1::2]):
                _raise_to(_level(low, high), target, attribute)

    def _start(self, tensor: Tensor, target: object, attribute: str) -> Level:
        # Autograd would no longer add in place to a gradient whose storage Python has seen.
        is_batched = not compat.has_storage(tensor) and not tensor.is_sparse
        if type(tensor) not in (Tensor, torch.nn.Parameter) or is_batched:
            return Level.FINITE
        if tensor.requires_grad:
            tensor = tensor.data  # unlike detach(), this leaves a view's history alone
        if tensor.is_sparse:
            tensor = tensor._values()
        if tensor.is_complex():
            tensor = tensor.abs()
        if tensor.is_meta or not tensor.is_floating_point():
            return Level.FINITE
        if tensor.numel() == 0:
            return Level.ZERO
        if not self._exact and tensor.is_cpu and _starts_with_nonzero(tensor):
            return Level.FINITE
        try:
            low, high = torch.aminmax(tensor)
        except RuntimeError:  # older CPU builds lack it in half precision
            low, high = torch.aminmax(tensor.float())
        self._pending.append((target, attribute, low, high))
        return Level.ZERO


def _starts_with_nonzero(tensor: Tensor) -> bool:
    """On a CPU there is nothing to wait for, and the first few values nearly always settle it."""
    if tensor.as_strided((), ()).item() != 0:
        return True
    if not tensor.is_contiguous():
        return False
    flat, count = tensor.view(-1), 4096
    while count < len(flat):
        if flat[:count].count_nonzero().item():
            return True
        count *= 16
    return False


def _level(low: float, high: float) -> Level:
    if math.isnan(low) or math.isnan(high):
        return Level.NAN
    if math.isinf(low) or math.isinf(high):
        return Level.INFINITE
    return Level.FINITE if low or high else Level.ZERO


def _raise_to(level: Level, target: object, attribute: str) -> None:
    known = getattr(target, attribute)
    if known is None or level > known:
        setattr(target, attribute, level)
