"""What a recording is for."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

from torch import Tensor, nn

from .containers import Path

if TYPE_CHECKING:
    from .probes.probe import Context, Probe

MAX_OPS = 1_000_000


class Timing(Enum):
    """Whether a step is timed, and what is known of how warm it is."""

    UNWANTED = "unwanted"  # nobody will look for times
    OFF = "off"  # it is too cold
    MAYBE_COLD = "maybe cold"
    WARM = "warm"


@dataclass(frozen=True)
class Settings:
    """What the caller knows of a step, and wants from it."""

    # The step is the user's own: it keeps its bits, and its gradients and values are watched.
    # Otherwise it is a call of ours, in which fused and compiled parts are opened.
    is_real_step: bool = True
    timing: Timing = Timing.MAYBE_COLD
    inputs: Callable[[], Sequence[tuple[Path, Tensor]]] | None = None
    # Asked once the step is over. Otherwise the outputs are the losses, or the model's results.
    outputs: Callable[[], Sequence[tuple[Path, Tensor]]] | None = None
    companions: Mapping[str, nn.Module] = field(default_factory=dict)  # their weights get names
    ignored: tuple[type, ...] = ()  # the methods of these classes are no part of the model
    optimizers: Callable[[], Sequence[Any]] | None = None  # all of them, if a trainer knows
    loss_scale: float | None = None  # of a trainer's own scaler; torch's GradScaler is seen
    overflow_is_fatal: bool = False  # the trainer has given up on this batch
    extra_probes: tuple[Callable[[Context], Probe], ...] = ()
    before_write: Callable[[Sequence[Tensor]], None] | None = None
    before_backward: Callable[[], None] | None = None
