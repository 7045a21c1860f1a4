"""Decides which of an update's micro-batches are recorded, and which recordings are kept."""

from __future__ import annotations

import collections
import itertools
from typing import Hashable, NamedTuple

from .._data.graph import Edge, Kind
from .._data.recording import Condition, Recording
from .._data.walk import upstream_of

MAX_KINDS = 8
_NOT_FINITE = "not finite"  # counts as an op, so that a micro-batch with a NaN is of a new kind


class RecordedBatch(NamedTuple):
    """A micro-batch's recording."""

    recording: Recording
    number: int = 1
    ops: frozenset[Hashable] = frozenset()


class MicroBatches:
    """Keeps one recording of each kind. One is of a new kind if it ran an op that none before did.

    That shows only afterwards, so up to `tries` are recorded from each place in the code.
    """

    def __init__(self, tries: int) -> None:
        self.kept: list[RecordedBatch] = []
        self.count = 0  # of those that were recorded
        self._tries = tries
        self._tried: collections.Counter[Hashable] = collections.Counter()

    def wants(self, site: Hashable) -> bool:
        return self._tried[site] < self._tries and len(self.kept) < MAX_KINDS

    def note_try(self, site: Hashable) -> None:
        self._tried[site] += 1

    def add(self, recording: Recording) -> list[Recording]:
        """Return the recordings that show nothing new: this one, or those that it contains."""
        self.count += 1
        if not self.kept:  # most updates have no other, and need no list of ops
            self.kept.append(RecordedBatch(recording))
            return []
        self.kept = [x if x.ops else x._replace(ops=_ops_of(x.recording)) for x in self.kept]
        ops = _ops_of(recording)
        if not ops.difference(*(each.ops for each in self.kept)):
            return [recording]
        dropped = [each.recording for each in self.kept if each.ops <= ops]
        self.kept = [each for each in self.kept if not each.ops <= ops]
        self.kept.append(RecordedBatch(recording, self.count, ops))
        return dropped

    def excuse_eval_mode(self) -> None:
        """A pass may be in eval mode, as an attack's is, if another trains the same weights."""
        for each, other in itertools.permutations((x.recording for x in self.kept), 2):
            if not other.observations.switched_off and _trained(each) <= _trained(other):
                each.observations.switched_off.clear()

    def by_importance(self) -> list[RecordedBatch]:
        """Put first the one with the first NaN, or else the one that trains the most weights."""
        if len(self.kept) < 2:
            return self.kept

        def rank(batch: RecordedBatch) -> tuple[int, ...]:
            trained = len(_trained(batch.recording))
            return (0, batch.number) if _NOT_FINITE in batch.ops else (1, -trained, -len(batch.ops))

        return sorted(self.kept, key=rank)


def _ops_of(recording: Recording) -> frozenset[Hashable]:
    nodes = recording.nodes

    def axes(edge: Edge) -> tuple[int, ...]:
        return tuple(len(each or ()) for each in nodes[edge[0]].shapes[edge[1] :][:1])

    to_loss = upstream_of(nodes, (index for index, _ in recording.losses))
    # Logging and the like, which may differ in each, does not count.
    used = (node for index, node in enumerate(nodes) if node.requires_grad or index in to_loss)
    ops: set[Hashable] = {
        (x.op, x.location, x.requires_grad, *(axes(edge) for edge in x.inputs[:2]))
        for x in used
        if x.kind is Kind.OP
    }
    ops.update(_trained(recording), [("eval mode", bool(recording.observations.switched_off))])
    gradients = (each.gradient for each in nodes if each.kind is Kind.PARAMETER)
    conditions = [*gradients, *(nodes[index].values for index, _ in recording.losses)]
    if any((each or 0) > Condition.FINITE for each in conditions):
        ops.add(_NOT_FINITE)
    return frozenset(ops)


def _trained(recording: Recording) -> set[int]:
    """Return the identities of the weights with a gradient. In a script, their names may change."""
    identities = recording.observations.updates.identities
    return {key for index, key in identities.items() if recording.nodes[index].gradient is not None}
