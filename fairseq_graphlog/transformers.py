"""Logs the graph of a run of transformers' `Trainer`."""

from __future__ import annotations

import typing as _typing

from ._training import ignores as _ignores
from ._training import schedule as _schedule
from ._training import transformers as _adapter

if _typing.TYPE_CHECKING:
    from typing import Any, Iterable

__all__ = ["GraphLogCallback"]


class GraphLogCallback(_adapter.TrainerCallback):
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
        self._at = _schedule.parse_steps(at, "at")
        self._ignores = _ignores.parse_ignores(ignore)
        self._hook: _adapter.TrainHook | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hook": None}  # it holds the trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_train_end(args, state, control)
        self._hook = (
            _adapter.hook_for_caller(self._at, self._ignores)
            if state.is_world_process_zero
            else None
        )

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._hook is not None:
            self._hook.begin_step(state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._hook is not None:
            self._hook.before_optimizer_step()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._hook is not None:
            self._hook.after_optimizer_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._hook is not None:
            self._hook.end_step()
            self._hook.await_batches()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._hook is not None:
            self._hook.end_run()
        self._hook = None
