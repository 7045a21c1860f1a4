"""Finds the first op of the candidate that goes wrong, and stays so up to an output."""

from __future__ import annotations

import functools
from typing import Container, Iterable, NamedTuple

from ..._data import families
from ..._data.graph import Edge, Kind
from ..._data.walk import downstream_of, reachable
from .twins import Twin, Twins

_JUMP = 4  # times the difference before it. Rounding errors grow more slowly
_UNDER_FLOOR = 16
_PICKS = families.SELECTIONS | families.SPLITS


class Divergence(NamedTuple):
    """Where the candidate leaves the reference. Ops and results are the candidate's."""

    # The ops from the first whose result has no twin to the first that has a counterpart. Which of
    # them is at fault cannot be told from values. Empty if even the output has a twin.
    suspects: list[int]
    measured: Edge | None  # the result of the last of them, if it has a counterpart
    agreed: Edge | None  # the last result before them that has a twin
    counterparts: dict[Edge, Twin]
    is_sudden: bool  # the difference jumps there, as rounding errors don't
    reads_table: bool  # they read values that come from no input and no weight, and have no twin


class Search:
    """Walks back from outputs that differ, and stops at the results that have a twin."""

    def __init__(self, twins: Twins, outputs: Iterable[Edge]) -> None:
        self._twins, self._side, self._outputs = twins, twins.candidate, [*outputs]
        self._nodes = twins.candidate.nodes

    def run(self, limit: float, floor: float) -> Divergence:
        """Results agree within `limit`. That is lowered towards `floor` until they agree clearly.

        A residual sum can dilute a fault to just under the limit, for some layers.
        """
        trial = limit
        while trial >= floor / _UNDER_FLOOR > 0:
            if self._margin(self._wrong(trial)) * _JUMP <= trial:
                found = self._divergence(trial, is_sudden=True)
                # Under the floor, the first op that rounds differently also looks like a jump.
                twin = found.measured and found.counterparts[found.measured]
                if trial >= floor or (twin and twin.piece > _UNDER_FLOOR * limit):
                    return found
                break
            trial /= 2
        return self._divergence(limit, is_sudden=False)

    def _wrong(self, limit: float) -> set[Edge]:
        """Return the results without a twin that lead to the outputs, through no twin."""

        def is_wrong(edge: Edge) -> bool:
            index, _ = self._side.origin(edge)
            is_compared = self._nodes[index].kind is Kind.OP and index not in self._side.ignored
            return is_compared and not self._twins.agrees(edge, limit)

        ends = filter(is_wrong, self._outputs)
        return reachable(ends, lambda edge: filter(is_wrong, self._nodes[edge[0]].inputs))

    def _margin(self, wrong: set[Edge]) -> float:
        """Return the largest difference among the agreeing results that the wrong ones read."""
        edges = {x for index, _ in wrong for x in self._nodes[index].inputs}.union(self._outputs)
        return max((t.piece for x in edges - wrong if (t := self._twins.nearest(x))), default=0)

    def _divergence(self, limit: float, is_sudden: bool) -> Divergence:
        side, nodes = self._side, self._nodes
        wrong = self._wrong(limit)
        counterparts = self._twins.counterparts(wrong, limit)
        right = self._right(limit)
        wrong = {side.origin(edge) for edge in wrong - self._cleared(right, counterparts) or wrong}
        main = {edge for edge in wrong if self._is_activation(edge)} or wrong
        measured = min(main & counterparts.keys(), default=None)
        if measured is None:
            suspects = sorted(main)[:1]
        else:
            # Positions and other tables come from no input, yet may be what is wrong.
            tables = self._upstream([measured], wrong - main) & counterparts.keys()
            measured = min(filter(side.is_float, tables), default=measured)
            suspects = sorted(self._upstream([measured], main))
        ops = [*dict.fromkeys(index for index, _ in suspects)]
        read = [x for index in ops[:1] for x in nodes[index].inputs] if ops else self._outputs
        agreeing = [side.origin(edge) for edge in read if self._twins.agrees(edge, limit)]
        agreed = max(agreeing, key=lambda edge: (self._is_activation(edge), edge), default=None)
        if ops and (agreed is None or not self._is_activation(agreed)):
            agreed = max((side.origin(x) for x in right if x[0] < ops[0]), default=agreed)
        sources = {side.origin(x) for index in ops for x in nodes[index].inputs if side.is_float(x)}
        unmatched = (x for x in sources if not self._is_activation(x) and x not in agreeing)
        reads_table = any(nodes[index].kind is not Kind.PARAMETER for index, _ in unmatched)
        return Divergence(ops, measured, agreed, counterparts, is_sudden, reads_table)

    def _upstream(self, edges: list[Edge], among: set[Edge]) -> set[Edge]:
        origin, nodes = self._side.origin, self._nodes
        return reachable(edges, lambda x: among.intersection(map(origin, nodes[x[0]].inputs)))

    def _right(self, limit: float) -> list[Edge]:
        """Return the activations that have a twin."""
        twins, edges = self._twins, filter(self._is_activation, self._side.result_shapes)
        return [x for x in edges if twins.agrees(x, limit) and not twins.is_featureless(x)]

    def _cleared(self, right: list[Edge], counterparts: Container[Edge]) -> set[Edge]:
        """Return the results that went whole into these, and so are right though without a twin.

        A result with a counterpart stays wrong, though its fault is diluted in what follows it.
        """
        side = self._side

        def sources(edge: Edge) -> Iterable[Edge]:
            node = self._nodes[edge[0]]
            edges = () if node.op in _PICKS else filter(side.is_float, node.inputs)
            return (each for each in edges if side.origin(each) not in counterparts)

        return reachable(right, sources)

    def _is_activation(self, edge: Edge) -> bool:
        """Tell values that come from the batch from masks, indices and tables.

        Two implementations build those in many ways, so that one without a twin proves nothing.
        """
        if not self._side.is_float(edge) or edge[0] not in self._downstream[Kind.INPUT]:
            return False
        if edge[0] in self._downstream[Kind.PARAMETER]:
            return True
        return not self._twins.is_featureless(edge)

    @functools.cached_property
    def _downstream(self) -> dict[Kind, set[int]]:
        readers, nodes = self._side.result.recording.readers, self._nodes
        return {
            kind: downstream_of(readers, (i for i, x in enumerate(nodes) if x.kind is kind))
            for kind in (Kind.INPUT, Kind.PARAMETER)
        }
