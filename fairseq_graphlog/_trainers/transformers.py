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


class _StepWrapper:
    """Wraps a trainer's `training_step`. With `around` set to None, it just calls the original."""

    def __init__(self, trainer: Any, around: Callable[..., Any]) -> None:
        self.original = trainer.training_step
        self.was_attribute = "training_step" in vars(trainer)
        self.around: Callable[..., Any] | None = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.original(*args, **kwargs)
        return self.around(self.original, *args, **kwargs)


class TrainHook:
    """Wraps `training_step` from the beginning of a step to its end."""

    def __init__(self, trainer: Any, steps: StepLogger) -> None:
        self._trainer, self._steps = trainer, steps
        self._wrapper: _StepWrapper | None = None

    def begin_step(self, update: int) -> None:
        self.end_step()
        self._steps.schedule.begin_step(update)
        self._wrapper = _StepWrapper(self._trainer, self._training_step)
        self._trainer.training_step = self._wrapper

    def end_step(self) -> None:
        if self._wrapper is not None:
            self._wrapper.around = None
            self._wrapper = None
        # Callbacks end in the order in which they began, so the last to end removes them all.
        attributes = vars(self._trainer)
        while (
            isinstance(top := attributes.get("training_step"), _StepWrapper) and top.around is None
        ):
            if top.was_attribute:
                attributes["training_step"] = top.original
            else:
                del attributes["training_step"]

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step = functools.partial(original, *args, **kwargs)
        try:
            request = self._steps.schedule.due()
            if request is None:
                return step()
            settings = functools.partial(self._settings, step)
            return self._steps.run(self._trainer.model, settings, request, step)
        except BaseException as error:
            self.end_step()  # the trainer won't call on_step_end
            self._steps.explain_out_of_memory(error)
            raise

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
