"""What a check says, and the nodes that it is about."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

WARNING = "warning"
INFO = "info"


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with the model, and where."""

    kind: str
    module: str
    op: str
    source: str
    message: str
    level: str = WARNING
    affected: tuple[str, ...] = ()  # the full names of the parameters that suffer


class Diagnosis(NamedTuple):
    """A finding, with its nodes as indices into the recording."""

    finding: Finding
    causes: tuple[int, ...] = ()  # the op that the message names comes first
    victims: tuple[int, ...] = ()  # parameters
