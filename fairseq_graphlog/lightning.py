"""Logs the graph of a Lightning run."""

from __future__ import annotations

import sys as _sys
import typing as _typing

from ._training import ignores as _ignores
from ._training import lightning as _adapter
from ._training import schedule as _schedule

if _typing.TYPE_CHECKING:
    from typing import Any, Iterable

__all__ = ["GraphLogCallback"]


class _Base:
    """Lets Lightning's classes become bases later, which Python refuses a child of `object`."""


class GraphLogCallback(_Base):
    """Logs the graph and the findings of training steps, on rank 0.

    They go to each `TensorBoardLogger` and `WandbLogger` of the trainer.

    Args:
        at: The steps to record, by `trainer.global_step`: a number, several, or text such as
            "0,10000". By default, this process's 1st, 10th, 100th, 1,000th step and so on, and the
            step after a spike of the loss. A spike is logged in either case.
        ignore: The findings to accept, as `KIND` or `KIND:MODULE`: one text, which may list several
            with commas, or several texts. They become info, in the log and in the graph.

    Example:
        >>> from lightning import Trainer
        >>> from fairseq_graphlog.lightning import GraphLogCallback
        >>> trainer = Trainer(callbacks=[GraphLogCallback(at=[0, 10000])])
    """

    def __init__(
        self, at: int | str | Iterable[int] | None = None, ignore: str | Iterable[str] | None = None
    ) -> None:
        self._at = _schedule.parse_steps(at, "at")
        self._ignores = _ignores.parse_ignores(ignore)
        self._hook: _adapter.TrainHook | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hook": None}  # it holds the trainer

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._hook = _adapter.hook_for(trainer, self._at, self._ignores)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        if self._hook is not None:
            self._hook.begin_batch(batch, _sys._getframe(1))

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._hook is not None:
            self._hook.before_backward(loss)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._hook is not None:
            self._hook.after_backward()

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._hook is not None:
            self._hook.before_optimizer_step()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self._hook is not None:
            self._hook.end_batch(outputs)

    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        if self._hook is not None:
            self._hook.end_update()  # a module may end the epoch instead of running the batch

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._hook is not None:
            self._hook.end_run(exception)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._hook is not None:
            self._hook.end_run()
        self._hook = None


_adapter.derive_from_callback(GraphLogCallback)
