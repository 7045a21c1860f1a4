"""Finds the updates of a hand-written training loop, and hands them to the step logger.

An update is over when its optimizers have stepped or, if there are none, after each backward pass.
A recording ends then, or when the loop comes back to the *first site*: that of its first call.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Callable, Sequence, TypeVar, cast

from torch import nn
from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import held_by
from ..._capture.compat.training import LOADER_ITERATOR, CallHook
from ..._capture.containers import find_tensors
from ..._capture.mode import RecordingMode
from ..._capture.settings import Settings
from ..._capture.watcher import RunningCall
from ..._data.recording import Recording
from ..._log import logger
from ..clock import Phase
from ..guarded import warn_on_error
from ..optimizers import checkable_optimizers
from ..step_logger import StepLogger
from .calls import (
    ModelCall,
    begins_step,
    describe_call,
    has_left_eval_mode,
    is_from_step,
    is_in_closure,
    is_nested,
    repeats_evaluation,
)
from .follower import Follower
from .models import Candidates, has_weights
from .optimizers import Optimizers

_Method = TypeVar("_Method", bound=Callable[..., None])

_MAX_MODULE_CALLS = 20_000  # in a recording that no backward pass has confirmed
_MAX_OPS = 10_000  # in such a recording, between two calls of modules: it may be preparing data
_MAX_PASSES = 256  # if no optimizer has ever stepped by then, we can't see it step
_MAX_TRAININGS = 8  # further models, each of which gets a graph


@dataclass
class _Update:
    """What has been seen of the present update."""

    passes: list[tuple[Any, int]] = field(default_factory=list)  # where each backward was called
    stepped: set[int] = field(default_factory=set)  # the optimizers' numbers
    idle: set[int] = field(default_factory=set)  # the sites of an evaluation
    has_call: bool = False
    is_recorded: bool = False
    is_timing: bool = False
    is_over: bool = False
    has_overflowed: bool = False

    def kind(self) -> object:
        """Return what must be the same for the losses of two updates to be comparable."""
        return self.passes, self.stepped


@dataclass
class _Attempt:
    """A running recording. Until a backward pass, it may turn out to be of no training step."""

    models: Candidates
    calls: list[ModelCall] = field(default_factory=list)
    module_calls: int = 0
    is_sure: bool = False  # it began where a step is known to begin
    has_trained: bool = False


def _event(method: _Method) -> _Method:
    """Skip other threads and processes, keep our errors from the script, and set the hook after."""

    @functools.wraps(method)
    def guarded(loop: Loop, *args: Any) -> None:
        if not loop.is_on or loop.home != (os.getpid(), threading.get_ident()):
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
        loop.follower.cannot_follow("the script goes on after that error")

    return cast(_Method, guarded)


class Loop:
    """Listens to torch. Modules are hooked only while a step is awaited or recorded."""

    def __init__(self, steps: StepLogger, follower: Follower) -> None:
        self.steps, self.follower = steps, follower
        steps.skips_left = 0
        self.is_on = False
        self.home = os.getpid(), threading.get_ident()
        self.has_trained = False
        self.is_recorded_by_script = False
        self.first_call: Recording | None = None  # kept until the script trains
        self._hook = CallHook(self._before_call)
        self._optimizers = Optimizers()
        self._have_stepped: set[int] = set()
        self._models: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._drawn: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trainings = 0
        self._attempt: _Attempt | None = None
        self._first_site: int | None = None
        self._missed: _Update | None = None  # was due, and came to its backward pass unrecorded
        self._scaled: tuple[int, object] = (0, None)
        self._calls_no_module = self._was_in_eval_mode = self._steps_unseen = False
        self._number = 0
        self._update, self._previous = _Update(), _Update()
        self._usual_kind: object = None
        self._begin_update()

    def switch(self, is_on: bool) -> None:
        """Listen, or stand aside."""
        if is_on and self._hook.is_on:  # a rank may learn its number late
            is_on = self.follower.is_writer()
        self.is_on = is_on
        if not is_on:
            self._drop()
        update, steps = self._update, self.steps
        if update.is_over or update.stepped:
            is_awaited = steps.updates.is_open or steps.schedule.is_due_in(1)
        else:
            is_due = not update.passes and steps.schedule.is_due_in(0)
            is_awaited = is_due or (steps.is_timed and not update.is_timing)
        self._hook.switch(is_on and (is_awaited or self._attempt is not None))

    def finish(self, error: BaseException | None) -> None:
        """Report what is left when the script has ended. `error` is what it raised."""
        attempt, update = self._attempt, self._update
        self.is_on = False
        if attempt is not None and (attempt.has_trained or is_from_step(error, attempt.calls)):
            self.first_call = None
            self._stop(error)
        self.switch(False)
        if update.is_over or update.stepped or (update.passes and error is None):
            self._end_update()
        self.steps.end_update(error or StopIteration())  # this one has not happened
        self.steps.spikes.finish()
        if error is not None:
            self.steps.explain_out_of_memory(error)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        with warn_on_error("follow the script"):
            self._optimizers.number(optimizer)

    @_event
    def loss_scaled(self, loss: object, scaled: object) -> None:
        if scaled is not loss:
            self.steps.spikes.has_loss_scaler = True
            self._scaled = id(scaled), loss

    def before_backward(self, loss: object, caller: FrameType) -> None:
        if self.is_on and self.home[0] == os.getpid() and self.home[1] != threading.get_ident():
            self.follower.cannot_follow("the script trains in a second thread")
        self._before_backward(loss, (caller.f_code, caller.f_lineno))

    @_event
    def _before_backward(self, loss: object, site: tuple[Any, int]) -> None:
        update, steps = self._update, self.steps
        self.has_trained, self.first_call = True, None
        self._limit_ops(None)
        is_late = bool(update.stepped) and site in update.passes and not update.is_over
        if not (self._have_stepped or self._is_by_hand() or is_in_closure(sys._getframe())):
            is_late = self._steps_unseen = self._optimizers.have_stepped_unseen()
        if (update.is_over or is_late) and self._attempt is None:
            update = self._next_update()
        if self._attempt is not None:
            self._attempt.has_trained = True
        elif not (update.passes or self.is_recorded_by_script) and steps.schedule.due():
            self._first_site, self._missed = None, None if is_late else update
        elif update.passes and update.is_recorded:
            steps.updates.before_unrecorded_backward()
        update.passes.append(site)
        (scaled, unscaled), self._scaled = self._scaled, (0, None)
        steps.spikes.add_loss(unscaled if id(loss) == scaled else loss)
        steps.is_timed &= update.is_timing
        if steps.is_timed:
            steps.clock.enter(Phase.BACKWARD)

    @_event
    def after_backward(self, caller: FrameType) -> None:
        update, attempt = self._update, self._attempt
        if self.steps.is_timed:  # until the next micro-batch's call, the script loads data
            update.is_timing = len(update.passes) >= len(self._previous.passes)
            self.steps.clock.enter(Phase.UPDATE if update.is_timing else None)
        if not self._have_stepped and len(update.passes) >= _MAX_PASSES:
            self._steps_unseen = not is_in_closure(caller)
        if update.is_over or (self._is_by_hand() and not (attempt and attempt.calls)):
            self._complete(caller)

    @_event
    def gradients_clipped(self, norm: object) -> None:
        self.steps.spikes.set_norm(norm)

    @_event
    def optimizer_stepped(self, optimizer: Optimizer, is_in_backward: bool) -> None:
        update, optimizers, spikes = self._update, self._optimizers, self.steps.spikes
        if not (update.passes or self._has_other_gradients(optimizer)):
            return  # it is idle, or is a subclass or a wrapper whose inner step has been seen
        number = optimizers.number(optimizer)
        self.has_trained, self.first_call, self._steps_unseen = True, None, False
        self._limit_ops(None)
        if self._attempt is not None and not is_in_backward:
            self._attempt.has_trained = True
            optimizers.set_models(self._attempt.models.in_step().values())
        elif number not in self._have_stepped and not is_in_backward:
            self._look_for_new_model(optimizer)
        self._have_stepped.add(number)
        if not update.stepped:
            spikes.read_rates([optimizer])
        update.stepped.add(number)
        if is_in_backward:
            update.is_over = True
            return
        spikes.before_gradients_are_cleared()
        # Without a first site to wait for, the last update says which optimizers take part.
        is_as_before = self._first_site is None and update.stepped == self._previous.stepped
        if (
            is_as_before
            or self._missed is update
            or optimizers.partners(optimizer) <= update.stepped
        ):
            is_watched = self.steps.updates.is_open
            self._complete(sys._getframe(), is_watched and optimizers.holds_own_weights(optimizer))

    @_event
    def scaler_updated(self) -> None:
        update = self._update
        if update.passes and not (update.stepped or update.is_over):
            update.has_overflowed = True
            self._complete(sys._getframe())

    def _before_call(self, module: nn.Module | None, args: Any, frame: FrameType) -> None:
        if (attempt := self._attempt) is not None and self.is_on:
            attempt.module_calls += 1
            if not (attempt.has_trained or attempt.is_sure):
                self._limit_ops(_MAX_OPS)
        if not (is_nested(frame, 0 if module is None else 1) or private.is_in_backward()):
            self._before_model(module, args, frame)

    @_event
    def _before_model(self, module: nn.Module | None, args: Any, frame: FrameType) -> None:
        if private.is_jit_tracing() or not (module is None or has_weights(module)):
            return
        call, caller = describe_call(module, frame)
        attempt, update, steps = self._attempt, self._update, self.steps
        if call.model is None:  # compiled code may also be the optimizer's, or a metric's
            first = attempt.calls[0].site if attempt and attempt.calls else self._first_site
            if (update.passes and call.site != first) or not find_tensors(args):
                return
        if not (attempt and attempt.has_trained) and self._script_is_recording():
            self._drop()
            return
        if attempt is not None and not attempt.has_trained:
            self._review(attempt, call)
        elif attempt is not None and not update.stepped and has_left_eval_mode(attempt.calls):
            self._drop()  # its backward pass was for a saliency map or an attack
            update.passes.clear()
        elif attempt is not None and self._is_past_step(attempt, call):
            self._stop(None)
            update.is_over |= bool(update.stepped) or self._is_by_hand()
        if update.is_over or (update.stepped and call.site == self._first_site):
            update = self._next_update()
        update.has_call = True
        # Such a call is no part of a training loop, and the script may free its model after it.
        is_lone = call.model is module and not (call.has_grad or call.loops or self._attempt)
        is_idle = call.site in update.idle or (is_lone and (self.has_trained or self.first_call))
        if not (self._attempt or update.passes or is_idle):
            self._start(call, caller, RunningCall(module, args, frame))
            if is_lone and self._attempt and module is not None:
                self._hook.after_call_of(module, self._lone_call_ended)
        if self._attempt is not None:
            self._attempt.calls.append(call)
            self._attempt.models.note_call(call.model)
        elif steps.is_timed and (update.passes or call.site == self._first_site):
            update.is_timing = True
            steps.clock.enter(Phase.FORWARD)

    def _script_is_recording(self) -> bool:
        """Tell whether to stand aside for the script's own `trace` or `record`."""
        modes = [each for each in private.active_modes() if isinstance(each, RecordingMode)]
        if len(modes) <= (self._attempt is not None):
            return False
        is_real_step = all(each.is_real_step for each in modes)
        self.is_recorded_by_script |= is_real_step and not self.follower.shares_steps
        return not (is_real_step and self.follower.shares_steps)

    @_event
    def _lone_call_ended(self) -> None:
        self._drop()

    def _limit_ops(self, more: int | None) -> None:
        """Drop the recording if it has reached its last limit."""
        if self.steps.session is not None and not self.steps.session.limit_ops(more):
            self._drop()

    def _review(self, attempt: _Attempt, call: ModelCall) -> None:
        """Drop the recording if this call shows that it is not of a training step."""
        if attempt.is_sure:
            return
        is_new_model = call.model is not None and not attempt.models.knows(call.model)
        is_new_model &= not any(each.may_train and each.loops for each in attempt.calls)
        if call.site == self._first_site or is_new_model or begins_step(call, attempt.calls):
            self._drop()
        elif repeats_evaluation(call, attempt.calls) or attempt.module_calls > _MAX_MODULE_CALLS:
            self._update.idle.update(each.site for each in (*attempt.calls, call))
            self._drop()

    def _is_past_step(self, attempt: _Attempt, call: ModelCall) -> bool:
        """Tell whether this call begins the next micro-batch, or an evaluation."""
        if any(each.site == call.site for each in attempt.calls):
            return True
        if self._is_by_hand():
            return not call.may_train
        has_trained = any(each.model is call.model and each.has_grad for each in attempt.calls)
        return bool(self._update.stepped) and has_trained and not call.has_grad

    def _start(
        self, call: ModelCall | None, caller: FrameType, running: RunningCall | None = None
    ) -> None:
        steps = self.steps
        if not ((request := steps.schedule.due()) and self.follower.is_writer()):
            return
        models = Candidates(call and call.model, caller)
        is_known = call is None or call.model is None or self._was_recorded(call.model)
        if not (is_known and steps.updates.is_open and self._models):
            steps.updates.forget()
            steps.updates.begin(lambda: [*models.models.values()], True)
        settings = functools.partial(
            Settings,
            optimizers=self._named_optimizers,
            ignored=(LOADER_ITERATOR,),
            extra_probes=(models.probe,),
        )
        is_sure = call is None or call.site == self._first_site
        is_sure |= self._missed is not None and self._missed.has_call
        steps.start(models.root, settings, request, caller, running)
        if steps.session is not None:
            self._attempt = _Attempt(models, is_sure=is_sure)
            self._limit_ops(None if is_sure else _MAX_OPS)

    def _was_recorded(self, module: nn.Module) -> bool:
        return any(each is module for model in self._models.values() for each in model.modules())

    def _named_optimizers(self) -> Sequence[Any]:
        """Name the optimizers only if the recording ends before it can see them step."""
        if self._update.stepped or self._attempt is not None or self._was_in_eval_mode:
            return ()
        named = checkable_optimizers(self._optimizers.of_models(), *self._models.values())
        return named() if named else ()

    def _drop(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        attempt.models.narrow()
        is_first = not self.has_trained and self.first_call is None
        self.first_call = self.steps.withdraw(keep=is_first) or self.first_call
        if not self._models:
            self.steps.updates.forget()  # it holds models that the script may want to free

    def _stop(self, error: BaseException | None) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return
        if not attempt.models.in_step():  # as when the whole step is compiled
            attempt.models.note_trained(held_by(self._optimizers.numbers))
        models = attempt.models.narrow()
        self._was_in_eval_mode = not any(each.is_training for each in attempt.calls)
        self._models = weakref.WeakValueDictionary(models)
        self._drawn.update(models.values())
        self._optimizers.set_models(models.values())
        self._first_site = attempt.calls[0].site if attempt.calls else None
        self._update.is_recorded = True
        devices = (weight.device for model in models.values() for weight in model.parameters())
        self.steps.clock.device = next(devices, self.steps.clock.device)
        self._missed, self._calls_no_module = None, not attempt.calls
        self.steps.stop(error)

    def _complete(self, frame: FrameType, are_weights_final: bool = False) -> None:
        """End the update. A watched one may last until the next call: master weights are copied."""
        self._update.is_over = True
        if self._attempt is not None and self._hook.is_in_compiled_code:
            return
        steps, missed = self.steps, self._missed
        calls_no_module = self._calls_no_module or (missed is not None and not missed.has_call)
        self._stop(None)
        steps.clock.enter(None)
        if calls_no_module or are_weights_final or not steps.updates.is_open:
            self._next_update()
        if calls_no_module:  # so nothing will tell us when the next step begins
            self._start(None, describe_call(None, frame)[1])

    def _next_update(self) -> _Update:
        self._end_update()
        if not self._update.has_overflowed:
            self._number, self._previous = self._number + 1, self._update
        self._update = _Update()
        self._begin_update()
        return self._update

    def _begin_update(self) -> None:
        self.steps.begin_update(self._number, lambda: dict(self._models))
        if not self._models:
            self.steps.updates.forget()

    def _end_update(self) -> None:
        logger.disabled = False  # as a script's `dictConfig` leaves it
        steps, kind = self.steps, self._update.kind()
        if self._update.has_overflowed:
            steps.is_timed = False
            steps.spikes.skip()
        elif self._usual_kind is None:
            self._usual_kind = kind
        elif kind != self._usual_kind:
            steps.spikes.skip()
            if kind == self._previous.kind():  # another training, or another phase
                self._usual_kind = kind
                steps.spikes.start_afresh()
        steps.end_update()

    def _look_for_new_model(self, optimizer: Optimizer) -> None:
        """Ask for a graph if this optimizer trains a model that is in none so far."""
        drawn = {id(weight) for model in self._drawn for weight in model.parameters()}
        is_new = drawn.isdisjoint(map(id, held_by([optimizer])))
        if is_new and self._have_stepped and self._trainings < _MAX_TRAININGS:
            self._trainings += 1
            self._first_site = None
            self.steps.schedule.add_default(self._number + 2)

    def _is_by_hand(self) -> bool:
        return self._steps_unseen or not self._optimizers.numbers

    def _has_other_gradients(self, optimizer: Optimizer) -> bool:
        """Tell whether the script gets its gradients otherwise, as from `autograd.grad`."""
        with private.disable_torch_function():
            weights = () if self._previous.passes else held_by([optimizer])
            return any(each.grad is not None for each in weights)
