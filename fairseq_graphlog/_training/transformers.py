"""The callback for transformers' `Trainer`, which is also its adapter.

Callbacks see neither the batch nor an exception, so `training_step` is wrapped instead.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
import traceback
from typing import Any, Callable, Iterable, Mapping

try:
    from transformers import Trainer, TrainerCallback
    from transformers.integrations.integration_utils import TensorBoardCallback, WandbCallback
except ImportError as error:
    raise ImportError(
        f"GraphLogCallback needs transformers: pip install 'transformers[torch]' ({error})"
    ) from error

from .._capture.compat.optimizers import scale_of
from .._capture.containers import find_tensors
from .._capture.scopes.code import local_variables
from .._capture.settings import Settings
from .._log import warn_on_error
from .._patching import MethodWrapper
from .batches import MicroBatch
from .destinations import Destination, TensorBoardRun, WandbRun
from .ignores import parse_ignores
from .monitor import TrainingMonitor
from .schedule import Schedule, parse_steps


class GraphLogCallback(TrainerCallback):
    """Logs the graph and the findings of training steps, on rank 0.

    They go to TensorBoard, and also to W&B if the trainer reports to it.

    Args:
        at: The steps to record, by `state.global_step`: a number, several, or text such as
            "0,10000". By default, this process's 1st, 10th, 100th, 1,000th step and so on, and the
            step after a spike of the loss or the gradient norm. A spike is logged in either case.
        ignore: The findings to accept, as `KIND` or `KIND:MODULE`: one text, which may list several
            with commas, or several texts. They become info, in the log and in the graph.

    Example:
        >>> import torch
        >>> from transformers import Trainer, TrainingArguments
        >>> from fairseq_graphlog.transformers import GraphLogCallback
        >>> args = TrainingArguments("output", report_to="tensorboard")
        >>> trainer = Trainer(torch.nn.Linear(4, 2), args, callbacks=[GraphLogCallback()])
    """

    def __init__(
        self, at: int | str | Iterable[int] | None = None, ignore: str | Iterable[str] | None = None
    ) -> None:
        self._at = parse_steps(at, "at")
        self._ignores = parse_ignores(ignore)
        self._monitor: TrainingMonitor | None = None  # these two are set during `train`, on rank 0
        self._trainer: Any = None
        self._wrappers: list[MethodWrapper] = []
        self._wait: float | None = None  # for the next update's batches

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_monitor": None, "_trainer": None, "_wrappers": []}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_train_end(args, state, control)
        with warn_on_error("record the graph"):
            trainer = _calling_trainer()
            self._monitor = self._new_monitor(trainer)
            self._trainer = trainer if self._monitor else None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (monitor := self._monitor) is None:
            return
        trainer, wait, self._wait = self._trainer, self._wait, None
        self._end_update()
        monitor.begin_update(
            state.global_step,
            lambda: {"": trainer.model},
            [trainer.optimizer],
            step=state.global_step + 1,
            is_last=state.global_step + 1 == state.max_steps,
        )
        monitor.observe(wait=wait, has_loss_scaler=args.fp16)
        self._wrap(trainer, "training_step", self._training_step)
        # The trainer computes the norm in every step, but fetches it only every `logging_steps`.
        self._wrap(trainer.accelerator, "clip_grad_norm_", self._clip_grad_norm)
        if monitor.is_watching:
            self._wrap(trainer.optimizer, "step", lambda _, step: step())

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._monitor is not None:
            self._monitor.observe(optimizer=self._trainer.optimizer)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_update()
        if self._monitor is not None and self._monitor.is_due_in(2):  # so the next one is timed
            self._wrap(self._trainer, "get_batch_samples", self._get_batch_samples)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # TensorBoard's callback closes its writer ahead of us.
        if control.should_training_stop and self._monitor is not None:
            self._end_update()
            self._monitor.end_run(may_validate=True)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end_update()
        if self._monitor is not None:
            self._monitor.end_run()
        self._monitor = self._trainer = None

    def _new_monitor(self, trainer: Any) -> TrainingMonitor | None:
        """Return None if this rank has nothing to write."""
        if not trainer.state.is_world_process_zero:
            return None
        return TrainingMonitor(_destinations(trainer), Schedule(self._at), ignores=self._ignores)

    def _end_update(self, error: BaseException | None = None) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()
        if self._monitor is not None and error is not None:
            self._monitor.end_run(error)  # if the trainer tries again, it begins anew
        elif self._monitor is not None:
            self._monitor.end_update()

    def _wrap(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """Until the update ends, hand each call to `method`, with the monitor."""
        monitor = self._monitor

        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            try:
                return method(monitor, functools.partial(original, *args, **kwargs))
            except BaseException as error:
                self._end_update(error)  # the trainer won't call on_step_end
                raise

        if hasattr(owner, name):
            self._wrappers.append(MethodWrapper(owner, name, around))

    def _get_batch_samples(self, monitor: TrainingMonitor, fetch: Callable[[], Any]) -> Any:
        begin = time.perf_counter()
        batches = fetch()
        self._wait = time.perf_counter() - begin
        return batches

    def _clip_grad_norm(self, monitor: TrainingMonitor, clip: functools.partial[Any]) -> Any:
        norm = clip()
        if not self._trainer.is_deepspeed_enabled:  # its norm may be that of an earlier step
            monitor.after_clip(norm, clip.args[1] if clip.args[1:] else clip.keywords["max_norm"])
        return norm

    def _training_step(self, monitor: TrainingMonitor, step: functools.partial[Any]) -> Any:
        batch = step.args[1] if step.args[1:] else step.keywords.get("inputs")
        settings = functools.partial(_settings, batch)
        with monitor.micro_batch(MicroBatch(self._trainer.model, batch, settings)):
            loss = step()
        monitor.observe(loss=loss)
        monitor.after_backward(scale_of(getattr(self._trainer.accelerator, "scaler", None)))
        return loss


def _calling_trainer() -> Any:
    """Return the `Trainer` on the call stack, since callbacks are not given it."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(trainer := local_variables(frame).get("self"), Trainer):
            return trainer
    raise TypeError("the callback was not called by a transformers.Trainer")


def _settings(batch: Any) -> Settings:
    # Collect them now, since compute_loss may pop the labels.
    inputs = find_tensors(dict(batch) if isinstance(batch, Mapping) else {"batch": batch})
    return Settings(inputs=lambda: inputs)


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
