"""What was seen of an update, at its weights and optimizers. Integers are nodes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class Line(NamedTuple):
    """A call of one of torch's functions."""

    function: str = ""
    source: str = ""
    location: str = ""


class Rounding(NamedTuple):
    """Which elements changed, of the 16-bit weights that an optimizer updates directly."""

    dtype: str
    changed: float  # the share of those that had a gradient
    changed_squares: float  # their share of the sum of squares: far less, if only small ones did


@dataclass
class OptimizerStep:
    """A call of an optimizer's `step` after a backward pass, or a change by hand in its place."""

    optimizer: str  # the name of its class
    source: str = ""  # these two are of the call or, if it was by hand, of the backward pass
    location: str = ""
    is_by_hand: bool = False  # or by an optimizer that is not torch's
    weights: list[int] = field(default_factory=list)  # the nodes of those that it should train
    losses: list[int] = field(default_factory=list)  # of the passes since any optimizer's step
    has_master_weights: bool = False  # it holds copies of them
    rate: float | None = None  # the largest of its groups' learning rates
    scheduled_rate: float | None = None  # the rate that a scheduler multiplies
    decay: float = 0.0  # the share of a weight that weight decay takes in this step
    searches: bool = False  # it needs a closure, and so may take many steps in one, as L-BFGS does
    state_tensors: int = 0  # how many it keeps for a weight, scalars aside
    state_has_moved: bool = False  # since its previous step
    ratio: float | None = None  # the RMS of the weights' change, over that of the weights
    was_undone: bool = False  # it moved them, and they were put back before the next pass
    gradient_ratio: float = 0.0  # the same for the gradients that it was given
    got_gradient: bool = False  # autograd had produced one that is finite and not zero
    overflowed: bool = False
    rounding: Rounding | None = None
    stale: list[int] = field(default_factory=list)  # they still had its previous step's gradient
    # The weights whose gradient from a backward pass was cleared unread before the next. For each
    # line of such a pass, and whether that was all of its work and the last pass is its repetition.
    lost: dict[tuple[Line, bool], list[int]] = field(default_factory=dict)
    skipped_reduction: bool = False  # under DistributedDataParallel, they were not averaged
    is_in_no_sync: bool = False
    has_other_channel: bool = False  # a library that torch knows nothing of may have averaged them
    previous: OptimizerStep | None = None


class IdleOptimizer(NamedTuple):
    """One that has not stepped yet."""

    built: Line  # its function is the optimizer's class
    weights: list[int]
    others: list[int]  # the identities of what else it holds that the step gave a gradient


@dataclass
class Updates:
    """The updates that were made while a step was recorded."""

    steps: list[OptimizerStep] = field(default_factory=list)  # each optimizer's last
    # Of each weight, in each update, without what the user's code changed after the step.
    ratios: list[dict[int, float]] = field(default_factory=list)
    unmoved: set[int] = field(default_factory=set)  # the weights that were seen not to change
    identities: dict[int, int] = field(default_factory=dict)  # a weight's is the same in a run
    idle_optimizers: list[IdleOptimizer] = field(default_factory=list)
    idle_clips: list[Line] = field(default_factory=list)  # not between a backward pass and a step
    # The weights that got more of a gradient in another micro-batch of the update than in this.
    trained_elsewhere: set[int] = field(default_factory=set)
    were_all_finite: bool = False  # the gradients of the recorded micro-batches
    ran_a_copy: bool = False  # the gradients went to other weights, of the model's own shapes
    earlier: int | None = None  # the number of the run's updates before the last, if it is known
