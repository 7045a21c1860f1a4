"""Decides whether a trainer's optimizers can be compared with the model's weights."""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
from torch import nn


class ParamGroups(NamedTuple):
    """The part of an optimizer that the checks read."""

    param_groups: Sequence[Any]


def checkable_optimizers(
    optimizers: Iterable[Any], *models: nn.Module
) -> Callable[[], Sequence[Any]] | None:
    """Return a value for `Settings.optimizers`: None if one may hold copies of the weights."""
    weights = [weight for model in models for weight in model.parameters()]
    own = set(map(id, weights))
    may_have_copies = any(each.dtype in (torch.float16, torch.bfloat16) for each in weights)
    found = []
    for optimizer in optimizers:
        groups = list(getattr(optimizer, "param_groups", ()))
        are_own = [id(each) in own for group in groups for each in group["params"]]
        # Unless it may be a master copy, an unknown weight is one that the model has replaced.
        if not any(are_own) or (may_have_copies and not all(are_own)):
            return None
        found.append(ParamGroups(groups))
    return (lambda: found) if found else None
