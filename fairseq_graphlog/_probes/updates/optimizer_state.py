"""Reads an optimizer's settings and state, without waiting for a device."""

from __future__ import annotations

import inspect
import numbers
from typing import Any, Iterable, Mapping

from torch import Tensor
from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import held_by
from ..._data.updates import OptimizerStep


def describe_optimizer(optimizer: Optimizer, source: str, location: str) -> OptimizerStep:
    step = OptimizerStep(type(optimizer).__name__, source, location)
    groups = [group for group in optimizer.param_groups if group["params"]]
    step.rate = _largest(_number(group.get("lr")) for group in groups)
    step.scheduled_rate = _largest(_number(group.get("initial_lr")) for group in groups)
    decay = _largest(_number(group.get("weight_decay", 0)) for group in groups)
    step.decay = (step.rate or 0) * (decay or 0)
    step.searches = _needs_closure(type(optimizer))
    values = [each for each in _first_state(optimizer).values() if isinstance(each, Tensor)]
    step.state_tensors = sum(each.dim() > 0 for each in values)
    return step


def fingerprint(optimizer: Optimizer) -> object:
    """Return a value that changes when the optimizer counts a step or writes to its state."""
    values = _first_state(optimizer).values()
    return [private.version_of(x) if isinstance(x, Tensor) else _number(x) for x in values]


def learning_rates(optimizers: Iterable[Any]) -> tuple[float, ...]:
    """Return the rate of each parameter group, or nothing if one is not known on the host."""
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return _all_known(_number(group.get("lr")) for group in groups)


def steps_taken(optimizer: Optimizer) -> int:
    """Return the count that most optimizers keep, or else 0."""
    return int(_number(_first_state(optimizer).get("step")) or 0)


@private.cached_by_class
def _needs_closure(kind: Any) -> bool:
    closure = inspect.signature(kind.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _first_state(optimizer: Optimizer) -> Mapping[str, Any]:
    states = map(getattr(optimizer, "state", {}).get, held_by([optimizer]))
    return next((each for each in states if isinstance(each, dict) and each), {})


def _number(value: object) -> float | None:
    """Return a setting's value, or None if it is no number or lies on a device."""
    if isinstance(value, Tensor):
        with private.disable_torch_function():  # a step may be being recorded
            return float(value.data) if value.is_cpu and value.numel() == 1 else None
    return float(value) if isinstance(value, (float, numbers.Real)) else None


def _all_known(values: Iterable[float | None]) -> tuple[float, ...]:
    """Return nothing if any is unknown."""
    listed = list(values)
    known = tuple(each for each in listed if each is not None)
    return known if len(known) == len(listed) else ()


def _largest(values: Iterable[float | None]) -> float | None:
    return max(_all_known(values), default=None)
