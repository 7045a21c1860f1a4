"""The settings of one recording."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Mapping, Sequence

from torch import Tensor, nn

from .containers import Path
from .probe import ProbeKind, StepInfo

MAX_OPS = 1_000_000


@dataclass(frozen=True)
class Settings(StepInfo):
    """What the caller knows about a step, and how it wants it recorded."""

    inputs: Callable[[], Sequence[tuple[Path, Tensor]]] | None = None
    # Asked once the step is over. Otherwise the outputs are the losses, or the model's results.
    outputs: Callable[[], Sequence[tuple[Path, Tensor]]] | None = None
    extra_modules: Mapping[str, nn.Module] = field(default_factory=dict)  # their weights get names
    ignored: tuple[type, ...] = ()  # the methods of these classes are no part of the model
    unused_breaks_ddp: bool = False  # the step is a dry run of a job that would have that wrapper
    extra_probes: tuple[ProbeKind, ...] = ()
    before_write: Callable[[Sequence[Tensor]], None] | None = None
    before_backward: Callable[[], None] | None = None
