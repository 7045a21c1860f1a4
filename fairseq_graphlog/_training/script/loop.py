"""The adapter for any script: turns torch's events into the monitor's updates and micro-batches.

An update is over when all optimizers have stepped. If the loop comes back before that, to a call or
a backward pass that it has made, it waits some rounds for those that have weights of their own.
Without an optimizer, each backward pass is a step.

Only a backward pass proves that a call was training, and by then it must have been recorded.
So a recording that is due starts at any call of a model, and starts anew if evaluation gives way to
training, an optimizer is built or, before the first update, a DataLoader begins. It ends with the
update, or where the next micro-batch begins. If the first began at the wrong call, the next update
is recorded instead.
"""

from __future__ import annotations

import enum
import functools
import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any, Callable, Hashable, Protocol, TypeVar, cast

from torch import nn
from torch.optim import SGD, Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import call_site, held_by
from ..._capture.compat.training import LOADER_ITERATOR, CallHook, batch_sizes
from ..._capture.containers import find_tensors
from ..._capture.settings import Settings
from ..._capture.watcher import RecordingMode, RunningCall
from ..._data.recording import Recording
from ..._log import logger, warn_on_error
from ..._probes.updates.optimizers import saved_steps
from ..batches import MicroBatch
from ..monitor import TrainingMonitor
from ..standstill import MAX_PASSES, MIN_PASSES
from .calls import (
    Step,
    has_nan,
    has_unseen_start,
    is_from_model,
    is_in_closure,
    is_nested,
)
from .models import Candidates, ModelCall, describe_call, has_weights
from .updates import Cycle, Update

_Method = TypeVar("_Method", bound=Callable[..., None])

_MAX_MODULE_CALLS = 20_000  # in a recording that no backward pass has confirmed
_MAX_OPS = 10_000  # in such a recording, between two calls of modules: it may be preparing data
_MAX_TRAININGS = 8  # further models, each of which gets a graph


class State(enum.Enum):
    """Where the loop is in an update."""

    AWAITING = "the update has begun, and its step has not"
    TENTATIVE = "calls are recorded, and no backward pass has confirmed them"
    RECORDING = "a training step is recorded"
    TRAINING = "the step is under way, and is not recorded, or no longer"
    OVER = "the optimizers have stepped, and the weights may yet be changed by hand"


class Host(Protocol):
    """The command that follows the script."""

    shares_steps: bool  # it records a step even if the script does so too

    def new_monitor(self) -> TrainingMonitor: ...

    def is_writer(self) -> bool: ...

    def stored_updates(self) -> int: ...

    def enter_process(self) -> None: ...

    def model_called(self, model: nn.Module | None) -> None: ...

    def training_seen(self) -> None: ...

    def cannot_follow(self, reason: str) -> None: ...

    def stop_hearing_calls(self) -> None: ...


def _event(method: _Method) -> _Method:
    """Skip other threads and processes, keep our errors from the script, and set the hook after."""

    @functools.wraps(method)
    def guarded(loop: ScriptAdapter, *args: Any) -> None:
        if not loop.is_listening:
            return
        loop.is_on = False  # what the method calls is no event
        with warn_on_error("follow the script"):
            try:
                method(loop, *args)
            except KeyboardInterrupt:
                loop.is_on = True
                raise
            loop.switch(True)
            return
        loop.switch(False)
        loop.host.cannot_follow("the script goes on after that error")

    return cast(_Method, guarded)


class ScriptAdapter:
    """Listens to torch. Modules are hooked only while a step is awaited or recorded."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._cycle = Cycle()
        self._begin()

    def _begin(self, first: int = 0) -> None:
        self.monitor = self.host.new_monitor()
        self.home = os.getpid(), threading.get_ident()
        self.is_on = self.has_trained = self.is_recorded_by_script = False
        # One that was given up: the first call until the script trains, and then a whole step.
        self.spare: Recording | None = None
        self._hook = CallHook(self._before_call)
        self._hook.on_export = self._start_anew
        self._state, self._number, self._update = State.AWAITING, first, Update()
        self._first = first
        self._step: Step | None = None  # while one is recorded
        self._scaled: tuple[int, object] = (0, None)  # the id of a scaled loss, and the loss
        self._scale: object = None  # of the next backward pass
        self._last_passes: set[Hashable] = set()  # where the last update called `backward`
        # What recordings have shown: the last one's models and first call, and all their models.
        self._models: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._first_site: int | None = None
        self._is_site_sure = False  # no earlier call was given up, so none belongs to the step
        self._calls_no_module = False
        self._starts_late = False  # the first backward pass follows an evaluation, as in GradCache
        self._drawn: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trainings = self._skipped = 0
        self.monitor.begin_update(first, self._known_models)

    @property
    def is_listening(self) -> bool:
        return self.is_on and self.home == (os.getpid(), threading.get_ident())

    def restart(self, is_on: bool, first: int = 0) -> None:
        """Forget all but the optimizers, in a fork that trains for itself or after a resume."""
        self.switch(False)
        self.monitor.end_update(StopIteration())
        self._cycle.have_stepped.clear()
        self._begin(first)
        self.switch(is_on)

    def switch(self, is_on: bool) -> None:
        """Listen, or stand aside."""
        # A rank may learn its number late, and has done so by its first backward pass.
        is_known = self._hook.is_on or (self.has_trained and self._number == self._first)
        is_other_rank = is_on and is_known and not self.host.is_writer()
        self.is_on = is_on = is_on and not is_other_rank
        if not is_on:
            self._cancel()
            self.host.stop_hearing_calls()
        if is_other_rank:  # or the update's hooks would stay for good
            self.monitor.end_update(StopIteration())
        if self._state is State.TRAINING:
            is_near = self.monitor.is_watching or self.monitor.is_due_in(1)
            is_due = self._starts_late and self.monitor.is_due_in(0)
            is_awaited = (
                is_due or self.monitor.has_recorded or (is_near and self._update.has_stepped)
            )
        else:
            is_awaited = self._step is not None or self.monitor.is_watching
        self._hook.switch(is_on and is_awaited)

    def finish(self, error: BaseException | None) -> None:
        """Report what is left when the script has ended. `error` is what it raised."""
        self.is_on = False
        if self._state is State.RECORDING or (self._step and isinstance(error, Exception)):
            self._stop(error)
        self.switch(False)
        update = self._update
        if update.has_stepped or update.optimizers or (update.passes and error is None):
            update.is_late = True
            self._end_update()
        if self.has_trained and self.spare is not None:
            self.monitor.report(self.spare, f"update {self._number - (not self._update.passes)}")
            self.spare = None
        self.monitor.end_run(error or StopIteration())  # the last that began has not happened

    # torch's events, in the order in which a loop causes them.

    def optimizer_made(self, optimizer: Optimizer) -> None:
        with warn_on_error("follow the script"):
            self.host.enter_process()
            self._cycle.add(optimizer)
        self._update.is_late = self._update.has_stepped
        self._start_anew()

    def optimizer_restored(self, optimizer: Optimizer, state: object) -> None:
        """Count on from the checkpoint. Of several optimizers, the slowest steps once an update."""
        if self.is_listening and not self.has_trained:
            with warn_on_error("follow the script"):
                steps = saved_steps(state)
                if not self._first and (
                    steps is None or (not steps and isinstance(optimizer, SGD))
                ):
                    steps = self.host.stored_updates()  # it keeps no count
                if steps and not 0 < self._first <= steps:
                    self.restart(is_on=True, first=steps)

    def loader_started(self) -> None:
        if not self.has_trained:  # later on it may be a second loader, in the middle of a step
            self._start_anew()
        self._end_if_over()

    def before_new_weight(self) -> None:
        if self._step is not None and not self.has_trained and not is_nested(sys._getframe(), 0):
            self._start_anew()  # a model is being built, and the last may have been deleted

    def before_freeing(self) -> None:
        self._end_if_over()
        if self._step is not None and not any(each.has_grad for each in self._step.calls):
            self._start_anew()  # it holds the models, and the script may have deleted one

    @_event
    def _start_anew(self) -> None:
        if self._state is State.TENTATIVE and self._step and not self._step.is_sure:
            self._cancel()

    @_event
    def _end_if_over(self) -> None:
        if self._state is State.OVER and self._step is None:
            self._update.is_late = True
            self._next_update()

    def _before_call(self, module: nn.Module | None, args: Any, frame: FrameType) -> None:
        step = self._step
        if self.is_on and step and self._state is State.TENTATIVE and not step.is_sure:
            step.module_calls += 1
            self._limit_ops(_MAX_OPS)
        if not (is_nested(frame, 0 if module is None else 1) or private.is_in_backward()):
            self._before_model(module, args, frame)

    @_event
    def _before_model(self, module: nn.Module | None, args: Any, frame: FrameType) -> None:
        if private.is_jit_tracing() or not (module is None or has_weights(module)):
            return
        call, caller = describe_call(module, frame)
        step = self._step
        if call.model is None:  # compiled code may also be the optimizer's, or a metric's
            first = step.calls[0].site if step and step.calls else self._first_site
            if (self._update.passes and call.site != first) or not find_tensors(args):
                return
        self.host.model_called(call.model)
        if self._state is not State.RECORDING and self._script_is_recording():
            self._cancel()
            return
        has_ended = step is not None and self._review(step, call)
        if self._state is State.OVER or has_ended or call.site == self._first_site:
            self._update.is_late |= not call.has_grad and call.site != self._first_site
            self._come_back()
        self._update.has_call = True
        running = RunningCall(module, args, frame)
        if self._state is State.AWAITING:
            self._await(call, caller, running)
        elif self._state is State.TRAINING and (call.has_grad or call.site == self._first_site):
            self._start(call, caller, running)
        if self._step is not None:
            self._step.add(call)
        elif self._state is State.TRAINING:
            self._update.is_in_pass |= call.has_grad

    @_event
    def loss_scaled(self, loss: object, scaled: object, scale: object) -> None:
        if scaled is not loss:
            self.monitor.observe(has_loss_scaler=True)
            self._scaled, self._scale = (id(scaled), loss), scale

    def before_backward(self, loss: object, caller: FrameType) -> None:
        with warn_on_error("follow the script"):
            self.host.enter_process()
            self.host.training_seen()
        if self.is_on and self.home[0] == os.getpid() and self.home[1] != threading.get_ident():
            self.host.cannot_follow("the script trains in a second thread")
        # Several optimizers may share one helper that calls `backward`.
        line = id(caller.f_code), caller.f_lineno
        self._before_backward(loss, call_site() if len(self._cycle.optimizers) > 1 else line)

    @_event
    def _before_backward(self, loss: object, site: Hashable) -> None:
        cycle, update = self._cycle, self._update
        if not (cycle.have_stepped or cycle.is_by_hand or is_in_closure(sys._getframe())):
            update.has_stepped = cycle.look_for_unseen_step()
        is_back = update.has_stepped and site in update.passes
        is_late = is_back and self._state is not State.RECORDING
        if is_late or self._state is State.OVER:
            self._come_back()
        self._note_training(is_late)
        self._update.passes.append(site)
        self._update.known, self._update.is_in_pass = cycle.built, False
        (scaled, unscaled), self._scaled = self._scaled, (0, None)
        self.monitor.before_backward()
        self.monitor.observe(loss=unscaled if id(loss) == scaled else loss)

    @_event
    def after_backward(self, caller: FrameType) -> None:
        cycle, update = self._cycle, self._update
        scale, self._scale = self._scale, None
        update.is_scaled |= scale is not None
        # A pass from another line may be for an attack or a saliency map.
        is_usual = not self._last_passes or not self._last_passes.isdisjoint(update.passes[-1:])
        self.monitor.after_backward(scale, is_training=is_usual)
        if update.optimizers and self._state is State.OVER:  # they stepped inside the pass
            self._complete(caller)
            return
        if not cycle.have_stepped and len(update.passes) >= MAX_PASSES:  # we can't see it step
            cycle.has_unseen_steps = not is_in_closure(caller)
        if cycle.is_by_hand:
            update.has_stepped = True
            if not (self._step and self._step.calls):  # or else it goes on until a call repeats
                self._complete(caller)

    @_event
    def gradients_clipped(self, norm: object, limit: object, weights: Any) -> None:
        self.monitor.after_clip(norm, limit, weights)

    @_event
    def optimizer_stepped(self, optimizer: Optimizer, is_in_backward: bool) -> None:
        cycle, update = self._cycle, self._update
        if not update.passes:
            if not self._has_other_gradients(optimizer):
                return  # it is idle, or is a subclass or a wrapper whose inner step has been seen
            self.host.training_seen()
            self._note_training(is_late=False)
            self.monitor.after_backward()
        if is_in_backward:
            self._state = State.OVER
            cycle.note_step(optimizer, update)
            return
        if self._step is None and not self.monitor.has_recorded:
            self._look_for_new_model(optimizer)
        cycle.note_step(optimizer, update)
        self.monitor.observe(optimizer=optimizer)
        update.is_late = False
        if not update.awaited:
            self._complete(sys._getframe())

    @_event
    def step_skipped(self, optimizer: Optimizer) -> None:
        """A scaler may skip one optimizer and not another. The cycle goes on all the same."""
        cycle, update = self._cycle, self._update
        if update.is_scaled and optimizer in cycle.optimizers and len(cycle.optimizers) > 1:
            cycle.note_turn(optimizer, update)
            update.has_overflowed = not update.optimizers
            if not update.awaited:
                self._complete(sys._getframe())

    @_event
    def scaler_updated(self) -> None:
        if self._update.is_scaled and not (self._update.has_stepped or self._update.optimizers):
            self._update.has_stepped = self._update.has_overflowed = True
            self._complete(sys._getframe())

    # From state to state.

    def _await(self, call: ModelCall, caller: FrameType, running: RunningCall) -> None:
        """Begin a recording at this call, or the timing of the step, if it may begin here."""
        if not self.monitor.is_due_in(0):
            if call.model is not None and call.site == self._first_site:
                self.monitor.start(MicroBatch(call.model), caller, site=call.site)
                self._state = State.TRAINING
            return
        # Such a call is part of the set-up, and the script may free its model right after it.
        is_lone = not (call.has_grad or self.has_trained or self._cycle.optimizers)
        if call.site in self._update.idle or (is_lone and self.spare is not None):
            return
        self._start(call, caller, running)
        if is_lone and self._step and call.model is running.module and call.model is not None:
            self._hook.after_call_of(call.model, self._start_anew)

    def _start(
        self, call: ModelCall | None, caller: FrameType, running: RunningCall | None
    ) -> None:
        site, is_later = call and call.site, self.monitor.has_recorded
        is_missed = self._update.passes and not (is_later or self._starts_late)
        if is_missed or self._update.is_in_pass:
            return
        if not (self.monitor.may_record(site) and self.host.is_writer()):
            return
        models = Candidates(call and call.model, self._drawn, sys._getframe())
        step = Step(models, is_sure=call is None or (site == self._first_site and not is_later))
        settings = Settings(ignored=(LOADER_ITERATOR,), extra_probes=(step.probe,))
        batch = MicroBatch(models.root, settings=lambda: settings)
        if self.monitor.start(batch, caller, running, site=site):
            self._state, self._step = State.TENTATIVE, step
            self._limit_ops(None if step.is_sure else _MAX_OPS)

    def _review(self, step: Step, call: ModelCall) -> bool:
        """End the recording if this call shows that it is of no step, or that its step is over.

        Return True in the second case.
        """
        update = self._update
        if self._state is State.TENTATIVE:
            if step.is_sure:
                return False
            is_evaluating = step.repeats(call) and not step.may_train
            is_start = self._is_site_sure and call.site == self._first_site
            if (is_start and not self.monitor.has_recorded) or step.was_evaluation(call):
                self._cancel()
            elif is_evaluating or step.module_calls > _MAX_MODULE_CALLS:
                update.idle.update(each.site for each in (*step.calls, call))
                self._cancel()
            return False
        if not update.has_stepped and step.has_left_eval_mode() and not self.monitor.has_recorded:
            update.passes.clear()  # its backward pass was for a saliency map or an attack
            self._cancel()
            return False
        is_over = step.begins_again(call) or step.has_left_eval_mode()
        if update.has_stepped:
            is_evaluation = step.is_followed_by_evaluation(call)
            is_over = step.repeats(call) or call.site == self._first_site
            # An optimizer that is new since the last pass, and has not stepped, begins a training.
            is_over |= not update.optimizers and update.known < self._cycle.built
            is_over |= is_evaluation and not self._cycle.lacks_weights(update)
        if is_over:
            self._stop(None)
            self._state = State.TRAINING
            self._look_for_change_by_hand(call)
        return is_over

    def _look_for_change_by_hand(self, call: ModelCall) -> None:
        """After a recorded micro-batch, let the weights tell whether there has been a step."""
        cycle, update = self._cycle, self._update
        if cycle.have_stepped or not self.monitor.has_recorded or is_in_closure(sys._getframe()):
            return
        if cycle.is_by_hand:
            goes_on = call.has_grad and self.monitor.may_record(call.site)
            update.has_stepped = not goes_on or self.monitor.share_moved() > 0
        elif self.monitor.share_moved() > 1 / 2:  # a forward pass may change a few
            update.has_stepped = cycle.has_unseen_steps = True

    def _come_back(self) -> None:
        """After a step, begin the next round of this update, or else the next update."""
        update = self._update
        if self._state is not State.OVER and not update.has_stepped:
            return
        if self._state is not State.OVER and self._cycle.waits_for_another_round(update):
            update.rounds, update.has_stepped = update.rounds + 1, False
        else:
            self._next_update()

    def _note_training(self, is_late: bool) -> None:
        """Confirm the recording or, if one is due and none has begun, prepare for the next."""
        if not self.has_trained:
            self.has_trained, self.spare = True, None
        if self._state is State.TENTATIVE:
            self._limit_ops(None)
        if self._step is not None:
            self._state = State.RECORDING
            self._step.passes += 1
        elif self._state is State.AWAITING:
            self._state = State.TRAINING
            if self.monitor.is_due_in(0) and not self.is_recorded_by_script:
                self._first_site = None
                self._calls_no_module = not (is_late or self._update.has_call)

    def _limit_ops(self, more: int | None) -> None:
        if not self.monitor.limit_ops(more):
            self._cancel()

    def _cancel(self) -> None:
        """Give up the recording, if there is one. The update stays due."""
        step, self._step = self._step, None
        if step is None:
            return
        self._state = State.TRAINING if self._update.passes else State.AWAITING
        self._update.has_restarted = True
        self._update.gave_up_gradients |= any(each.has_grad for each in step.calls)
        if self.has_trained or self.spare is not None:
            self.monitor.cancel()
        else:
            step.models.narrow()
            self.monitor.stop(is_step=self._keep_as_spare)

    def _keep_as_spare(self, recording: Recording) -> bool:
        self.spare = recording
        return False

    def _stop(self, error: BaseException | None) -> None:
        """End the recording of a training step, if there is one."""
        step = self._step
        if step is None or (self.monitor.has_recorded and not (step.passes or error)):
            return self._cancel()
        self._step = None
        if not step.models.in_step():  # as when the whole step is compiled
            step.models.note_trained(held_by(self._cycle.optimizers))
        models = step.models.narrow()
        if not self.monitor.has_recorded or len(models) > len(self._models):
            self._models = weakref.WeakValueDictionary(models)
        self._drawn.update(models.values())
        return self.monitor.stop(error, functools.partial(self._is_step, step, error))

    def _is_step(self, step: Step, error: BaseException | None, recording: Recording) -> bool:
        """Refuse a recording that began at the wrong call, but not two in a row, nor a NaN's."""
        if error is not None and self._state is State.TENTATIVE:
            is_step = step.is_sure or bool(batch_sizes()) or is_from_model(error, recording)
            self.spare = None if is_step else self.spare
            return is_step
        if self.monitor.has_recorded:
            return True
        if error is None and self.spare is None and not step.is_sure and not has_nan(recording):
            is_late = self._update.gave_up_gradients and has_unseen_start(recording)
            if is_late or step.began_with_a_trial(recording):
                return self._keep_as_spare(recording)
        self.spare, self._calls_no_module = None, not step.calls
        self._first_site = step.calls[0].site if step.calls else None
        self._is_site_sure = not self._update.has_restarted
        return True

    def _complete(self, frame: FrameType) -> None:
        """End the update now or, if its weights are watched, at the next call."""
        if self._step is not None and self._hook.is_in_compiled_code:
            self._state = State.OVER
            return
        self._stop(None)
        self._state = State.OVER
        if self._calls_no_module or not self.monitor.is_watching:
            self._next_update()
        if self._calls_no_module:  # so nothing will tell us when the next step begins
            self._start(None, describe_call(None, frame)[1], None)

    def _next_update(self) -> None:
        self._stop(None)
        self._starts_late |= self.monitor.is_due_in(0) and bool(self._update.idle)
        self._number += self._end_update()
        self._skipped += self._update.has_overflowed
        if self._cycle.end(self._update):
            self._first_site = None
        self._last_passes = set(self._update.passes)
        self._state, self._update = State.AWAITING, Update()
        # A loop's own counter goes on when a scaler skips a step.
        self.monitor.begin_update(
            self._number, self._known_models, step=self._number + self._skipped
        )

    def _known_models(self) -> dict[str, nn.Module]:
        if self._step is not None and not self._models:
            return self._step.models.in_step()
        return dict(self._models)

    def _end_update(self) -> int:
        """Return how many updates it counts as."""
        update, count = self._update, self._cycle.count(self._update)
        logger.disabled = False  # as a script's `dictConfig` leaves it
        if update.has_overflowed:
            self.monitor.observe(is_skipped=True)
        else:
            self.monitor.observe(kind=(update.passes, update.optimizers))
        if self.monitor.has_recorded:
            self.monitor.name_unstepped(self._cycle.sat_out(update))
        length = max(count, 1) if update.optimizers else 1 + count // MIN_PASSES
        self.monitor.end_update(count=length, is_late=update.is_late)
        return count

    def _look_for_new_model(self, optimizer: Optimizer) -> None:
        """Ask for a graph if this is the first step of one that trains a model which is in none."""
        cycle = self._cycle
        if cycle.add(optimizer) in cycle.have_stepped or self._trainings >= _MAX_TRAININGS:
            return
        drawn = {id(weight) for model in self._drawn for weight in model.parameters()}
        if drawn.isdisjoint(map(id, held_by([optimizer]))):
            # Its curves need no graph, which only a named update may get.
            models = Candidates(None, (), sys._getframe())
            training = (x for x, n in cycle.optimizers.items() if n in self._update.optimizers)
            models.note_trained(held_by([*training, optimizer]))
            self._models = weakref.WeakValueDictionary(models.narrow())
            if cycle.have_stepped:
                self._trainings += 1
                self.monitor.record_also(self._number + 2)

    def _script_is_recording(self) -> bool:
        """Tell whether to stand aside for the script's own `trace` or `record`."""
        modes = [each for each in private.active_modes() if isinstance(each, RecordingMode)]
        if len(modes) <= (self._step is not None):
            return False
        is_training = all(each.is_training for each in modes)
        self.is_recorded_by_script |= is_training and not self.host.shares_steps
        return not (is_training and self.host.shares_steps)

    def _has_other_gradients(self, optimizer: Optimizer) -> bool:
        """Tell whether the script gets its gradients otherwise, as from `autograd.grad`."""
        with private.disable_torch_function():
            weights = () if self._last_passes else held_by([optimizer])
            return any(each.grad is not None for each in weights)
