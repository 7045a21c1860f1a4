"""Logs the graph of a Lightning run."""

from __future__ import annotations

import sys as _sys
import typing as _typing

from ._trainers import lightning as _adapter
from ._trainers import schedule as _schedule

if _typing.TYPE_CHECKING:
    from typing import Any, Iterable

    from ._trainers.step_logger import StepLogger

__all__ = ["GraphLogCallback"]

_MAX_MANUAL_BATCHES = 64  # a module that never steps its optimizer still gets its graph


class GraphLogCallback(*(package.Callback for package in _adapter.PACKAGES)):  # type: ignore[misc]
    """Logs the graph and the findings of training steps, on rank 0.

    They go to each `TensorBoardLogger` and `WandbLogger` of the trainer.

    Args:
        at: The steps to record, by `trainer.global_step`: a number, several, or text such as
            "0,10000". By default, this process's first and tenth step.

    Example:
        >>> from lightning import Trainer
        >>> from fairseq_graphlog.lightning import GraphLogCallback
        >>> trainer = Trainer(callbacks=[GraphLogCallback(at=[0, 10000])])
    """

    def __init__(self, at: int | str | Iterable[int] | None = None) -> None:
        self._at = _schedule.parse_steps(at, "at")
        self._steps: StepLogger | None = None
        self._global_step: int | None = None
        self._batches = 0  # of the present update

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_steps": None}  # it holds the trainer's writers

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._steps, self._global_step = _adapter.step_logger(trainer, self._at), None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        steps = self._steps
        if steps is None:
            return
        steps.stop(None)
        if trainer.global_step != self._global_step:  # the same while gradients accumulate
            self._global_step, self._batches = trainer.global_step, 0
            steps.begin_update(trainer.global_step, lambda: [pl_module])
        steps.updates.resume()
        if batch is not None and (request := steps.schedule.due()):
            frame = _sys._getframe(1)
            steps.start(pl_module, lambda: _adapter.settings(trainer, batch), request, frame)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        steps = self._steps
        if steps is None:
            return
        steps.stop(None)
        steps.updates.pause()
        self._batches += 1
        is_overdue = self._batches >= max(trainer.accumulate_grad_batches, _MAX_MANUAL_BATCHES)
        if trainer.global_step != self._global_step or steps.updates.has_stepped or is_overdue:
            steps.end_update()

    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        if self._steps is not None:
            self._steps.stop(None)  # a module may end the epoch instead of running the batch
            self._steps.end_update()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._steps is not None:
            self._steps.stop(exception)
            self._steps.end_update(exception)
            self._steps.explain_out_of_memory(exception)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.on_train_epoch_end()
        self._steps = None
