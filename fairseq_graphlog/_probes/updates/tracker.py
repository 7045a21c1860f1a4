"""Samples the weights before and after each update, and the gradients at each optimizer step."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import StepCallers, hook_steps
from ..._data.updates import OptimizerStep
from ..._log import stops_on_error
from ..._patching import Undo
from ..summaries import Summariser, TensorStats
from .optimizers import (
    Holding,
    Holds,
    OptimizerTable,
    Sample,
    Weight,
    describe_optimizer,
    fingerprint,
    joined,
    sample_of,
    steps_taken,
)
from .ranks import Reductions

Samples = Dict[Weight, Sample]


class Change(NamedTuple):
    """Summaries of a weight's sample before an update, and of what the update added to it."""

    before: TensorStats
    added: TensorStats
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
    gradient: TensorStats | None  # of the samples of `.grad`
    produced: TensorStats | None  # of those of what autograd gave
    overflow: TensorStats | None  # GradScaler's flag for a fused optimizer
    kept: dict[Weight, list[TensorStats | None]]  # see `AppliedGradients.after_step`
    # Only for the 16-bit weights that it holds: their gradients, and they before and after.
    samples: tuple[Samples, Samples, Samples]


class _Arrival(NamedTuple):
    """The first gradient that a parameter got since an optimizer last took one."""

    sample: Sample | None
    shape: tuple[int, ...]


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    """Hide a method's ops from torch's modes, and keep its faults from the training step."""

    @stops_on_error("watch the update")
    def guarded(tracker: UpdateTracker, *args: Any) -> None:
        with private.disable_torch_function(), private.disable_torch_dispatch():
            method(tracker, *args)

    return guarded


class UpdateTracker:
    """Follows the optimizers through any number of updates in a row. It never waits for a device.

    An update ends at the next forward pass, not with the step: master weights are copied later.
    """

    def __init__(self) -> None:
        self.models: list[nn.Module] = []
        self.table = OptimizerTable()
        self.summariser = Summariser()
        self.is_on = True  # until a fault
        self.updates: list[Update] = []
        self.steps: dict[int, collections.deque[Step]] = {}  # the last two of each optimizer
        self.arrivals: dict[int, _Arrival] = {}  # by the parameter's id
        self.module_names: dict[int, str] = {}
        self.reductions = Reductions()
        self.most_steps = 0  # that any optimizer has taken
        self.on_step: Callable[[], None] = lambda: None  # before our own look at it
        self.on_end: list[Callable[[], None]] = []  # what a recording leaves for its update's end
        self._undo = Undo()
        self._applied = AppliedGradients(self.summariser)
        self._callers = StepCallers()
        self._update = Update()
        self._stepped: list[Step] = []  # in this update
        self._before: Samples = {}
        self._passes = 0
        self._is_sharded = self._fills_gradients = False

    def listen(self) -> None:
        """Hook the optimizers for a trainer's update, until `stop_listening`."""
        # Weakly, since a trainer may be ended by an error that its callbacks never hear of.
        undo = self._undo
        method = weakref.WeakMethod(self.after_step, lambda _: undo.close())

        def after_step(optimizer: Optimizer) -> None:
            if (alive := method()) is not None:
                alive(optimizer)

        hook_steps(after_step, undo)
        self.reductions.listen(undo)

    def stop_listening(self) -> None:
        self._undo.close()

    @_guarded
    def begin_update(
        self, models: list[nn.Module], optimizers: Sequence[Any], is_recorded: bool
    ) -> None:
        """Begin a trainer's next update. Of the last, keep only what this one is compared with."""
        self.models, self.updates, self.arrivals = models, [], {}
        self.reductions.forget()
        self.table.named, self.table.stepped = optimizers, {}
        if not is_recorded:  # so nobody will report its backward passes
            self.list_weights()
            self._before = self._sample()
            self._passes += 1

    @_guarded
    def cancel_recording(self, models: list[nn.Module]) -> None:
        """Forget a recording that was not of a training step, and go back to these models."""
        self.models = models
        self._update, self._before, self.arrivals, self.on_end = Update(), {}, {}, []
        self.reductions.forget()
        self.list_weights()

    @_guarded
    def list_weights(self) -> None:
        self.table.list_weights(self.models)
        self._is_sharded = any(each.select is not None for each in self.table.weights)

    @_guarded
    def before_backward(self, fills_gradients: bool) -> None:
        self._fills_gradients = fills_gradients
        self.reductions.before_backward()
        self.end_update_if_stepped()
        if not (self._is_sharded or self._update.passes):
            if not self.updates:  # the forward pass may have made weights
                self.list_weights()
            self._before = self._sample()  # or initialised or clipped them
        self._passes += 1
        self._update.passes += 1

    @_guarded
    def after_backward(self) -> None:
        if self._is_sharded and self._update.passes == 1:  # they were gathered until now
            self._before = self._sample()

    @_guarded
    def before_unrecorded_backward(self) -> None:
        """Notice gradients that were cleared after the recorded pass, as after an attack's."""
        for weight in self.table.weights:
            self._applied.before_accumulation(weight.parameter)

    @_guarded
    def on_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        self.table.read.add(id(parameter))
        if self._fills_gradients:
            self._applied.before_accumulation(parameter)
            self.reductions.on_gradient(parameter)
            if id(parameter) not in self.arrivals:
                sample = sample_of(gradient, is_coarse=True)
                self.arrivals[id(parameter)] = _Arrival(sample, parameter.shape)

    @_guarded
    def after_step(self, optimizer: Optimizer) -> None:
        self.on_step()
        if not self.table.weights:
            self.list_weights()
        holding, steps = self.table.note_step(optimizer), self.steps.get(id(optimizer))
        # A step that follows no backward pass is empty, or is the same one, seen in a subclass.
        if self._passes > (steps[-1].pass_number if steps else 0):
            step = self._look_at(optimizer, holding)
            if step.weights:
                self.steps.setdefault(id(optimizer), collections.deque(maxlen=2)).append(step)
                self._update.trained.update(step.weights)
                self._stepped.append(step)
                self.most_steps = max(self.most_steps, steps_taken(optimizer))

    @property
    def has_stepped(self) -> bool:
        """Tell whether an optimizer has stepped on the models' weights since `begin_update`."""
        return bool(self._stepped) or any(each.trained for each in self.updates)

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

    def _sample(self) -> Samples:
        samples = ((weight, weight.sample()) for weight in self.table.weights)
        return {weight: sample for weight, sample in samples if sample is not None}

    def _look_at(self, optimizer: Optimizer, holding: Holding) -> Step:
        weights, is_copy = holding.weights, holding.kind is Holds.COPIES
        seen = describe_optimizer(optimizer, *self._callers.source_of(optimizer))
        seen.has_master_weights = is_copy

        keys = set(map(id, holding.tensors))
        arrivals = {key: self.arrivals.pop(key) for key in keys if key in self.arrivals}
        self.reductions.describe(seen, holding.tensors)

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

    def _summarise(self, value: object) -> TensorStats | None:
        return self.summariser.summarise(value) if isinstance(value, Tensor) else None


@dataclass
class _Applied:
    """A `.grad` as an optimizer's step left it."""

    optimizer: int
    address: int
    version: int
    # Its values before each backward pass since. Zeroing `.grad.data` changes no version.
    contents: list[TensorStats | None] = field(default_factory=list)


class AppliedGradients:
    """Holds no gradient, and reads only those that seem not to have been cleared."""

    def __init__(self, summariser: Summariser) -> None:
        self._summariser = summariser
        self._applied: dict[int, _Applied] = {}  # by the parameter's id

    def before_accumulation(self, parameter: Tensor) -> None:
        """Look at `.grad` before autograd adds to it."""
        applied, gradient = self._applied.get(id(parameter)), parameter.grad
        if applied is None:
            return
        if gradient is None or not (applied.contents or _is_untouched(gradient, applied)):
            del self._applied[id(parameter)]
        else:
            applied.contents.append(self._summariser.summarise(gradient))

    def after_step(self, parameter: Tensor, optimizer: int) -> list[TensorStats | None]:
        """Return summaries of `.grad` since this optimizer last applied it, or [] if it is new.

        Unless one of them is zero, the old gradient was applied again.
        """
        old, gradient = self._applied.pop(id(parameter), None), parameter.grad
        if gradient is None:
            return []
        address = _address(gradient)
        self._applied[id(parameter)] = _Applied(optimizer, address, private.version_of(gradient))
        if old is None or not old.contents or (old.optimizer, old.address) != (optimizer, address):
            return []
        return [*old.contents, self._summariser.summarise(gradient)]

    def forget(self) -> None:
        self._applied.clear()


def _is_untouched(gradient: Tensor, applied: _Applied) -> bool:
    return (_address(gradient), private.version_of(gradient)) == (applied.address, applied.version)


def _address(gradient: Tensor) -> int:
    return 0 if gradient.is_sparse else private.data_address(gradient)
