"""What a dry run has seen of each weight and optimizer, and so what it may call checked."""

from __future__ import annotations

import collections
from typing import Iterable, Sequence

from .._checks.problems import home_of, shortened
from .._data.findings import GRADIENTS, MODES, OPTIMIZER, SCALE
from .._data.graph import Status, lineage
from .._data.recording import Condition, Recording
from .._data.usage import modules_that_ran, parameter_usage

MOVES = 2  # a layer that starts at zero lets gradients through only after its first


class Evidence:
    """Adds up a run's recordings. A weight goes by its identity, since its name may change."""

    def __init__(self) -> None:
        self.updates = 0  # that moved any weight
        self._moves: collections.Counter[int] = collections.Counter()
        self._ran: set[int] = set()
        self._idle: dict[int, str] = {}  # these two give the name of each weight's module
        self._learning: dict[int, str] = {}  # with a gradient, and not known to lack an optimizer
        self._optimizers: list[str] = []  # that have yet to step

    def add(self, recordings: Sequence[Recording]) -> None:
        """Take the micro-batches of one update."""
        moved: set[int] = set()
        for recording in recordings:
            nodes, seen = recording.nodes, recording.observations
            keys = {i: key for i, key in seen.updates.identities.items() if nodes[i].requires_grad}
            steps = [each for each in seen.updates.steps if each.ratio != 0 and not each.overflowed]
            stepped = (index for step in steps for index in step.weights if index in keys)
            moved.update(keys[index] for index in stepped if nodes[index].gradient is not None)
            usage = parameter_usage(recording)
            unused = [index for index in keys if usage[index] is Status.NOT_RUN]
            ran = modules_that_ran(recording, usage) if unused else set()
            idle = [index for index in unused if nodes[index].module not in ran]
            self._ran.update(keys[index] for index in keys.keys() - idle)
            self._idle.update(_names(recording, idle))
            unheld = {each.node for each in seen.unoptimized}
            learning = [i for i in keys.keys() - unheld if nodes[i].gradient is Condition.FINITE]
            self._learning.update(_names(recording, learning))
            by_hand = {index for step in steps if step.is_by_hand for index in step.weights}
            idle_optimizers = (
                x.built for x in seen.updates.idle_optimizers if by_hand.isdisjoint(x.weights)
            )
            self._optimizers = [
                f"the {x.function}{f' from {x.location}' * bool(x.location)}"
                for x in idle_optimizers
            ]
        self._moves.update(moved)
        self.updates += bool(moved)

    @property
    def is_enough(self) -> bool:
        return self.updates >= MOVES and not self.gaps()

    def gaps(self) -> dict[str, str]:
        """Map each subject that was not seen for all trainable weights to what it lacks."""
        reasons = []
        if idle := [name for key, name in self._idle.items() if key not in self._ran]:
            reasons.append(f"seen for all but {_listed(idle)}, which no update used")
        gaps = dict.fromkeys((GRADIENTS, MODES, SCALE), reasons[0]) if reasons else {}
        if self._optimizers:
            reasons.append(f"seen for all but {_listed(self._optimizers)}, which did not step")
        elif slow := [name for key, name in self._learning.items() if self._moves[key] < MOVES]:
            reasons.append(
                f"seen for all but {_listed(slow)}, which no step was seen to move twice"
            )
        return {**gaps, OPTIMIZER: "; ".join(reasons)} if reasons else {}


def _names(recording: Recording, weights: Iterable[int]) -> dict[int, str]:
    keys = recording.observations.updates.identities
    nodes = recording.nodes
    return {keys[i]: home_of(recording, i) or nodes[i].parameter or "" for i in sorted(weights)}


def _listed(names: Iterable[str]) -> str:
    distinct = dict.fromkeys(names)
    return shortened([x for x in distinct if distinct.keys().isdisjoint(lineage(x)[1:])])
