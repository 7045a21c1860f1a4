"""Finds what a recording must know of a fairseq step: its inputs, targets and losses."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping

from fairseq.models import FairseqDecoder, FairseqIncrementalDecoder
from fairseq.nan_detector import NanDetector
from torch import Tensor, nn

from ..._capture.containers import Path, walk
from ..._capture.settings import Settings
from ..._capture.step import TextInfo, TokenBatch
from .mixin import named_inputs


def step_settings(
    trainer: Any, sample: Any, overflow_is_fatal: bool, unused_breaks_ddp: bool
) -> Settings:
    """Return the settings for a step that begins now. The loss scale changes between steps."""
    return Settings(
        inputs=lambda: named_inputs(trainer.task, sample),
        extra_modules={"criterion": trainer.get_criterion()},
        ignored=(NanDetector,),
        text=lambda: _text(trainer.task, sample),
        loss_scale=getattr(getattr(trainer.optimizer, "scaler", None), "loss_scale", None),
        overflow_is_fatal=overflow_is_fatal,
        unused_breaks_ddp=unused_breaks_ddp,
    )


def _text(task: Any, sample: Any) -> TextInfo:
    batches = []
    with contextlib.suppress(Exception):  # a task need not have a dictionary, or one of fairseq's
        words = task.target_dictionary
        numbers = len(words), int(words.pad()), int(words.eos()), int(words.unk())
        # A multilingual task's sample has a batch for each language.
        parts = (each for _, _, each, _ in walk(sample) if isinstance(each, Mapping))
        batches = [TokenBatch(x.get("target"), *numbers) for x in parts if "net_input" in x]
    return TextInfo(batches, FairseqDecoder, FairseqIncrementalDecoder)


@contextlib.contextmanager
def collect_losses(criterion: nn.Module | None) -> Iterator[list[tuple[Path, Tensor]]]:
    """Collect the losses of a step with no backward pass. A task with several returns a float."""
    losses: list[tuple[Path, Tensor]] = []

    def hook(module: nn.Module, args: Any, result: Any) -> None:
        if isinstance(result, (tuple, list)) and result and isinstance(result[0], Tensor):
            losses.append((("loss",), result[0]))

    with contextlib.ExitStack() as hooks:
        if isinstance(criterion, nn.Module):
            hooks.callback(criterion.register_forward_hook(hook).remove)
        yield losses
