"""What a recording is for."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Mapping, Sequence

from torch import Tensor, nn

from .containers import Path

MAX_OPS = 1_000_000


@dataclass(frozen=True)
class Settings:
    # A real step must keep its bits, so fused and compiled parts stay closed.
    trains: bool = True
    finds_nans: bool = False
    inputs: Callable[[], Sequence[tuple[Path, Tensor]]] | None = None
    companions: Mapping[str, nn.Module] = field(default_factory=dict)  # their weights get names
    ignored: tuple[type, ...] = ()  # the methods of these classes are no part of the model
    before_write: Callable[[Sequence[Tensor]], None] | None = None
    before_backward: Callable[[], None] | None = None
