"""Pairs the candidate's results with the reference's, and finds the first that goes wrong."""

from __future__ import annotations

import collections
import functools
import math
from typing import Collection, Container, Hashable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..._data import families
from ..._data.graph import Edge, Kind
from ..._data.walk import downstream_of, reachable
from ..numerics import changed_upstream, rms_difference, rms_ratio, same_ops, squares, unmasked
from .samples import Plan, Sample, Side, fits

_GLANCE = 128  # elements by which all results are ranked, before the best are compared in full
_SHORTLIST = 6  # so many of them
_MIN_VALUES = 16  # fewer elements resemble others by chance
_NEAR = 0.05  # a counterpart this close ends the search for a better one
_RESEMBLANCE = 0.6  # unrelated results differ by 1.4 times their standard deviation

_JUMP = 4  # times the difference before it. Rounding errors grow more slowly
_UNDER_FLOOR = 16  # how far under the rounding of a few ops a diluted fault is still followed
_PICKS = families.SELECTIONS | families.SPLITS


class Twin(NamedTuple):
    """The reference's result that is nearest to one of the candidate's."""

    sample: Sample  # the reference's
    piece: float  # the difference in this result
    whole: float  # and over all the steps of its loop, if it is a piece

    @property
    def is_defined(self) -> bool:
        """Tell whether the difference means anything. Two results of NaNs only look alike."""
        return self.whole > 0 or bool(self.sample.values.isfinite().any())


class Twins:
    """Finds, when asked, the twin or the counterpart of each of the candidate's results."""

    def __init__(self, reference: Side, candidate: Side, tolerance: float) -> None:
        self.reference, self.candidate, self._tolerance = reference, candidate, tolerance
        self._same_op = same_ops(candidate.nodes, reference.nodes)
        self._indexes: dict[int, _Index] = {}
        # For each result, its samples and those of its views, each with the number of its piece.
        self._samples: dict[Edge, list[tuple[Sample, int]]] = collections.defaultdict(list)
        for sample in (*candidate.others, *candidate.singles.values()):
            for piece, edge in enumerate(sample.edges):
                self._samples[candidate.origin(edge)].append((sample, piece))
        self._nearest: dict[Sample, list[Twin]] = {}
        self._best: dict[Edge, Twin | None] = {}

    def nearest(self, edge: Edge) -> Twin | None:
        """Return the nearest result of the reference, in any of this one's views."""
        origin = self.candidate.origin(edge)
        if origin not in self._best:
            found = []
            for sample, piece in self._samples.get(origin, ()):
                if sample not in self._nearest:
                    self._nearest[sample] = self._search(sample)
                found += self._nearest[sample][piece : piece + 1]
                if found and found[-1].piece <= self._tolerance:
                    break
            self._best[origin] = min(found, key=lambda twin: twin.piece, default=None)
        return self._best[origin]

    def agrees(self, edge: Edge, limit: float) -> bool:
        twin = self.nearest(edge)
        return twin is not None and twin.piece <= limit

    def is_featureless(self, edge: Edge) -> bool:
        """Tell whether a result holds at most two values, as masks do. Many others equal it."""
        samples = self._samples.get(self.candidate.origin(edge), [])
        return bool(samples) and _is_featureless(samples[0][0])

    def counterparts(self, wrong: Iterable[Edge], limit: float) -> dict[Edge, Twin]:
        """Return what these results should have equalled, where that is known, by their origins.

        It is a result of the reference that has no twin, and is made by the same code, or is made
        from the twins of the same inputs by the same op, or resembles this result.
        """
        cand, ref = self.candidate, self.reference
        known = {
            x: twin for x in self._samples if (twin := self.nearest(x)) and twin.piece <= limit
        }
        taken = {self._value(twin.sample) for twin in known.values() if twin.whole <= limit}
        free = {sample for sample in ref.samples if self._value(sample) not in taken}
        found: dict[Edge, Twin] = {}
        tried: dict[Sample, list[Twin]] = {}  # once for all the pieces
        rivals: dict[Hashable, tuple[float, Edge]] = {}
        for origin in sorted({cand.origin(edge) for edge in wrong}):
            node = cand.nodes[origin[0]]
            twins = [known[x] for x in map(cand.origin, node.inputs) if x in known]
            following = {x for twin in twins for x in self._made_from(twin.sample)} & free
            if twins and node.op in families.MOVES:
                known[origin] = twins[0]  # so that the trail goes on behind a faulty reshape
            for sample, piece in self._samples.get(origin, ()):
                if sample not in tried:
                    tried[sample] = self._counterpart(origin, sample, following, free)
                if tried[sample]:
                    known[origin] = found[origin] = twin = tried[sample][piece]
                    value, rival = self._value(twin.sample), (twin.whole, origin)
                    rivals[value] = min(rivals.get(value, rival), rival)
                    break
        # The steps towards a result resemble it too, so only the nearest keeps it.
        return {x: t for x, t in found.items() if t.whole <= rivals[self._value(t.sample)][0]}

    def _counterpart(
        self, origin: Edge, sample: Sample, following: set[Sample], free: set[Sample]
    ) -> list[Twin]:
        twins = self._by_same_code(sample)
        if not (twins and twins[0].sample in free):
            op = self.candidate.nodes[origin[0]].op
            twins = self._search_among(sample, {x for x in following if self.op_of(x) == op})
        for among in (following, free):
            if twins and twins[0].whole < _NEAR:
                break
            # One op may stand for several, as when batch norm is folded into a convolution.
            others = self._search_among(sample, among)
            if others and _resembles(others[0]) and (not twins or others[0].whole < _NEAR):
                twins = others
        return twins

    def _search(self, sample: Sample) -> list[Twin]:
        same = self._by_same_code(sample)
        if (same and same[0].whole <= self._tolerance) or _is_featureless(sample):
            return same
        found = self._search_among(sample, None)
        if same and found and self.op_of(found[0].sample) != self.op_of(same[0].sample):
            # An op that has no effect, where the reference's has one, equals an earlier result.
            return same if found[0].sample.edges[0] < same[0].sample.edges[0] else found
        return found

    def _by_same_code(self, sample: Sample) -> list[Twin]:
        """Compare a sample with the result of the same op, if the two models share its code."""
        (index, slot), *more = sample.edges
        same = self._same_op.get(index)
        other = None if same is None else self.reference.singles.get((same, slot))
        if other is not None and more:
            return self._search_among(sample, {other})
        if other is None or other.plan.shapes[0] != sample.plan.shapes[0]:
            return []
        return _twins(sample, 0, other, 0)

    def _search_among(self, sample: Sample, among: Collection[Sample] | None) -> list[Twin]:
        """Return a twin for each piece of the sample: all in the nearest of these results."""
        if among is not None and not among:
            return []
        index = self._index_of(math.prod(sample.plan.shapes[0]))
        is_allowed = index.fitting(sample.plan)
        if among is not None:
            is_allowed = is_allowed & is_allowed.new_tensor([x in among for x, _ in index.rows])
        values = unmasked(sample.values[:, :_GLANCE])
        # A loop's first step is often right though the others are not, so it is also tried alone.
        is_first = (sample.plan.piece_of[:, :_GLANCE] == 0).double()
        found = []
        for counts in [torch.ones_like(values), is_first][: len(sample.edges)]:
            gaps = index.gaps(values, counts).masked_fill(~is_allowed, math.inf).flatten()
            for place in gaps.argsort()[: min(_SHORTLIST, int(is_allowed.sum()))].tolist():
                layout, row = divmod(place, len(index.rows))
                found.append(_twins(sample, layout, *index.rows[row]))
                if found[-1][0].whole <= self._tolerance:
                    return found[-1]
        return min(found, key=lambda x: (x[0].piece > self._tolerance, x[0].whole), default=[])

    def _index_of(self, size: int) -> _Index:
        if size not in self._indexes:
            samples = self.reference.samples
            self._indexes[size] = _Index(
                [x for x in samples if math.prod(x.plan.shapes[0]) == size]
            )
        return self._indexes[size]

    def _value(self, sample: Sample) -> Hashable:
        """Return what a sample of the reference has in common with those of its views."""
        origin = self.reference.origin(sample.edges[0])
        return sample if sample.is_inner else (origin, len(sample.edges))

    def op_of(self, sample: Sample) -> str | None:
        index, _ = self.reference.origin(sample.edges[0])
        return None if sample.is_inner else self.reference.nodes[index].op

    def _made_from(self, sample: Sample) -> Sequence[Sample]:
        origin = self.reference.origin(sample.edges[0])
        return self._readers.get(origin[0] if sample.is_inner else origin, ())

    @functools.cached_property
    def _readers(self) -> dict[Edge | int, list[Sample]]:
        """The reference's samples, by the results that their op read, and by that op itself."""
        ref = self.reference
        found: dict[Edge | int, list[Sample]] = collections.defaultdict(list)
        for sample in ref.samples:
            index, _ = ref.origin(sample.edges[0])
            found[index].append(sample)
            for edge in ref.nodes[index].inputs:
                found[ref.origin(edge)].append(sample)
        return found


class _Index:
    """The reference's samples of one size, with a row for each layout."""

    def __init__(self, samples: list[Sample]) -> None:
        self.rows = [(each, row) for each in samples for row in range(len(each.values))]
        self._values = torch.cat([unmasked(each.values[:, :_GLANCE]) for each in samples]).T
        self._squares = self._values.square()
        self._fitting: dict[Plan, Tensor] = {}

    def gaps(self, values: Tensor, counts: Tensor) -> Tensor:
        """Return the squared distance of each row of `values` to each row, where `counts` is 1."""
        own = values * counts
        gaps = own.square().sum(1, keepdim=True) - 2 * own @ self._values + counts @ self._squares
        return gaps.nan_to_num()

    def fitting(self, plan: Plan) -> Tensor:
        """Tell, for each of the plan's layouts and each row, whether their shapes fit."""
        if plan not in self._fitting:
            shapes = [sample.plan.shapes[row] for sample, row in self.rows]
            table = [[fits(own, other) for other in shapes] for own in plan.shapes]
            self._fitting[plan] = torch.tensor(table, device="cpu")
        return self._fitting[plan]


def _twins(sample: Sample, layout: int, other: Sample, row: int) -> list[Twin]:
    values, reference = sample.values[layout], other.values[row]
    if len(sample.edges) == 1:
        is_equal = values.dtype is reference.dtype and values.equal(reference)
        size = 0.0 if is_equal else rms_difference(values, reference).difference
        return [Twin(other, size, size)]
    owners, count = sample.plan.piece_of[layout], len(sample.edges)
    gaps, scales = (owners.bincount(x, count).tolist() for x in squares(values, reference))
    whole = rms_ratio(sum(gaps), sum(scales))
    return [Twin(other, rms_ratio(g, s) if s else whole, whole) for g, s in zip(gaps, scales)]


def _is_featureless(sample: Sample) -> bool:
    values = sample.values[0]
    others = values[values != values[0]]
    return len(values) > 2 and bool((others == others[:1]).all())


def _resembles(twin: Twin) -> bool:
    values = unmasked(twin.sample.values[0])
    if len(values) < _MIN_VALUES:
        return False
    spread = rms_ratio(float(values.var()), float(values.square().mean()))
    return twin.whole < _RESEMBLANCE * spread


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

        return changed_upstream(self._nodes, filter(is_wrong, self._outputs), is_wrong)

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
        return Divergence(
            ops,
            measured,
            agreed,
            counterparts=counterparts,
            is_sudden=is_sudden,
            reads_table=reads_table,
        )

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
