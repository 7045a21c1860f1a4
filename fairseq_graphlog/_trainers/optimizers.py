"""Hands a trainer's optimizers to the checks, but only if they can be taken at their word."""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
from torch import nn


class Groups(NamedTuple):
    """What the checks read of an optimizer."""

    param_groups: Sequence[Any]


def trusted_optimizers(
    optimizers: Iterable[Any], *models: nn.Module
) -> Callable[[], Sequence[Any]] | None:
    """Return `Settings.optimizers`, or None where an optimizer may hold copies of the weights."""
    weights = [weight for model in models for weight in model.parameters()]
    own = set(map(id, weights))
    may_have_copies = any(each.dtype in (torch.float16, torch.bfloat16) for each in weights)
    found = []
    for optimizer in optimizers:
        groups = list(getattr(optimizer, "param_groups", ()))
        are_own = [id(each) in own for group in groups for each in group["params"]]
        # Among own weights, a stranger is one that the model has since replaced.
        if not any(are_own) or (may_have_copies and not all(are_own)):
            return None
        found.append(Groups(groups))
    return (lambda: found) if found else None
