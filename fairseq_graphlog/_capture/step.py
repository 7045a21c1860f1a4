"""What the caller knows about the step that is recorded."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any, Callable, NamedTuple, Sequence


class Timing(Enum):
    """Whether a step is timed, and what is known of how warm it is."""

    UNWANTED = "unwanted"  # nobody will look for times
    OFF = "off"  # it is too cold
    MAYBE_COLD = "maybe cold"
    WARM = "warm"


class TokenBatch(NamedTuple):
    """A batch's targets, and the dictionary that they may be words of."""

    target: Any
    vocabulary: int
    pad: int
    eos: int
    unk: int


class TextInfo(NamedTuple):
    """What a trainer knows of a step on text: its batches, and the base classes of decoders."""

    batches: Sequence[TokenBatch]
    decoder: type
    incremental_decoder: type


@dataclass(frozen=True)
class StepInfo:
    """The part of a recording's settings that probes see."""

    # The step is the user's own: it keeps its bits, and its gradients and values are watched.
    # Otherwise it is a call of ours, in which fused and compiled parts are opened.
    is_training: bool = True
    update_tracker: Any = None  # a trainer's, if the update goes on after this micro-batch
    timing: Timing = Timing.MAYBE_COLD
    text: Callable[[], TextInfo] | None = None
    loss_scale: float | None = None  # of a trainer's own scaler; torch's GradScaler is seen
    overflow_is_fatal: bool = False  # the trainer has given up on this batch
