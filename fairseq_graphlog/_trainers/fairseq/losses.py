"""Finds the losses of a step that runs no backward pass."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch import Tensor, nn

from ..._capture.containers import Path


@contextlib.contextmanager
def collect_losses(criterion: nn.Module | None) -> Iterator[list[tuple[Path, Tensor]]]:
    """Collect the criterion's loss tensors, since a task with several returns only a float."""
    losses: list[tuple[Path, Tensor]] = []

    def hook(module: nn.Module, args: Any, result: Any) -> None:
        if isinstance(result, (tuple, list)) and result and isinstance(result[0], Tensor):
            losses.append((("loss",), result[0]))

    with contextlib.ExitStack() as hooks:
        if isinstance(criterion, nn.Module):
            hooks.callback(criterion.register_forward_hook(hook).remove)
        yield losses
