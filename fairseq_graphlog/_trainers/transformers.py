"""The adapter for transformers' `Trainer`.

Its callbacks see neither the batch nor an exception, so `training_step` is wrapped instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from typing import Any, Callable, Mapping

try:
    from transformers import Trainer, TrainerCallback
    from transformers.integrations.integration_utils import TensorBoardCallback, WandbCallback
except ImportError as error:
    raise ImportError(
        f"GraphLogCallback needs transformers: pip install 'transformers[torch]' ({error})"
    ) from error

from .._capture.containers import find_tensors
from .._capture.scopes.code import local_variables
from .._capture.settings import Settings
from .destinations import Destination, TensorBoardRun, WandbRun
from .guarded import warn_on_error
from .optimizers import checkable_optimizers
from .step_logger import StepLogger

__all__ = ["TrainHook", "TrainerCallback", "hook_for_caller"]


def hook_for_caller(at: frozenset[int]) -> TrainHook | None:
    """Return a hook for the `Trainer` on the call stack, since callbacks are not given it."""
    with warn_on_error("record the graph"):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if isinstance(trainer := local_variables(frame).get("self"), Trainer):
                return TrainHook(trainer, StepLogger(_destinations(trainer), at))
        raise TypeError("the callback was not called by a transformers.Trainer")
    return None


class _MethodWrapper:
    """Wraps an object's method. Once removed, it just calls the original."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._place = vars(owner), name
        self._remove_ended()
        original = getattr(owner, name)
        functools.update_wrapper(self, original)  # torch's schedulers look for their mark on it
        self.original = original
        self.was_attribute = name in vars(owner)
        self.around: Callable[..., Any] | None = around
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.original(*args, **kwargs)
        return self.around(self.original, *args, **kwargs)

    def remove(self) -> None:
        self.around = None
        self._remove_ended()

    def _remove_ended(self) -> None:
        """Callbacks end in the order in which they began, so the last to end removes them all."""
        attributes, name = self._place
        while isinstance(top := attributes.get(name), _MethodWrapper) and top.around is None:
            if top.was_attribute:
                attributes[name] = top.original
            else:
                del attributes[name]


class TrainHook:
    """Wraps `training_step`, and in a watched step the optimizer's, until the step ends."""

    def __init__(self, trainer: Any, steps: StepLogger) -> None:
        self._trainer, self._steps = trainer, steps
        self._wrappers: list[_MethodWrapper] = []

    def begin_step(self, update: int) -> None:
        self.end_step()
        trainer = self._trainer
        self._steps.begin_update(update, lambda: [trainer.model])
        self._steps.updates.pause()
        self._wrappers.append(_MethodWrapper(trainer, "training_step", self._training_step))

    def end_step(self, error: BaseException | None = None) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()
        self._steps.end_update(error)

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step, steps = functools.partial(original, *args, **kwargs), self._steps
        optimizer = self._trainer.optimizer
        if steps.updates.is_open and len(self._wrappers) == 1 and hasattr(optimizer, "step"):
            self._wrappers.append(_MethodWrapper(optimizer, "step", self._watched))
        if request := steps.schedule.due():
            settings = functools.partial(self._settings, step)
            return self._watched(steps.run, self._trainer.model, settings, request, step)
        return self._watched(step)

    def _watched(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            self._steps.updates.resume()
            return function(*args, **kwargs)
        except BaseException as error:
            self.end_step(error)  # the trainer won't call on_step_end
            self._steps.explain_out_of_memory(error)
            raise
        finally:
            self._steps.updates.pause()

    def _settings(self, step: functools.partial[Any]) -> Settings:
        trainer = self._trainer
        batch = step.args[1] if step.args[1:] else step.keywords["inputs"]
        # Collect them now, since compute_loss may pop the labels.
        inputs = find_tensors(dict(batch) if isinstance(batch, Mapping) else {"batch": batch})
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        optimizers = () if is_sharded else [trainer.optimizer]
        return Settings(
            inputs=lambda: inputs, optimizers=checkable_optimizers(optimizers, trainer.model)
        )


def _destinations(trainer: Any) -> list[Destination]:
    callbacks = trainer.callback_handler.callbacks
    writers = [each.tb_writer for each in callbacks if isinstance(each, TensorBoardCallback)]
    writer = next(filter(None, writers), None)
    if writer is None:
        folder = os.path.abspath(os.path.join(trainer.args.output_dir, "tensorboard"))
        destinations: list[Destination] = [TensorBoardRun(folder, folder)]
    else:
        folder = str(writer._get_file_writer().get_logdir())
        destinations = [TensorBoardRun(folder, folder, lambda: contextlib.nullcontext(writer))]
    if any(isinstance(each, WandbCallback) for each in callbacks):
        destinations.append(WandbRun(lambda: sys.modules["wandb"].run))
    return destinations
