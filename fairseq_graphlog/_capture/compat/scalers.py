"""Recognises the multiplication with which a loss scaler scales the loss."""

from __future__ import annotations

from types import FrameType
from typing import Any, Sequence

import torch
from torch import Tensor

from ..scopes.code import local_variable

GRAD_SCALER: Any = (
    getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler
)


def loss_scale(frame: FrameType, factors: Sequence[Any]) -> Tensor | float | None:
    """Return the scale, if these are the factors of a scaler's product in this frame."""
    function = frame.f_code.co_name
    if function in ("scale", "apply_scale") and isinstance(factors[-1], Tensor):
        return factors[-1] if isinstance(local_variable(frame, "self"), GRAD_SCALER) else None
    is_deepspeeds = str(frame.f_globals.get("__name__")).startswith("deepspeed.runtime.")
    if is_deepspeeds and function in ("scale_loss", "scale_if_loss", "backward"):
        loss, scale = factors
        # In full precision it multiplies by 1, and skips no update.
        if isinstance(scale, (int, float)) and scale != 1 and loss.requires_grad and not loss.dim():
            return float(scale)
    return None
