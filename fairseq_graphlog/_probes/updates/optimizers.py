"""A model's weights, samples of them, and the table of which each optimizer moves.

Nothing here waits for a device.
"""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import math
import numbers
from enum import Enum
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..._capture.compat import private, shards, wrappers
from ..._capture.compat.optimizers import held_by
from ..._capture.tensors import size_of
from ..._data.updates import Line, OptimizerStep
from ..summaries import Reading, in_memory_order, is_dense_float32, plain_values

# Elements. The first gives a dense weight's change to a few percent. The second is for an
# embedding, whose estimate stays rough if few of its rows change.
_SAMPLE_SIZE, _TABLE_SAMPLE_SIZE = 4096, 2**18
_SAMPLE_SHARE = 1 / 256  # of a large weight: a batch may change only a few of an embedding's rows
_RUN = 8
_COARSER = 15  # for a gradient, of which only the rough size matters. Each element is a cache miss


class Sample(NamedTuple):
    """A copy of evenly spaced elements of a tensor, in float32 or wider."""

    values: Tensor
    total: int  # the tensor's number of elements
    layout: object  # samples with the same one are of the same elements


class Weight:
    """A parameter, or this rank's part of a sharded weight."""

    def __init__(
        self,
        parameter: Tensor,
        module: nn.Module,
        name: str,
        select: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.parameter = parameter  # as an optimizer would hold it
        self.module, self.name = module, name
        self.select = select  # from a shard to this weight's elements
        self.key = id(parameter), id(module), name

    @property
    def is_16_bit(self) -> bool:
        return self.parameter.dtype in (torch.float16, torch.bfloat16)

    @property
    def is_empty(self) -> bool:
        """Tell whether it has no elements, or only other ranks have. ZeRO-3 merely hides them."""
        if self.select is not None:
            return not self.select(self.parameter).numel()
        return not size_of(self.parameter) and shards.partitioned_shape(self.parameter) is None

    def sample(self) -> Sample | None:
        return self._sample(self.parameter, is_coarse=False)

    def sample_quickly(self) -> Sample | None:
        """Take runs of neighbours, which share a cache line. Of a table, few rows may change."""
        tensor = self.parameter
        if self.select is None and isinstance(self.module, (nn.Embedding, nn.EmbeddingBag)):
            return sample_of(tensor, is_coarse=False, size=_TABLE_SAMPLE_SIZE)
        if self.select or not (is_dense_float32(tensor) and tensor.is_cpu):
            return self.sample()
        count, values = tensor.numel(), tensor.data
        if (spacing := _spacing(count)) > 1:
            values = values.as_strided((count // (spacing * _RUN), _RUN), (spacing * _RUN, 1))
        return Sample(values.clone(), count, (tensor.shape, _RUN))

    def sample_gradient(self) -> Sample | None:
        """That of a 16-bit weight has the weight's own elements, to show which rounded away."""
        gradient = self.parameter.grad
        return None if gradient is None else self._sample(gradient, not self.is_16_bit)

    def _sample(self, tensor: Tensor, is_coarse: bool) -> Sample | None:
        if self.select is None:
            return sample_of(tensor, is_coarse)
        part = sample_of(self.select(tensor), is_coarse)
        # While it is gathered, the same slice of a flat parameter holds other weights.
        return part and part._replace(layout=(part.layout, tensor.shape))


def weights_of(models: Iterable[nn.Module]) -> list[Weight]:
    """List the weights of these models, a tied one once."""
    modules = dict.fromkeys(each for model in models for each in model.modules())
    managed = shards.find_managed_weights(map(wrappers.chain_of, modules))
    sharded = [Weight(w.shard, *w.owners[0], w.select) for w in managed if w.is_sharded]
    taken = {(id(module), name) for each in managed for module, name in each.owners}
    plain: dict[int, Weight] = {}
    for module in modules:
        for name, each in private.parameters_of(module).items():
            if not (each is None or (id(module), name) in taken or shards.is_flat(each)):
                plain.setdefault(id(each), Weight(each, module, name))
    return [*plain.values(), *sharded]


def sample_of(tensor: Tensor, is_coarse: bool, size: int = _SAMPLE_SIZE) -> Sample | None:
    """Return None if the tensor has no dense floating-point values to read."""
    values = None if tensor.is_sparse else plain_values(tensor)
    if values is None or not (
        values.numel() and (values.is_floating_point() or values.is_complex())
    ):
        return None
    spacing = _spacing(values.numel(), size)
    spacing *= _COARSER if is_coarse and spacing > 1 else 1
    picked = in_memory_order(values)[::spacing]
    copy = picked.float() if picked.element_size() < 4 else picked.clone()
    return Sample(copy, values.numel(), (values.shape, values.stride(), values.device, spacing))


def joined(samples: Sequence[Sample | None]) -> Tensor | None:
    """Join the samples that lie on the first one's device."""
    parts = [each.values for each in samples if each is not None]
    return torch.cat([x for x in parts if x.device == parts[0].device]) if parts else None


@functools.lru_cache(maxsize=1024)
def _spacing(count: int, size: int = _SAMPLE_SIZE) -> int:
    """Return a stride with no factor of any axis, so that all rows and columns take turns."""
    least = max(count // max(size, int(count * _SAMPLE_SHARE)), 1)
    return next(each for each in itertools.count(least) if math.gcd(each, count) == 1)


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
        self.unstepped: Mapping[Any, Line] = {}  # a script's that have yet to, and their origins
        self.stepped: dict[tuple[int, ...], Holding] = {}  # by the ids of what each holds
        self._have_stepped: set[tuple[int, ...]] = set()  # in earlier updates too
        self._by_parameter: dict[int, list[Weight]] = {}
        self._gradients: dict[int, object] = {}  # the state of each foreign tensor's at its step
        self._earlier_gradients: dict[int, object] = {}

    def begin_update(self, named: Sequence[Any]) -> None:
        self.named, self.stepped, self.unstepped = named, {}, {}
        self._earlier_gradients, self._gradients = self._gradients, {}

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
        self._have_stepped.add(key)
        self.stepped[key] = self._look_at(optimizer, has_stepped=True)
        return self.stepped[key]

    def holding(self, optimizer: Any) -> Holding:
        return self.stepped.get(_key(optimizer)) or self._look_at(optimizer, has_stepped=False)

    def holdings(self) -> list[Holding]:
        """Return the rows of the named optimizers, and of those that have stepped."""
        return [*map(self.holding, self.named), *self.stepped.values()]

    @property
    def lacks_a_step(self) -> bool:
        return len(self.named) > 1 and any(_key(each) not in self.stepped for each in self.named)

    def idle(self) -> Iterator[tuple[Line, Holding]]:
        """Yield the optimizers with weights to train that are not known to have ever stepped."""
        named = {x: Line(type(x).__name__) for x in self.named if isinstance(x, Optimizer)}
        for optimizer, built in {**named, **self.unstepped}.items():
            if not (_key(optimizer) in self._have_stepped or _first_state(optimizer)):
                holding = self.holding(optimizer)
                is_ours = holding.weights or optimizer not in named  # or it may hold copies
                if is_ours and any(each.requires_grad for each in holding.tensors):
                    yield built, holding

    def _look_at(self, optimizer: Any, has_stepped: bool) -> Holding:
        held = list(held_by([optimizer]))
        foreign = [each for each in held if id(each) not in self._by_parameter]
        originals: Sequence[Tensor] = ()
        kind = Holds.OWN
        if foreign and (originals := self._named_originals(foreign[0])):
            kind = Holds.COPIES
        elif foreign and not has_stepped:
            kind = Holds.UNKNOWN
        elif sum(map(self._is_copy, foreign)):  # of each, since it remembers their gradients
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
        values = plain_values(tensor.grad) if tensor.is_cpu else None
        if any(each.is_16_bit for each in self.weights):
            return True
        state = (
            id(tensor.grad),
            private.version_of(tensor.grad),
            values is None or values.sum().item(),
        )
        self._gradients[id(tensor)] = state
        if self._earlier_gradients.get(id(tensor)) == state:
            return False  # nothing clears the last gradient of a weight that was replaced
        if values is None:
            return True
        return bool(values.any())  # `zero_grad` may leave zeros on a replaced weight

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
    step.rate = _largest(map(rate_of, groups))
    step.scheduled_rate = _largest(_number(group.get("initial_lr")) for group in groups)
    decay = _largest(_number(group.get("weight_decay", 0)) for group in groups)
    step.decay = (step.rate or 0) * (decay or 0)
    step.searches = _needs_closure(type(optimizer))
    step.state_tensors = state_tensors(_first_state(optimizer))
    return step


def rate_of(group: Mapping[str, Any]) -> float | None:
    return _number(group.get("lr"))


def state_tensors(state: object) -> int:
    """Count the tensors in an optimizer's state for one weight, scalars aside."""
    values = state.values() if isinstance(state, dict) else ()
    return sum(isinstance(each, Tensor) and each.dim() > 0 for each in values)


def fingerprint(optimizer: Optimizer) -> object:
    """Return a value that changes when the optimizer counts a step or writes to its state."""
    values = _first_state(optimizer).values()
    return [private.version_of(x) if isinstance(x, Tensor) else _number(x) for x in values]


def learning_rates(optimizers: Iterable[Any]) -> tuple[float, ...]:
    """Return the rate of each parameter group, or nothing if one is not known on the host."""
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return _all_known(map(rate_of, groups))


def saved_steps(saved: object) -> int | None:
    """Return the count in an optimizer's `state_dict`: 0 if it has no state, None if no count."""
    states = saved.get("state") if isinstance(saved, Mapping) else None
    first = next((x for x in (states or {}).values() if isinstance(x, Mapping) and x), None)
    steps = 0 if first is None else Reading(first.get("step")).value()
    return None if steps is None else int(steps)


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
