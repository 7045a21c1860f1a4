"""Samples the weights before and after each update, and the gradients at each optimizer step."""

from __future__ import annotations

import collections
import functools
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Hashable, Iterable, NamedTuple, Sequence, Tuple

from torch import Tensor, nn
from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import StepCallers, call_site, hook_steps
from ..._capture.compat.training import hook_clipping
from ..._data.recording import Condition, Recording
from ..._data.updates import Line, OptimizerStep
from ..._log import stops_on_error
from ..._patching import Undo
from ..summaries import Summariser, TensorStats
from .gradients import BY_HAND, AppliedGradients, Clips, Unread, UnreadGradients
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
Loss = Tuple[Recording, int]  # and its node


class Change(NamedTuple):
    """Summaries of a weight's sample before an update, and of what the update added to it."""

    before: TensorStats
    added: TensorStats
    total: int  # the weight's number of elements

    @property
    def has_moved(self) -> bool:
        return self.added.norm != 0 and self.before.condition <= Condition.FINITE


@dataclass
class Update:
    """From a backward pass to the next forward pass after an optimizer's step."""

    changes: dict[Weight, Change] = field(default_factory=dict)
    # The same up to each weight's step, and so without a clamp or the like that follows it.
    stepped: dict[Weight, Change] = field(default_factory=dict)
    trained: set[Weight] = field(default_factory=set)  # by the optimizers that stepped
    optimizers: set[int] = field(default_factory=set)  # their ids
    passes: int = 0
    is_single: bool = False  # it is known to be one update, even if no optimizer stepped


@dataclass
class Step:
    """An `OptimizerStep` whose numbers may still be on the device."""

    seen: OptimizerStep
    weights: list[Weight]  # those that were trainable at that time
    update: Update
    pass_number: int
    state: object
    gradient: TensorStats | None  # of the samples of `.grad`
    produced: TensorStats | None  # of those of what autograd gave
    overflow: TensorStats | None  # GradScaler's flag for a fused optimizer
    kept: dict[Weight, list[TensorStats | None]]  # see `AppliedGradients.after_step`
    unread: dict[int, Unread]  # by the parameter's id
    site: Hashable  # of the last recorded backward pass
    losses: list[Loss]
    # Only for the 16-bit weights that it holds: their gradients, and they before and after.
    samples: tuple[Samples, Samples, Samples]


@dataclass
class Recorded:
    """What the tracker keeps for one recording of the update."""

    recording: Recording
    module_names: dict[int, str] = field(default_factory=dict)
    tensors: dict[int, int] = field(default_factory=dict)  # the nodes of those that need a gradient
    on_end: list[Callable[[], None]] = field(default_factory=list)  # to do as the update ends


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
    """Follows the optimizers through any number of updates in a row.

    An update ends at the next forward pass, not with the step: master weights are copied later.
    Only `share_moved` waits for a device.
    """

    def __init__(self) -> None:
        self.models: list[nn.Module] = []
        self.table = OptimizerTable()
        self.summariser = Summariser()
        self.reductions = Reductions()
        self.is_on = True  # until a fault
        self.steps: dict[int, collections.deque[Step]] = {}  # the last two of each optimizer
        self.most_steps = 0  # that any optimizer has taken
        self.on_step: Callable[[], None] = lambda: None  # before our own look at it
        self._undo = Undo()
        self._applied = AppliedGradients(self.summariser)
        self._callers = StepCallers()
        self._passes = 0
        self._last_pass = Line()
        self._listed_parts: list[int] = []  # the models' numbers of children, as last listed
        self._is_sharded = self._fills_gradients = False
        self._forget_update()

    def _forget_update(self) -> None:
        self.updates: list[Update] = []
        self.clips = Clips()
        self.arrivals: dict[int, _Arrival] = {}  # by the parameter's id
        self.best_gradients: dict[Weight, Condition] = {}  # in any recorded micro-batch
        # What `.grad` held at the step, where unrecorded passes may have given more than those.
        self.final_gradients: dict[Weight, TensorStats | None] = {}
        self.unrecorded_passes = 0
        self._recorded: dict[int, Recorded] = {}
        self._unread = UnreadGradients(self.summariser)
        self._update = Update()
        self._stepped: list[Step] = []  # in this update
        self._losses: list[Loss] = []  # of the passes since the last step, or else before it
        self._has_new_losses = False
        self._before: Samples = {}
        self._after_steps: Samples = {}
        self.reductions.forget()

    def listen(self, undo: Undo | None = None) -> None:
        """Hook the optimizers until `undo` closes, or else until `stop_listening`."""
        # Weakly, since a trainer may be ended by an error that its callbacks never hear of.
        hooks = undo or self._undo
        tracker = weakref.ref(self, lambda _: hooks.close())

        def call(method: Callable[..., None], *args: Any) -> None:
            if (alive := tracker()) is not None:
                method(alive, *args)

        hook_steps(functools.partial(call, UpdateTracker.after_step), hooks)
        hook_clipping(functools.partial(call, UpdateTracker.on_clip), hooks)
        self.reductions.listen(hooks)

    def stop_listening(self) -> None:
        self._undo.close()

    @_guarded
    def begin_update(
        self, models: list[nn.Module], optimizers: Sequence[Any], is_recorded: bool
    ) -> None:
        """Begin a trainer's next update. Of the last, keep only what this one is compared with."""
        self._forget_update()
        self.models = models
        self.table.begin_update(optimizers)
        if not is_recorded:  # now, so that it is no part of the step's time
            self.list_weights()
            self._before = self._sample()
            self._passes += 1

    @_guarded
    def cancel_recording(self, models: list[nn.Module]) -> None:
        """Forget a first recording that was not of a training step, and go back to these models."""
        self._forget_update()
        self.models = models
        self.list_weights()

    def begin_recording(self, models: list[nn.Module]) -> None:
        self.models = [*(self.models if self._recorded else ()), *models]
        self._listed_parts = []

    def recorded(self, recording: Recording) -> Recorded:
        return self._recorded.setdefault(id(recording), Recorded(recording))

    def drop(self, recording: Recording) -> None:
        self._recorded.pop(id(recording), None)
        self._losses = [each for each in self._losses if each[0] is not recording]

    @_guarded
    def list_weights(self) -> None:
        self.table.list_weights(self.models)
        self._is_sharded = any(each.select is not None for each in self.table.weights)

    @_guarded
    def before_backward(self, fills_gradients: bool) -> None:
        """Look at the weights before a recorded backward pass, or `autograd.grad`."""
        self._fills_gradients = fills_gradients
        self._last_pass = Line("backward", *self._callers.source_of())
        self.reductions.before_backward()
        self.end_update_if_stepped()
        if not self._is_sharded:
            # The forward pass may have made weights, or have met a further model.
            parts = [len(private.children_of(each)) for each in self.models]
            if parts != self._listed_parts:
                self._listed_parts = parts
                self.list_weights()
            if not self._update.passes:  # it may also have initialised or clipped them
                self._before = {}
            new = [each for each in self.table.weights if each not in self._before]
            self._before.update(self._sample(new))
            if fills_gradients:
                self._unread.before_backward(self._last_pass, call_site())
        self._count_pass()

    @_guarded
    def after_backward(self) -> None:
        self.reductions.after_backward()
        self._unread.after_backward()
        if self._is_sharded and self._update.passes == 1:  # they were gathered until now
            self._before = self._sample()

    @_guarded
    def before_unrecorded_backward(self, is_imminent: bool) -> None:
        """Count a pass. Unless it `is_imminent`, the gradients may yet be cleared before it."""
        if is_imminent and not self._is_sharded:
            self.end_update_if_stepped()
            for weight in self.table.weights:
                self._applied.before_accumulation(weight.parameter)
        elif len(self.steps.keys() - {BY_HAND}) > 1 and not self._stepped:
            self._applied.forget()  # one optimizer may clear what another's loss left
        self._unread.on_read()
        self.unrecorded_passes += 1
        self._count_pass()

    def _count_pass(self) -> None:
        self.clips.before_backward(self._last_pass)
        self._passes += 1
        self._update.passes += 1

    @_guarded
    def on_gradient(self, parameter: Tensor, gradient: Tensor) -> None:
        self.table.read.add(id(parameter))
        if self._fills_gradients:
            self._applied.before_accumulation(parameter)
            self._unread.on_gradient(parameter)
            self.reductions.on_gradient(parameter)
            if id(parameter) not in self.arrivals:
                sample = sample_of(gradient, is_coarse=True)
                self.arrivals[id(parameter)] = _Arrival(sample, parameter.shape)

    def on_losses(self, losses: Iterable[Loss]) -> None:
        self._losses = [*(self._losses if self._has_new_losses else ()), *losses]
        self._has_new_losses = True

    def on_gradient_read(self) -> None:
        self._unread.on_read()

    @_guarded
    def on_clip(self, function: str, limit: object) -> None:
        self.clips.on_clip(Line(function, *self._callers.source_of()), limit)

    @_guarded
    def after_step(self, optimizer: Optimizer) -> None:
        self.on_step()
        self._has_new_losses = False
        self.clips.after_step()
        if not self.table.weights:
            self.list_weights()
        holding, steps = self.table.note_step(optimizer), self.steps.get(id(optimizer))
        if holding.kind is Holds.OWN:
            self._after_steps.update(self._sample(holding.weights))
        # A step that follows no backward pass is empty, or is the same one, seen in a subclass.
        if self._passes > (steps[-1].pass_number if steps else 0):
            seen = describe_optimizer(optimizer, *self._callers.source_of(optimizer))
            step = self._look_at(seen, holding, optimizer)
            if holding.weights:
                self.steps.setdefault(id(optimizer), collections.deque(maxlen=2)).append(step)
                self._update.trained.update(holding.weights)
                self._update.optimizers.add(id(optimizer))
                self._stepped.append(step)
                self.most_steps = max(self.most_steps, steps_taken(optimizer))

    @property
    def has_stepped(self) -> bool:
        """Tell whether an optimizer has stepped on the models' weights since `begin_update`."""
        return bool(self._stepped) or any(each.trained for each in self.updates)

    def share_moved(self) -> float:
        """Return the share of the weights with a gradient that have changed since they got it."""
        with private.disable_torch_function(), private.disable_torch_dispatch():
            weights = [each for each in self.best_gradients if each in self._before]
            changes = self._changes(self._sample(weights)).values()
            self.summariser.fetch()
        return sum(each.has_moved for each in changes) / max(len(weights), 1)

    def end_update_if_stepped(self) -> None:
        if self._stepped:
            self.end_update()

    @_guarded
    def end_update(self, is_whole: bool = False, is_late: bool = False) -> None:
        """Compare the weights with what they were.

        Args:
            is_whole: It is one update, also if it has several backward passes and no step.
            is_late: Other work has followed the steps, and what that changed does not count.
        """
        update = self._update
        if not (self._stepped or update.passes):
            return
        after = self._sample()
        update.changes = self._changes(after)
        update.stepped = {**update.changes, **self._changes(self._after_steps)}
        update.changes = update.stepped if is_late else update.changes
        update.is_single = is_whole or update.passes == 1
        if update.is_single:
            self._step_by_hand()
        for step in self._stepped:
            gradients, *both = step.samples
            for kept, samples in zip(both, (self._before, after)):
                kept.update((w, samples[w]) for w in gradients if w in update.changes)
        self.updates.append(update)
        self._update, self._stepped, self._before, self._after_steps = Update(), [], after, {}

    def _step_by_hand(self) -> None:
        """Stand in for a step on the weights that had none. It may turn out to have moved none."""
        holdings = self.table.stepped.values()
        stepped = {weight for each in holdings for weight in each.weights}
        weights = [x for x in self.table.weights if x.parameter.requires_grad and x not in stepped]
        if not weights or any(each.kind is Holds.UNKNOWN for each in holdings):
            return
        seen = OptimizerStep("", self._last_pass.source, self._last_pass.location, is_by_hand=True)
        step = self._look_at(seen, Holding(Holds.OWN, [x.parameter for x in weights], weights))
        self.steps.setdefault(BY_HAND, collections.deque(maxlen=2)).append(step)
        if not holdings:
            self.clips.after_step()

    def _sample(self, weights: Sequence[Weight] | None = None) -> Samples:
        samples = ((x, x.sample()) for x in (self.table.weights if weights is None else weights))
        return {weight: sample for weight, sample in samples if sample is not None}

    def _changes(self, after: Samples) -> dict[Weight, Change]:
        changes, summarise = {}, self.summariser.summarise
        for weight, new in after.items():
            if (old := self._before.get(weight)) is not None and new.layout == old.layout:
                size, added = summarise(old.values), summarise(new.values - old.values)
                if size is not None and added is not None:
                    changes[weight] = Change(size, added, old.total)
        return changes

    def _look_at(
        self, seen: OptimizerStep, holding: Holding, optimizer: Optimizer | None = None
    ) -> Step:
        weights, is_copy = holding.weights, holding.kind is Holds.COPIES
        seen.has_master_weights = is_copy
        self.reductions.describe(seen, holding.tensors)
        arrivals = [self.arrivals.pop(id(x)) for x in holding.tensors if id(x) in self.arrivals]
        samples = ((weight, weight.sample_gradient()) for weight in weights)
        gradients = {weight: sample for weight, sample in samples if sample is not None}
        plain = [each for each in weights if each.select is None]
        for weight in plain if self.unrecorded_passes and self._recorded else ():
            if not self.best_gradients.get(weight):
                self.final_gradients[weight] = self._summarise(weight.parameter.grad)
        return Step(
            seen,
            [each for each in weights if each.parameter.requires_grad],
            self._update,
            self._passes,
            optimizer and fingerprint(optimizer),
            self._summarise(joined([*gradients.values()])),
            self._summarise(joined([each.sample for each in arrivals])),
            self._summarise(getattr(optimizer, "found_inf", None)),
            {each: self._applied.after_step(each.parameter, id(optimizer)) for each in plain},
            self._unread.after_step(holding.tensors),
            self._unread.site,
            self._losses,
            ({w: x for w, x in gradients.items() if w.is_16_bit and not is_copy}, {}, {}),
        )

    def _summarise(self, value: object) -> TensorStats | None:
        return self.summariser.summarise(value) if isinstance(value, Tensor) else None
