"""Which weights an optimizer moves, and its settings and state. Nothing waits for a device."""

from __future__ import annotations

import collections
import inspect
import numbers
from enum import Enum
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import held_by
from ..._capture.tensors import size_of
from ..._data.updates import OptimizerStep
from .weights import Weight, weights_of


class Holds(Enum):
    """What an optimizer holds of a model."""

    OWN = "the weights themselves, or none of them"
    COPIES = "master copies, which stand for known weights"
    SHARDS = "this rank's parts of the weights"
    UNKNOWN = "tensors that may stand for any weights"


class MasterCopies(NamedTuple):
    """How a trainer names an optimizer whose groups hold copies of the `originals`."""

    param_groups: Sequence[Any]
    originals: Sequence[Tensor]


class Holding(NamedTuple):
    """One optimizer's row of the table."""

    kind: Holds
    tensors: list[Tensor]  # all that it moves: what it holds, and the originals of its copies
    weights: list[Weight]  # the model's among them


class OptimizerTable:
    """Decides which of the models' weights each optimizer moves.

    A tensor that an optimizer holds and the models don't is *foreign*. It is a copy if it has a
    gradient at the step although the step never read it, since that gradient was handed to it.
    Otherwise it is another model's weight, or one that was replaced.
    """

    def __init__(self) -> None:
        self.weights: list[Weight] = []
        self.read: set[int] = set()  # the ids of the leaves that the recorded step has read
        self.named: Sequence[Any] = ()  # all the optimizers, if a trainer knows them
        self.stepped: dict[tuple[int, ...], Holding] = {}  # by the ids of what each holds
        self._by_parameter: dict[int, list[Weight]] = {}

    def list_weights(self, models: Iterable[nn.Module]) -> None:
        """List the models' weights anew. One that was listed before stays the same object."""
        known = {each.key: each for each in self.weights}
        self.weights = [known.get(each.key, each) for each in weights_of(models)]
        self._by_parameter = collections.defaultdict(list)
        for weight in self.weights:
            self._by_parameter[id(weight.parameter)].append(weight)

    def note_step(self, optimizer: Optimizer) -> Holding:
        """Return the row of an optimizer that has just stepped."""
        key = _key(optimizer)
        self.stepped[key] = self._look_at(optimizer, has_stepped=True)
        return self.stepped[key]

    def holding(self, optimizer: Any) -> Holding:
        return self.stepped.get(_key(optimizer)) or self._look_at(optimizer, has_stepped=False)

    def holdings(self) -> list[Holding]:
        """Return the rows of the named optimizers, and of those that have stepped."""
        return [*map(self.holding, self.named), *self.stepped.values()]

    def _look_at(self, optimizer: Any, has_stepped: bool) -> Holding:
        held = list(held_by([optimizer]))
        foreign = [each for each in held if id(each) not in self._by_parameter]
        originals: Sequence[Tensor] = ()
        kind = Holds.OWN
        if foreign and (originals := self._named_originals(foreign[0])):
            kind = Holds.COPIES
        elif foreign and not has_stepped:
            kind = Holds.UNKNOWN
        elif any(map(self._is_copy, foreign)):
            originals = self._as_large_as(foreign)
            kind = Holds.COPIES if originals else Holds.UNKNOWN
        tensors = [*held, *originals]
        weights = dict.fromkeys(w for each in tensors for w in self._by_parameter.get(id(each), ()))
        if kind is Holds.OWN and any(each.select is not None for each in weights):
            kind = Holds.SHARDS
        return Holding(kind, tensors, list(weights))

    def _named_originals(self, copy: Tensor) -> Sequence[Tensor]:
        for each in self.named:
            if isinstance(each, MasterCopies) and id(copy) in _key(each):
                return each.originals
        return ()

    def _is_copy(self, tensor: Tensor) -> bool:
        if id(tensor) in self.read or tensor.grad is None:
            return False
        if not tensor.is_cpu or any(each.is_16_bit for each in self.weights):
            return True
        return bool(tensor.grad.any())  # `zero_grad` may leave zeros on a replaced weight

    def _as_large_as(self, copies: list[Tensor]) -> list[Tensor]:
        """Return the trainable weights, or the 16-bit ones, if they have as many elements."""
        trainable = [each for each in self.weights if each.parameter.requires_grad]
        for weights in (trainable, [each for each in trainable if each.is_16_bit]):
            parameters = list({id(each.parameter): each.parameter for each in weights}.values())
            if sum(map(size_of, parameters)) == sum(map(size_of, copies)):
                return parameters
        return []


def _key(optimizer: Any) -> tuple[int, ...]:
    """Return what an optimizer has in common with a trainer's wrapper around it."""
    return tuple(map(id, held_by([optimizer])))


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
