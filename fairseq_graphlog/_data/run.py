"""`Run`: what is stored and reported of a training run. Plain data, no tensors.

An *update* goes by the number of updates before it. A *step* is a position on the trainer's own
curves: fairseq and transformers log update 40 at step 41.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, List, NamedTuple, Tuple

from .findings import Finding

CURVES = ("gradient_rms", "update_ratio", "weight_rms")

# By the name in `CURVES`, and then by layer: pairs of a step and a value.
Curves = Dict[str, Dict[str, List[Tuple[int, float]]]]


class LossPoint(NamedTuple):
    """The loss of the updates since the last point. Both are NaN if none was finite."""

    step: int  # of the last of them
    mean: float
    highest: float


@dataclass
class Run:
    """A run, or the part of it that is new since the last part was written.

    The numbers and texts describe the run so far. In a part, the containers hold only what is new.
    """

    process: str = ""  # the same for all trainings of one process under `run`, or of one `watch`
    training: int = 0  # counts those
    first_update: int = 0
    last_update: int | None = None  # that has ended
    sampled: int = 0  # how many updates gave the curves a point
    skipped: int = 0  # by a loss scaler
    unwatched: tuple[str, ...] = ()  # sentences on what could not be followed
    ending: str = ""  # such as "ended", "was interrupted" or "raised KeyError"; "" until then
    has_only_graphs: bool = False  # it was put together from the graphs of release 0.2 or 0.3
    # Each warning once, and the info that is about the run and not about one graph.
    findings: list[Finding] = field(default_factory=list)
    recorded: dict[int, str] = field(default_factory=dict)  # each graph's update, and tag or ""
    steps: dict[int, int] = field(default_factory=dict)  # of the updates that are named above
    loss: list[LossPoint] = field(default_factory=list)
    curves: Curves = field(default_factory=dict)

    def extend(self, part: Run) -> None:
        """Add the next part."""
        for name, new in vars(part).items():
            if name == "curves":
                for curve, layers in new.items():
                    for layer, points in layers.items():
                        self.curves.setdefault(curve, {}).setdefault(layer, []).extend(points)
            elif isinstance(new, list):
                getattr(self, name).extend(new)
            elif isinstance(new, dict):
                getattr(self, name).update(new)
            else:
                setattr(self, name, new)

    def name_of(self, update: int) -> str:
        """Return `update 40`, or `update 40 (step 41)` if the trainer's curves have it there."""
        step = self.steps.get(update, update)
        return f"update {update}" + (f" (step {step})" if step != update else "")

    def label(self, finding: Finding) -> str:
        """Name a finding in a few words, as in `spike in layers.1 at update 40 (step 41)`."""
        where = f" in {finding.module}" if finding.module else ""
        when = "" if finding.update is None else f" at {self.name_of(finding.update)}"
        return f"{finding.kind}{where}{when}"
