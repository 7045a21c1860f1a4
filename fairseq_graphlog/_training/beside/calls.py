"""Hears the calls of models between two backward passes, and tells evaluation from training.

Modules are hooked after `eval()` or the start of a DataLoader. Between steps they are hooked only
in the first epoch, and until the first validation. The hook goes when the next step's model is
called, or a pass has no more to show.
"""

from __future__ import annotations

import collections
import functools
import os
import traceback
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, Callable, Mapping

import torch
from torch import nn

from ..._capture.compat import compiled, private, wrappers
from ..._capture.compat.bytecode import ResultUse, use_of_result
from ..._capture.compat.optimizers import StepCallers, call_site
from ..._capture.compat.training import CallHook, batches_drawn, sampler_of
from ..._capture.scopes.code import local_variable
from ..._checks.validation import is_held_out
from ..._data.beside import Beside, Evaluation
from ..._data.updates import Line
from ..._log import stops_on_error
from ..._probes.fingerprints import Snapshot, snapshot
from ..._probes.modes import depends_on_mode
from ..script.calls import is_nested
from ..script.models import describe_call, has_weights
from .examples import Examples
from .layers import ActiveLayers

_OUR_PASSES = str(Path(__file__).parents[2] / "_passes")
_MAX_CALLS = 20_000  # between two backward passes
_MAX_SITES = 1024
_MAX_WAIT = 20_000  # updates, for the first validation
_ENOUGH_CALLS = 8  # without one example of training
_LOOKS = 32  # at a whole pass from one site. After that, and if all is well, its first call will do
_guarded = stops_on_error("watch the validation")


@dataclass
class _Pass:
    """An `Evaluation` that is under way, and may yet turn out to be training."""

    evaluation: Evaluation
    module: int  # the ids of what was called, and of the model that holds it
    model: int
    has_grad: bool
    loader: int  # how many had started by its first call
    first_batch: Snapshot | None = None
    draws: int = 0  # how many of its calls had a new batch of a DataLoader that has just started
    drawn: int = 0
    is_training_loader: bool = False


class Calls:
    """Fills in the evaluations of a `Beside`."""

    def __init__(self, seen: Beside) -> None:
        self.is_on = True  # until a fault
        self._models: Mapping[str, nn.Module] = {}
        self._has_modes = False
        self._seen, self._examples = seen, Examples(seen)
        self._hook: CallHook | None = None  # from the first backward pass on, unless paused
        self._process = os.getpid()
        self._passes: dict[int, _Pass] = {}  # by site
        self._ended: list[_Pass] = []  # by the start of another DataLoader
        self._layers: ActiveLayers | None = None  # of the latest pass
        self._is_in_first_call = False  # of that pass
        self._calls = 0  # these three are since the last step
        self._has_new_loader = self._has_training_call = False
        self._loader: Callable[[], Any] = lambda: None  # the latest that has started
        self._loaders = self._drawn = 0  # how many have, and its batches by the last step
        self._is_in_step = False  # of a trainer
        self._training_sites: set[int] = set()
        self._training_samplers: weakref.WeakValueDictionary[int, Any]
        self._training_samplers = weakref.WeakValueDictionary()
        self._entries: set[int] = set()  # the ids of the modules with which a step has begun
        self._later: set[int] = set()  # and of those that got their results
        self._last: dict[int, tuple[int, int]] = {}  # by site: the clock and the digest
        self._looks: collections.Counter[tuple[int, bool]] = collections.Counter()
        self._listens_until = -1  # a clock

    @_guarded
    def set_models(self, models: Mapping[str, nn.Module], are_new: bool) -> None:
        """The mapping must not keep them alive. If they `are_new`, another training has begun."""
        if are_new and self._seen.clock:
            self._examples.forget_training()
            self._entries.clear()
        if are_new or self._seen.clock == 1:  # by then, a recording has shown functional dropout
            self._has_modes = any(map(depends_on_mode, models.values()))
        self._models = models

    @_guarded
    def begin_step(self) -> None:
        """A trainer begins a micro-batch, so none of the next calls is an evaluation."""
        self._close(has_backward=False)
        self._hook, self._is_in_step = self._hook or CallHook(self._before_call), True
        self._hook.switch(self._examples.wants_training)

    def end_step(self) -> None:
        if self._hook is not None and self._is_in_step:
            self._is_in_step = False
            self._hook.switch(False)

    @_guarded
    def after_backward(self) -> None:
        """Outside a trainer, only this shows which calls were training."""
        self._close(has_backward=True)
        self._hook = self._hook or CallHook(self._before_call)
        seen = self._seen
        # A script that forgets `eval()` and has no DataLoader gives no sign of its validation.
        may_validate = self._has_modes and not seen.evaluations and seen.clock < _MAX_WAIT
        self._switch(
            self._examples.wants_training or may_validate or seen.clock <= self._listens_until
        )

    @_guarded
    def listen(self, loader: object = None) -> None:
        """An evaluation may be about to begin."""
        if loader is not None:
            self._loader, self._loaders, self._drawn = weakref.ref(loader), self._loaders + 1, 0
            self._has_new_loader = True
        if self._hook is not None and self._hook.is_at_home and not self._is_in_step:
            self._switch(self._calls < _MAX_CALLS)

    def pause(self) -> None:
        """Hear nothing until the next step."""
        hook, self._hook, self._is_in_step = self._hook, None, False
        if hook is not None:
            hook.switch(False)

    @_guarded
    def finish(self) -> None:
        self._close(has_backward=False, is_last=True)
        self._examples.advance(waits=True)

    def _switch(self, is_on: bool) -> None:
        """In the middle of a compiled step, a new hook would have the rest compiled again."""
        if self._hook is not None and is_on != self._hook.is_on:
            self._hook.switch(is_on and not compiled.is_running())

    def _before_call(self, module: nn.Module | None, args: Any, frame: FrameType) -> None:
        layers = self._layers
        if layers is not None and not self._is_in_first_call and id(module) in layers.parts:
            return  # nearly all calls end here
        self._hear(module, args, frame)
        if not self.is_on or os.getpid() != self._process:  # as in a DataLoader's worker
            self.pause()

    @_guarded
    def _hear(self, module: nn.Module | None, args: Any, frame: FrameType) -> None:
        if private.is_in_backward() or private.is_jit_tracing():
            return
        layers = self._layers
        if is_nested(frame, 0 if module is None else 1):
            if layers is not None and self._is_in_first_call:
                layers.note(module)
        elif module is None or has_weights(module):
            batch = args if module is None else (args, local_variable(frame, "kwargs") or {})
            self._on_model(module, batch, frame)
        elif layers is not None and id(module) in layers.of_model and layers.evaluation.calls == 1:
            layers.note(module)  # the model was entered by a method, and calls it between its parts

    def _on_model(self, module: nn.Module | None, batch: Any, frame: FrameType) -> None:
        assert self._hook is not None
        has_grad, examples = torch.is_grad_enabled(), self._examples
        site = hash((call_site(), id(module), has_grad, getattr(module, "training", None)))
        self._end_call()
        self._calls += 1
        if has_grad and (self._is_in_step or site in self._training_sites):
            self._on_training_call(module, batch)
            self._hook.switch(False)
        elif self._calls >= _MAX_CALLS:
            self._hook.switch(False)
        elif site in self._seen.step_sites:
            self._hook.switch(examples.wants_training)
        elif not self._is_in_step:
            self._hook.switch(self._on_other_call(site, module, batch, frame))

    def _on_training_call(self, module: nn.Module | None, batch: Any) -> None:
        self._has_training_call = True
        if module is not None:
            self._entries.add(id(wrappers.unwrapped(module)))
        if self._examples.wants_training:
            self._examples.add_training(snapshot(batch))
        if (loader := self._loader()) is not None:
            before, self._drawn = self._drawn, batches_drawn(loader)
            if 0 < before < self._drawn and self._calls == 1 and sampler_of(loader) is not None:
                self._training_samplers[id(sampler_of(loader))] = sampler_of(loader)

    def _on_other_call(
        self, site: int, module: nn.Module | None, batch: Any, frame: FrameType
    ) -> bool:
        """Return False if the rest of this pass has nothing to show."""
        # The repeats of a pass with dropout are one, since they may be meant as samples.
        current = self._passes.get(site)
        if (
            current is not None
            and current.loader != self._loaders
            and not current.evaluation.active
        ):
            self._ended.append(self._passes.pop(site))
            current = None
        if current is None and (current := self._new_pass(site, module, frame)) is None:
            return True
        evaluation = current.evaluation
        evaluation.calls += 1
        if self._has_new_loader and (loader := self._loader()) is not None:
            current.draws += batches_drawn(loader) != current.drawn
            current.drawn = batches_drawn(loader)
            current.is_training_loader = id(sampler_of(loader)) in self._training_samplers
        if evaluation.calls > 1 and not current.has_grad:
            is_known = self._looks[site, bool(evaluation.active)] >= _LOOKS
            if is_known or (self._seen.has_held_out and not evaluation.active):
                evaluation.active, evaluation.has_examples = [], False
                return False
            is_long = evaluation.calls > _ENOUGH_CALLS and not current.is_training_loader
            if is_long and not evaluation.active and self._examples.are_all_new(evaluation):
                return False
        taken = snapshot(batch)
        current.first_batch = current.first_batch or taken
        self._examples.add(evaluation, taken)
        return True

    def _new_pass(self, site: int, module: nn.Module | None, frame: FrameType) -> _Pass | None:
        frames = [each for each, _ in traceback.walk_stack(frame)]
        model = describe_call(module, frame)[0].model
        if model is None or any(x.f_code.co_filename.startswith(_OUR_PASSES) for x in frames):
            return None
        called, model = (
            wrappers.unwrapped(model if module is None else module),
            wrappers.unwrapped(model),
        )
        name, root = self._named(model)
        has_begun = any(
            x.model == id(model) and x.module in self._entries for x in self._passes.values()
        )
        is_later = id(called) in self._later or (has_begun and called is not model)
        evaluation = Evaluation(
            site,
            Line("", *StepCallers().source_of()),
            name,
            is_trained_model=root is not None,
            is_in_eval_mode=not called.training,
            is_result_used=_is_result_used(frames),
            has_examples=id(called) in self._entries or not is_later,
        )
        for earlier in self._passes.values():
            earlier.evaluation.precedes_eval_mode |= (
                earlier.model == id(model) and not model.training
            )
        new = _Pass(evaluation, id(called), id(model), torch.is_grad_enabled(), self._loaders)
        self._passes[site], self._is_in_first_call = new, True
        self._layers = ActiveLayers(evaluation, model if root is None else root, called)
        self._layers.note(None if module is None else called)
        if module is not None and self._hook is not None:
            self._hook.after_call_of(module, self._end_call)
        return new

    def _named(self, model: nn.Module) -> tuple[str, nn.Module | None]:
        """Return the name of the run's model that holds this one, and that; or else a class."""
        for name, each in self._models.items():
            if any(part is model for part in nn.Module.modules(each)):
                return name, each
        return wrappers.class_name(type(model)), None

    def _end_call(self) -> None:
        if self._layers is not None and self._is_in_first_call:
            self._layers.end()
        self._is_in_first_call = False

    def _close(self, has_backward: bool, is_last: bool = False) -> None:
        """End the passes. One with gradients is an evaluation only by its mode or its loader."""
        self._end_call()
        passes = [*self._ended, *self._passes.values()]
        self._ended, self._passes, self._layers = [], {}, None
        seen, is_first = self._seen, has_backward and not self._has_training_call
        last = passes[-1] if passes and is_first else None
        self._calls, self._has_new_loader, self._has_training_call = 0, False, False
        for each in passes:
            evaluation, has_loader = each.evaluation, each.draws > 1
            evaluation.update, evaluation.clock = seen.update, seen.clock
            evaluation.is_last = is_last
            evaluation.has_training_loader = has_loader and each.is_training_loader
            is_apart = evaluation.is_in_eval_mode or (has_loader and not each.is_training_loader)
            is_evaluation = (is_apart and each is not last) or not each.has_grad
            if has_backward and not is_evaluation:
                self._note_training(each, is_first)
                is_first = False
            if is_evaluation and evaluation.active:  # to see whether it comes with each step
                self._listens_until = seen.clock + 1
            self._looks[evaluation.site, bool(evaluation.active)] += 1
            add = functools.partial(self._add, each.module in self._entries)
            self._examples.close(evaluation, add if is_evaluation else None)
        if is_first:  # a backward pass, and no call that led to it
            self._examples.add_training(None)
        self._examples.advance(waits=False)

    def _note_training(self, training: _Pass, is_first: bool) -> None:
        (self._entries if is_first else self._later).add(training.module)
        if is_first and len(self._training_sites) < _MAX_SITES:
            self._training_sites.add(training.evaluation.site)
            self._seen.has_rival_models = len(self._entries) > 1
            if self._examples.wants_training:
                self._examples.add_training(training.first_batch)

    def _add(self, is_trained: bool, evaluation: Evaluation) -> None:
        """What comes with every update is part of it, unless it scores a fixed, held-out set."""
        seen, site = self._seen, evaluation.site
        clock, digest = self._last.get(site, (-2, 0))
        is_fixed = is_trained and evaluation.digest == digest and evaluation.trained == 0
        if evaluation.clock == clock + 1 and not is_fixed:
            seen.step_sites.add(site)
        self._last[site] = evaluation.clock, evaluation.digest
        if not (evaluation.is_last or self._examples.wants_training) and is_held_out(evaluation):
            seen.has_held_out = True
            seen.has_compared_examples |= evaluation.trained is not None
        seen.evaluations.append(evaluation)


def _is_result_used(frames: list[FrameType]) -> bool:
    """Follow a call's result out of torch, and through the functions that only return it."""
    for frame in frames[1:]:
        if frame.f_code not in (private.CALL_IMPL, private.CALL_WRAPPER):
            use, variable = use_of_result(frame.f_code, frame.f_lasti)
            if use is not ResultUse.RETURNED:
                return use is ResultUse.USED and variable != "_"
    return True
