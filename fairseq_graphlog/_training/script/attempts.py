"""Starts and ends the recordings of a script, before it is known which of its calls train."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Callable, Sequence

from torch import nn
from torch.optim import Optimizer

from ..._capture.compat.optimizers import held_by
from ..._capture.compat.training import LOADER_ITERATOR
from ..._capture.settings import Settings
from ..._capture.watcher import RunningCall
from ..._data.recording import Recording
from ..optimizers import checkable_optimizers
from ..step_logger import StepLogger
from .calls import ModelCall, begins_step, repeats_evaluation
from .models import Candidates
from .optimizers import Optimizers
from .updates import Update, Updates

_MAX_MODULE_CALLS = 20_000  # in a recording that no backward pass has confirmed
_MAX_OPS = 10_000  # in such a recording, between two calls of modules: it may be preparing data
_MAX_TRAININGS = 8  # further models, each of which gets a graph


@dataclass
class Attempt:
    """A running recording. Until a backward pass, it may turn out to be of no training step."""

    models: Candidates
    calls: list[ModelCall] = field(default_factory=list)
    module_calls: int = 0
    is_sure: bool = False  # it began where a step is known to begin
    has_trained: bool = False


class Attempts:
    """The running attempt, if any, and what earlier ones have shown of the script."""

    def __init__(
        self,
        steps: StepLogger,
        updates: Updates,
        optimizers: Optimizers,
        is_writer: Callable[[], bool],
    ) -> None:
        self.current: Attempt | None = None
        self.has_trained = False
        self.first_call: Recording | None = None  # kept until the script trains
        self.first_site: int | None = None  # of the last recorded step's first call
        self.missed: Update | None = None  # was due, and came to its backward pass unrecorded
        self.calls_no_module = False
        self._steps, self._updates, self._optimizers = steps, updates, optimizers
        self._is_writer = is_writer
        self._drawn: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trainings = 0
        self._was_in_eval_mode = False

    def limit_ops(self, more: int | None) -> None:
        """Allow that many more ops, or drop the recording if it has reached its last limit."""
        if self._steps.session is not None and not self._steps.session.limit_ops(more):
            self.drop()

    def count_module_call(self) -> None:
        if (attempt := self.current) is not None:
            attempt.module_calls += 1
            if not (attempt.has_trained or attempt.is_sure):
                self.limit_ops(_MAX_OPS)

    def note_training(self) -> None:
        """Call this at a backward pass or an optimizer's step."""
        self.has_trained, self.first_call = True, None
        self.limit_ops(None)

    def review(self, attempt: Attempt, call: ModelCall) -> None:
        """Drop the recording if this call shows that it is not of a training step."""
        if attempt.is_sure:
            return
        is_new_model = call.model is not None and not attempt.models.knows(call.model)
        is_new_model &= not any(each.may_train and each.loops for each in attempt.calls)
        if call.site == self.first_site or is_new_model or begins_step(call, attempt.calls):
            self.drop()
        elif repeats_evaluation(call, attempt.calls) or attempt.module_calls > _MAX_MODULE_CALLS:
            self._updates.current.idle.update(each.site for each in (*attempt.calls, call))
            self.drop()

    def start(
        self, call: ModelCall | None, caller: FrameType, running: RunningCall | None = None
    ) -> None:
        steps = self._steps
        if not ((request := steps.schedule.due()) and self._is_writer()):
            return
        models = Candidates(call and call.model, caller)
        is_known = call is None or call.model is None or self._was_recorded(call.model)
        if not (is_known and steps.updates.is_open and self._updates.models):
            steps.updates.forget()
            steps.updates.begin(lambda: [*models.models.values()], True)
        settings = functools.partial(
            Settings,
            optimizers=self._named_optimizers,
            ignored=(LOADER_ITERATOR,),
            extra_probes=(models.probe,),
        )
        is_sure = call is None or call.site == self.first_site
        is_sure |= self.missed is not None and self.missed.has_call
        steps.start(models.root, settings, request, caller, running)
        if steps.session is not None:
            self.current = Attempt(models, is_sure=is_sure)
            self.limit_ops(None if is_sure else _MAX_OPS)

    def _was_recorded(self, module: nn.Module) -> bool:
        return any(
            each is module for model in self._updates.models.values() for each in model.modules()
        )

    def _named_optimizers(self) -> Sequence[Any]:
        """Name the optimizers only if the recording ends before it can see them step."""
        if self._updates.current.stepped or self.current is not None or self._was_in_eval_mode:
            return ()
        named = checkable_optimizers(self._optimizers.of_models(), *self._updates.models.values())
        return named() if named else ()

    def drop(self) -> None:
        """End the recording without a graph. The step stays due."""
        attempt, self.current = self.current, None
        if attempt is None:
            return
        attempt.models.narrow()
        is_first = not self.has_trained and self.first_call is None
        self.first_call = self._steps.withdraw(keep=is_first) or self.first_call
        if not self._updates.models:
            self._steps.updates.forget()  # it holds models that the script may want to free

    def stop(self, error: BaseException | None) -> None:
        """End the recording of a training step."""
        attempt, self.current = self.current, None
        if attempt is None:
            return
        if not attempt.models.in_step():  # as when the whole step is compiled
            attempt.models.note_trained(held_by(self._optimizers.numbers))
        models = attempt.models.narrow()
        self._was_in_eval_mode = not any(each.is_training for each in attempt.calls)
        self._updates.models = weakref.WeakValueDictionary(models)
        self._drawn.update(models.values())
        self._optimizers.set_models(models.values())
        self.first_site = attempt.calls[0].site if attempt.calls else None
        self._updates.current.is_recorded = True
        devices = (weight.device for model in models.values() for weight in model.parameters())
        self._steps.clock.device = next(devices, self._steps.clock.device)
        self.missed, self.calls_no_module = None, not attempt.calls
        self._steps.stop(error)

    def look_for_new_model(self, optimizer: Optimizer) -> None:
        """Ask for a graph if this optimizer trains a model that is in none so far."""
        drawn = {id(weight) for model in self._drawn for weight in model.parameters()}
        is_new = drawn.isdisjoint(map(id, held_by([optimizer])))
        if is_new and self._trainings < _MAX_TRAININGS:
            self._trainings += 1
            self.first_site = None
            self._steps.schedule.add_default(self._updates.number + 2)
