"""Logs the graph of a run of transformers' `Trainer`."""

from __future__ import annotations

import typing as _typing

from ._trainers import steps as _steps
from ._trainers import transformers as _adapter

if _typing.TYPE_CHECKING:
    from typing import Any, Iterable

__all__ = ["GraphLogCallback"]


class GraphLogCallback(_adapter.TrainerCallback):
    """Logs training steps to TensorBoard, and to W&B if the trainer reports to it, on rank 0.

    `at` names them by `state.global_step`. Without it they are the first and the tenth.
    """

    def __init__(self, at: int | str | Iterable[int] | None = None) -> None:
        self._at = _steps.parse_steps(at, "at")
        self._hook: _adapter.TrainHook | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hook": None}  # it holds the trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_step_end(args, state, control)
        self._hook = _adapter.hook_for_caller(self._at) if state.is_world_process_zero else None

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._hook is not None:
            self._hook.begin_step(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._hook is not None:
            self._hook.end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_step_end(args, state, control)
        self._hook = None
