"""The adapter for transformers' `Trainer`.

Its callbacks see neither the batch nor an exception, so `training_step` is wrapped instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from typing import Any, Callable, Mapping, Sequence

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
from .batches import masked_positions
from .clock import Phase
from .destinations import Destination, TensorBoardRun, WandbRun
from .guarded import MethodWrapper, warn_on_error
from .ignores import Ignore
from .optimizers import checkable_optimizers
from .step_logger import StepLogger

__all__ = ["TrainHook", "TrainerCallback", "hook_for_caller"]


def hook_for_caller(at: frozenset[int], ignores: Sequence[Ignore]) -> TrainHook | None:
    """Return a hook for the `Trainer` on the call stack, since callbacks are not given it."""
    with warn_on_error("record the graph"):
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if isinstance(trainer := local_variables(frame).get("self"), Trainer):
                device = trainer.args.device
                steps = StepLogger(_destinations(trainer), at, device=device, ignores=ignores)
                return TrainHook(trainer, steps)
        raise TypeError("the callback was not called by a transformers.Trainer")
    return None


class TrainHook:
    """Wraps the trainer's methods until the step ends: few, unless the step is watched or timed."""

    def __init__(self, trainer: Any, steps: StepLogger) -> None:
        self._trainer, self._steps = trainer, steps
        self._wrappers: list[MethodWrapper] = []
        self._has_wrapped_optimizer = False
        steps.spikes.has_loss_scaler = trainer.args.fp16

    def begin_step(self, update: int) -> None:
        self.end_step()
        trainer, steps = self._trainer, self._steps
        steps.begin_update(update, lambda: {"": trainer.model})
        steps.updates.pause()
        steps.spikes.read_rates([trainer.optimizer])
        self._has_wrapped_optimizer = False
        self._wrap(trainer, "training_step", self._training_step)
        # The trainer computes the norm in every step, but fetches it only every `logging_steps`.
        self._wrap(trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm)
        if steps.is_timed:
            backward = functools.partial(steps.clock.timed, Phase.BACKWARD, Phase.FORWARD)
            self._wrap(trainer.accelerator, "backward", backward)

    def before_optimizer_step(self) -> None:
        self._steps.clock.enter(None)
        self._steps.spikes.before_gradients_are_cleared()
        self._steps.clock.enter(Phase.UPDATE)

    def after_optimizer_step(self) -> None:
        self._steps.clock.enter(None)  # other callbacks may evaluate or save at the step's end

    def end_step(self, error: BaseException | None = None) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()
        self._steps.end_update(error)

    def await_batches(self) -> None:
        """Between steps, time the fetching of the next one's batches, if that is wanted."""
        if self._steps.clock.is_running:
            self._wrap(self._trainer, "get_batch_samples", self._get_batch_samples)

    def end_run(self) -> None:
        self.end_step()
        self._steps.spikes.finish()

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        if hasattr(owner, name):
            self._wrappers.append(MethodWrapper(owner, name, around))

    def _get_batch_samples(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return self._steps.clock.timed(Phase.DATA, None, original, *args, **kwargs)
        except BaseException:
            self.end_step()
            raise

    def _clip_grad_norm(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        if not self._trainer.is_deepspeed_enabled:  # its norm may be that of an earlier step
            self._steps.spikes.set_norm(norm)
        return norm

    def _training_step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        step, steps = functools.partial(original, *args, **kwargs), self._steps
        if steps.updates.is_open and not self._has_wrapped_optimizer:
            self._has_wrapped_optimizer = True
            self._wrap(self._trainer.optimizer, "step", self._watched)
        batch = args[1] if args[1:] else kwargs.get("inputs")
        steps.spikes.add_batch(batch)
        if request := steps.schedule.due():
            steps.measure_padding(batch, masked_positions)
            settings = functools.partial(self._settings, batch)
            loss = self._watched(steps.run, self._trainer.model, settings, request, step)
        else:
            steps.clock.enter(Phase.FORWARD)
            loss = self._watched(step)
        steps.spikes.add_loss(loss)
        return loss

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

    def _settings(self, batch: Any) -> Settings:
        trainer = self._trainer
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
