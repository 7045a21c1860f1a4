"""Turns torch's events in a hand-written training loop into updates and recordings.

An update is over when its optimizers have stepped or, if there are none, after each backward pass.
A recording ends then, or when the loop comes back to the *first site*: that of its first call.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from types import FrameType
from typing import Any, Callable, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from ..._capture.compat import private
from ..._capture.compat.optimizers import held_by
from ..._capture.compat.training import CallHook
from ..._capture.containers import find_tensors
from ..._capture.mode import RecordingMode
from ..._capture.watcher import RunningCall
from ..clock import Phase
from ..guarded import warn_on_error
from .attempts import Attempt, Attempts
from .calls import (
    ModelCall,
    describe_call,
    has_left_eval_mode,
    is_from_step,
    is_in_closure,
    is_nested,
)
from .follower import Follower
from .models import has_weights
from .optimizers import Optimizers
from .updates import Updates

_Method = TypeVar("_Method", bound=Callable[..., None])

_MAX_PASSES = 256  # if no optimizer has ever stepped by then, we can't see it step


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

    def __init__(self, follower: Follower) -> None:
        self.follower = follower
        self._optimizers = Optimizers()
        self._begin()

    def _begin(self) -> None:
        follower = self.follower
        steps = self.steps = follower.steps(torch.device("cpu"))
        steps.skips_left = 0
        self.is_on = False
        self.home = os.getpid(), threading.get_ident()
        self.is_recorded_by_script = False
        self._hook = CallHook(self._before_call)
        self._updates = Updates(steps)
        self.attempts = Attempts(steps, self._updates, self._optimizers, follower.is_writer)
        self._have_stepped: set[int] = set()
        self._scaled: tuple[int, object] = (0, None)
        self._steps_unseen = False

    def restart(self, is_on: bool) -> None:
        """Forget all but the optimizers, in a fork that trains for itself."""
        self.switch(False)
        self.steps.end_update(StopIteration())
        self._begin()
        self.switch(is_on)

    def switch(self, is_on: bool) -> None:
        """Listen, or stand aside."""
        if is_on and self._hook.is_on:  # a rank may learn its number late
            is_on = self.follower.is_writer()
        self.is_on = is_on
        if not is_on:
            self.attempts.drop()
        update, steps = self._updates.current, self.steps
        if update.is_over or update.stepped:
            is_awaited = steps.updates.is_open or steps.schedule.is_due_in(1)
        else:
            is_due = not update.passes and steps.schedule.is_due_in(0)
            is_awaited = is_due or (steps.is_timed and not update.is_timing)
        self._hook.switch(is_on and (is_awaited or self.attempts.current is not None))

    def finish(self, error: BaseException | None) -> None:
        """Report what is left when the script has ended. `error` is what it raised."""
        attempt, update = self.attempts.current, self._updates.current
        self.is_on = False
        if attempt is not None and (attempt.has_trained or is_from_step(error, attempt.calls)):
            self.attempts.first_call = None
            self.attempts.stop(error)
        self.switch(False)
        if update.is_over or update.stepped or (update.passes and error is None):
            self._updates.end()
        self.steps.end_update(error or StopIteration())  # this one has not happened
        self.steps.spikes.finish()
        if error is not None:
            self.steps.explain_out_of_memory(error)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        with warn_on_error("follow the script"):
            self.follower.enter_process()
            self._optimizers.number(optimizer)

    @_event
    def loss_scaled(self, loss: object, scaled: object) -> None:
        if scaled is not loss:
            self.steps.spikes.has_loss_scaler = True
            self._scaled = id(scaled), loss

    def before_backward(self, loss: object, caller: FrameType) -> None:
        with warn_on_error("follow the script"):
            self.follower.enter_process()
            self.follower.training_seen()
        if self.is_on and self.home[0] == os.getpid() and self.home[1] != threading.get_ident():
            self.follower.cannot_follow("the script trains in a second thread")
        self._before_backward(loss, (caller.f_code, caller.f_lineno))

    @_event
    def _before_backward(self, loss: object, site: tuple[Any, int]) -> None:
        update, steps = self._updates.current, self.steps
        self.attempts.note_training()
        is_late = bool(update.stepped) and site in update.passes and not update.is_over
        if not (self._have_stepped or self._is_by_hand() or is_in_closure(sys._getframe())):
            is_late = self._steps_unseen = self._optimizers.have_stepped_unseen()
        if (update.is_over or is_late) and self.attempts.current is None:
            update = self._updates.advance()
        if self.attempts.current is not None:
            self.attempts.current.has_trained = True
        elif not (update.passes or self.is_recorded_by_script) and steps.schedule.due():
            self.attempts.first_site, self.attempts.missed = None, None if is_late else update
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
        update, attempt = self._updates.current, self.attempts.current
        if self.steps.is_timed:  # until the next micro-batch's call, the script loads data
            update.is_timing = len(update.passes) >= len(self._updates.previous.passes)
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
        update, optimizers, spikes = self._updates.current, self._optimizers, self.steps.spikes
        if not (update.passes or self._has_other_gradients(optimizer)):
            return  # it is idle, or is a subclass or a wrapper whose inner step has been seen
        number = optimizers.number(optimizer)
        self._steps_unseen = False
        if not update.passes:
            self.follower.training_seen()
        self.attempts.note_training()
        if self.attempts.current is not None and not is_in_backward:
            self.attempts.current.has_trained = True
            optimizers.set_models(self.attempts.current.models.in_step().values())
        elif self._have_stepped and number not in self._have_stepped and not is_in_backward:
            self.attempts.look_for_new_model(optimizer)
        self._have_stepped.add(number)
        if not update.stepped:
            spikes.read_rates([optimizer])
        update.stepped.add(number)
        if is_in_backward:
            update.is_over = True
            return
        spikes.before_gradients_are_cleared()
        # Without a first site to wait for, the last update says which optimizers take part.
        is_as_before = (
            self.attempts.first_site is None and update.stepped == self._updates.previous.stepped
        )
        if (
            is_as_before
            or self.attempts.missed is update
            or optimizers.partners(optimizer) <= update.stepped
        ):
            is_watched = self.steps.updates.is_open
            self._complete(sys._getframe(), is_watched and optimizers.holds_own_weights(optimizer))

    @_event
    def scaler_updated(self) -> None:
        update = self._updates.current
        if update.passes and not (update.stepped or update.is_over):
            update.has_overflowed = True
            self._complete(sys._getframe())

    def _before_call(self, module: nn.Module | None, args: Any, frame: FrameType) -> None:
        if self.is_on:
            self.attempts.count_module_call()
        if not (is_nested(frame, 0 if module is None else 1) or private.is_in_backward()):
            self._before_model(module, args, frame)

    @_event
    def _before_model(self, module: nn.Module | None, args: Any, frame: FrameType) -> None:
        if private.is_jit_tracing() or not (module is None or has_weights(module)):
            return
        call, caller = describe_call(module, frame)
        attempt, update, steps = self.attempts.current, self._updates.current, self.steps
        if call.model is None:  # compiled code may also be the optimizer's, or a metric's
            first = attempt.calls[0].site if attempt and attempt.calls else self.attempts.first_site
            if (update.passes and call.site != first) or not find_tensors(args):
                return
        self.follower.model_called(call.model)
        if not (attempt and attempt.has_trained) and self._script_is_recording():
            self.attempts.drop()
            return
        if attempt is not None and not attempt.has_trained:
            self.attempts.review(attempt, call)
        elif attempt is not None and not update.stepped and has_left_eval_mode(attempt.calls):
            self.attempts.drop()  # its backward pass was for a saliency map or an attack
            update.passes.clear()
        elif attempt is not None and self._is_past_step(attempt, call):
            self.attempts.stop(None)
            update.is_over |= bool(update.stepped) or self._is_by_hand()
        if update.is_over or (update.stepped and call.site == self.attempts.first_site):
            update = self._updates.advance()
        update.has_call = True
        # Such a call is no part of a training loop, and the script may free its model after it.
        is_lone = call.model is module and not (
            call.has_grad or call.loops or self.attempts.current
        )
        is_idle = call.site in update.idle or (
            is_lone and (self.attempts.has_trained or self.attempts.first_call)
        )
        if not (self.attempts.current or update.passes or is_idle):
            self.attempts.start(call, caller, RunningCall(module, args, frame))
            if is_lone and self.attempts.current and module is not None:
                self._hook.after_call_of(module, self._lone_call_ended)
        if self.attempts.current is not None:
            self.attempts.current.calls.append(call)
            self.attempts.current.models.note_call(call.model)
        elif steps.is_timed and (update.passes or call.site == self.attempts.first_site):
            update.is_timing = True
            steps.clock.enter(Phase.FORWARD)

    def _script_is_recording(self) -> bool:
        """Tell whether to stand aside for the script's own `trace` or `record`."""
        modes = [each for each in private.active_modes() if isinstance(each, RecordingMode)]
        if len(modes) <= (self.attempts.current is not None):
            return False
        is_real_step = all(each.is_real_step for each in modes)
        self.is_recorded_by_script |= is_real_step and not self.follower.shares_steps
        return not (is_real_step and self.follower.shares_steps)

    @_event
    def _lone_call_ended(self) -> None:
        self.attempts.drop()

    def _is_past_step(self, attempt: Attempt, call: ModelCall) -> bool:
        """Tell whether this call begins the next micro-batch, or an evaluation."""
        if any(each.site == call.site for each in attempt.calls):
            return True
        if self._is_by_hand():
            return not call.may_train
        has_trained = any(each.model is call.model and each.has_grad for each in attempt.calls)
        return bool(self._updates.current.stepped) and has_trained and not call.has_grad

    def _complete(self, frame: FrameType, are_weights_final: bool = False) -> None:
        """End the update. A watched one may last until the next call: master weights are copied."""
        self._updates.current.is_over = True
        if self.attempts.current is not None and self._hook.is_in_compiled_code:
            return
        steps, missed = self.steps, self.attempts.missed
        calls_no_module = self.attempts.calls_no_module or (
            missed is not None and not missed.has_call
        )
        self.attempts.stop(None)
        steps.clock.enter(None)
        if calls_no_module or are_weights_final or not steps.updates.is_open:
            self._updates.advance()
        if calls_no_module:  # so nothing will tell us when the next step begins
            self.attempts.start(None, describe_call(None, frame)[1])

    def _is_by_hand(self) -> bool:
        return self._steps_unseen or not self._optimizers.numbers

    def _has_other_gradients(self, optimizer: Optimizer) -> bool:
        """Tell whether the script gets its gradients otherwise, as from `autograd.grad`."""
        with private.disable_torch_function():
            weights = () if self._updates.previous.passes else held_by([optimizer])
            return any(each.grad is not None for each in weights)
