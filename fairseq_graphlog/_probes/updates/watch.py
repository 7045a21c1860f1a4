"""Samples the weights before and after each update, and the gradients at each optimizer step."""

from __future__ import annotations

import collections
import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._capture.compat import distributed, private
from ..._capture.compat.optimizers import StepCallers, held_by
from ..._capture.tensors import size_of
from ..._data.updates import OptimizerStep
from ..._log import stops_on_error
from ..summaries import Summariser, Summary
from .applied import AppliedGradients
from .optimizer_state import describe_optimizer, fingerprint, steps_taken
from .weights import Sample, Weight, joined, sample_of, weights_of

Samples = Dict[Weight, Sample]


class Change(NamedTuple):
    """Summaries of a weight's sample before an update, and of what the update added to it."""

    before: Summary
    added: Summary
    total: int  # the weight's number of elements


@dataclass
class Update:
    """From a backward pass to the next forward pass after an optimizer's step."""

    changes: dict[Weight, Change] = field(default_factory=dict)
    trained: set[Weight] = field(default_factory=set)  # by the optimizers that stepped
    passes: int = 0


@dataclass
class Step:
    """An `OptimizerStep` whose numbers may still be on the device."""

    seen: OptimizerStep
    weights: list[Weight]
    update: Update
    pass_number: int
    state: object
    gradient: Summary | None  # of the samples of `.grad`
    produced: Summary | None  # of those of what autograd gave
    overflow: Summary | None  # GradScaler's flag for a fused optimizer
    kept: dict[Weight, list[Summary | None]]  # see `AppliedGradients.after_step`
    # Only for the 16-bit weights that it holds: their gradients, and they before and after.
    samples: tuple[Samples, Samples, Samples]


class _Arrival(NamedTuple):
    """The first gradient that a parameter got since an optimizer last took one."""

    sample: Sample | None
    shape: tuple[int, ...]
    collectives: int | None  # when that backward pass began


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    """Hide a method's ops from torch's modes, and keep its faults from the training step."""

    @stops_on_error("watch the update")
    def guarded(watch: UpdateWatch, *args: Any) -> None:
        with private.disable_torch_function(), private.disable_torch_dispatch():
            method(watch, *args)

    return guarded


class UpdateWatch:
    """Follows any number of updates in a row. It never waits for a device.

    An update ends at the next forward pass, not with the step: master weights are copied later.
    """

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.summariser = Summariser()
        self.is_on = True  # until a fault
        self.updates: list[Update] = []
        self.steps: dict[int, collections.deque[Step]] = {}  # the last two of each optimizer
        self.arrivals: dict[int, _Arrival] = {}  # by the parameter's id
        self.module_names: dict[int, str] = {}
        self.other_collectives = 0  # those that are known to carry no gradient
        self.most_steps = 0  # that any optimizer has taken
        self._models = models
        self._applied = AppliedGradients(self.summariser)
        self._callers = StepCallers()
        self._update = Update()
        self._stepped: list[Step] = []  # in this update
        self._before: Samples = {}
        self._differentiated: set[int] = set()  # the ids of all parameters that got a gradient
        self._passes = 0
        self._fills_gradients = False
        self._collectives: int | None = None

    @functools.cached_property
    def weights(self) -> list[Weight]:
        return weights_of(self._models)

    @functools.cached_property
    def _by_parameter(self) -> dict[int, list[Weight]]:
        found = collections.defaultdict(list)
        for weight in self.weights:
            found[id(weight.parameter)].append(weight)
        return dict(found)

    @functools.cached_property
    def _is_sharded(self) -> bool:
        return any(each.select is not None for each in self.weights)

    @functools.cached_property
    def _copyable(self) -> dict[int, list[Weight]]:
        """The sets of weights that may have master copies, by their number of elements."""
        trainable = [each for each in self.weights if each.parameter.requires_grad]
        sets = trainable, [each for each in trainable if each.is_16_bit]
        return {sum(size_of(x.parameter) for x in each): each for each in sets}

    @property
    def has_stepped(self) -> bool:
        """Tell whether an optimizer has stepped since `forget_updates`."""
        return bool(self._stepped) or any(each.trained for each in self.updates)

    @_guarded
    def before_backward(self, fills_gradients: bool) -> None:
        self._fills_gradients = fills_gradients
        self._collectives = self._count_collectives()
        self.end_update_if_stepped()
        if not self._is_sharded:
            self._begin()
        self._passes += 1
        self._update.passes += 1

    @_guarded
    def after_backward(self) -> None:
        if self._is_sharded and self._update.passes == 1:  # they were gathered until now
            self._before = self._sample()

    @_guarded
    def begin_unrecorded_update(self) -> None:
        """Begin an update whose backward passes will not be reported."""
        self._begin()
        self._passes += 1

    @_guarded
    def before_unrecorded_backward(self) -> None:
        """Notice gradients that were cleared after the recorded pass, as after an attack's."""
        for weight in self.weights:
            self._applied.before_accumulation(weight.parameter)

    @_guarded
    def on_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        self._differentiated.add(id(parameter))
        if self._fills_gradients:
            self._applied.before_accumulation(parameter)
            if id(parameter) not in self.arrivals:
                sample = sample_of(gradient, is_coarse=True)
                self.arrivals[id(parameter)] = _Arrival(sample, parameter.shape, self._collectives)

    @_guarded
    def after_step(self, optimizer: Optimizer) -> None:
        steps = self.steps.get(id(optimizer))
        # A step that follows no backward pass is empty, or is the same one, seen in a subclass.
        if self._passes > (steps[-1].pass_number if steps else 0):
            step = self._look_at(optimizer)
            if step.weights:
                self.steps.setdefault(id(optimizer), collections.deque(maxlen=2)).append(step)
                self._update.trained.update(step.weights)
                self._stepped.append(step)
                self.most_steps = max(self.most_steps, steps_taken(optimizer))

    def end_update_if_stepped(self) -> None:
        if self._stepped:
            self.end_update()

    @_guarded
    def end_update(self) -> None:
        if not (self._stepped or self._update.passes):
            return
        before, after, summarise = self._before, self._sample(), self.summariser.summarise
        for weight, old in before.items():
            if (new := after.get(weight)) is not None and new.layout == old.layout:
                size, added = summarise(old.values), summarise(new.values - old.values)
                if size is not None and added is not None:
                    self._update.changes[weight] = Change(size, added, old.total)
        for step in self._stepped:
            gradients, *both = step.samples
            for kept, samples in zip(both, (before, after)):
                kept.update((w, samples[w]) for w in gradients if w in self._update.changes)
        self.updates.append(self._update)
        self._update, self._stepped, self._before = Update(), [], after

    def end_recording(self, modules: Mapping[str, nn.Module]) -> None:
        """Take the modules' names. No further backward pass of this update will be reported."""
        self.module_names = {id(module): name for name, module in reversed([*modules.items()])}
        if len(self.steps) > 1 and not self._stepped:  # one may clear what another's loss left
            self._applied.forget()

    def forget_updates(self) -> None:
        """Keep only what the next update is compared with."""
        self.updates, self.arrivals = [], {}

    def _begin(self) -> None:
        if not self._update.passes:  # the forward pass may have initialised or clipped them
            self._before = self._sample()

    def _sample(self) -> Samples:
        samples = ((weight, weight.sample()) for weight in self.weights)
        return {weight: sample for weight, sample in samples if sample is not None}

    def _count_collectives(self) -> int | None:
        count = distributed.collectives_so_far()
        return None if count is None else count - self.other_collectives

    def _look_at(self, optimizer: Optimizer) -> Step:
        parameters = list(held_by([optimizer]))
        held = [weight for each in parameters for weight in self._by_parameter.get(id(each), ())]
        foreign = [each for each in parameters if id(each) not in self._by_parameter]
        # Another model's weights get gradients from autograd, and master weights don't.
        may_be_copy = foreign and self._differentiated.isdisjoint(map(id, foreign))
        # They are handed one, unlike the weights of a model that was replaced.
        may_be_copy = may_be_copy and any(each.grad is not None for each in foreign)
        copied = self._copyable.get(sum(map(size_of, foreign)), []) if may_be_copy else []
        weights, is_copy = list(dict.fromkeys([*held, *copied])), bool(copied)
        seen = describe_optimizer(optimizer, *self._callers.source_of(optimizer))
        seen.has_master_weights = is_copy

        keys = {*map(id, parameters), *(id(each.parameter) for each in weights)}
        arrivals = {key: self.arrivals.pop(key) for key in keys if key in self.arrivals}
        counts = {each.collectives for each in arrivals.values()}
        if None not in counts and counts == {self._count_collectives()}:
            wrapper = distributed.wrapper_of(set(arrivals))
            seen.skipped_reduction = wrapper is not None
            seen.is_in_no_sync = wrapper is not None and not wrapper.require_backward_grad_sync

        samples = ((weight, weight.sample_gradient()) for weight in weights)
        gradients = {weight: sample for weight, sample in samples if sample is not None}
        plain = (each for each in weights if each.select is None)
        return Step(
            seen,
            weights,
            self._update,
            self._passes,
            fingerprint(optimizer),
            self._summarise(joined([*gradients.values()])),
            self._summarise(joined([each.sample for each in arrivals.values()])),
            self._summarise(getattr(optimizer, "found_inf", None)),
            {each: self._applied.after_step(each.parameter, id(optimizer)) for each in plain},
            ({w: x for w, x in gradients.items() if w.is_16_bit and not is_copy}, {}, {}),
        )

    def _summarise(self, value: object) -> Summary | None:
        return self.summariser.summarise(value) if isinstance(value, Tensor) else None
