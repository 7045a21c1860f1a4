"""Builds the recording's settings from fairseq's trainer."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from fairseq.nan_detector import NanDetector
from fairseq.optim import FP16Optimizer

from ..._capture.settings import Settings
from ..optimizers import ParamGroups, checkable_optimizers
from . import compat
from .mixin import named_inputs


def step_settings(trainer: Any, sample: Any, overflow_is_fatal: bool = False) -> Settings:
    """Return the settings for a step that begins now. The loss scale changes between steps."""
    return Settings(
        inputs=lambda: named_inputs(trainer.task, sample),
        companions={"criterion": trainer.get_criterion()},
        ignored=(NanDetector,),
        optimizers=_optimizers(trainer),
        loss_scale=getattr(getattr(trainer.optimizer, "scaler", None), "loss_scale", None),
        overflow_is_fatal=overflow_is_fatal,
    )


def _optimizers(trainer: Any) -> Callable[[], Sequence[Any]] | None:
    if compat.is_sharded(trainer):  # it holds flat shards
        return None
    optimizer = trainer.optimizer
    if isinstance(optimizer, FP16Optimizer):  # its groups hold fp32 copies of these
        optimizer = ParamGroups([{"params": optimizer.fp16_params}])
    return checkable_optimizers([optimizer], trainer.get_model(), trainer.get_criterion())
