"""Pairs the candidate's results with the reference's, by their samples."""

from __future__ import annotations

import collections
import functools
import math
from typing import Collection, Hashable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..._data import families
from ..._data.graph import Edge
from ..._data.identity import align, op_keys
from .distance import distance, ratio, squares, unmasked
from .layouts import Plan, fits
from .samples import Sample, Side

_GLANCE = 128  # elements by which all results are ranked, before the best are compared in full
_SHORTLIST = 6
_FEWEST = 16  # fewer elements resemble others by chance
_NEAR = 0.05
_RESEMBLANCE = 0.6  # unrelated results differ by 1.4 times their standard deviation


class Twin(NamedTuple):
    """The reference's result that is nearest to one of the candidate's."""

    sample: Sample  # the reference's
    piece: float  # the difference in this result
    whole: float  # and over all the steps of its loop, if it is a piece

    @property
    def is_defined(self) -> bool:
        """Tell whether the difference means anything. Two results of NaNs only look alike."""
        return self.whole > 0 or bool(self.sample.values.isfinite().any())


class _Shelf:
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


class Twins:
    """Finds, when asked, the twin or the counterpart of each of the candidate's results."""

    def __init__(self, reference: Side, candidate: Side, tolerance: float) -> None:
        self.reference, self.candidate, self._tolerance = reference, candidate, tolerance
        self._same_op = dict(align(op_keys(candidate.nodes), op_keys(reference.nodes)))
        self._shelves: dict[int, _Shelf] = {}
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
        same = self._same_op[index]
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
        shelf = self._shelf(math.prod(sample.plan.shapes[0]))
        is_allowed = shelf.fitting(sample.plan)
        if among is not None:
            is_allowed = is_allowed & is_allowed.new_tensor([x in among for x, _ in shelf.rows])
        values = unmasked(sample.values[:, :_GLANCE])
        # A loop's first step is often right though the others are not, so it is also tried alone.
        is_first = (sample.plan.piece_of[:, :_GLANCE] == 0).double()
        found = []
        for counts in [torch.ones_like(values), is_first][: len(sample.edges)]:
            gaps = shelf.gaps(values, counts).masked_fill(~is_allowed, math.inf).flatten()
            for place in gaps.argsort()[: min(_SHORTLIST, int(is_allowed.sum()))].tolist():
                layout, row = divmod(place, len(shelf.rows))
                found.append(_twins(sample, layout, *shelf.rows[row]))
                if found[-1][0].whole <= self._tolerance:
                    return found[-1]
        return min(found, key=lambda x: (x[0].piece > self._tolerance, x[0].whole), default=[])

    def _shelf(self, size: int) -> _Shelf:
        if size not in self._shelves:
            samples = self.reference.samples
            self._shelves[size] = _Shelf(
                [x for x in samples if math.prod(x.plan.shapes[0]) == size]
            )
        return self._shelves[size]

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


def _twins(sample: Sample, layout: int, other: Sample, row: int) -> list[Twin]:
    values, reference = sample.values[layout], other.values[row]
    if len(sample.edges) == 1:
        is_equal = values.dtype is reference.dtype and values.equal(reference)
        size = 0.0 if is_equal else distance(values, reference)
        return [Twin(other, size, size)]
    owners, count = sample.plan.piece_of[layout], len(sample.edges)
    gaps, scales = (owners.bincount(x, count).tolist() for x in squares(values, reference))
    whole = ratio(sum(gaps), sum(scales))
    return [Twin(other, ratio(g, s) if s else whole, whole) for g, s in zip(gaps, scales)]


def _is_featureless(sample: Sample) -> bool:
    values = sample.values[0]
    others = values[values != values[0]]
    return len(values) > 2 and bool((others == others[:1]).all())


def _resembles(twin: Twin) -> bool:
    values = unmasked(twin.sample.values[0])
    if len(values) < _FEWEST:
        return False
    spread = ratio(float(values.var()), float(values.square().mean()))
    return twin.whole < _RESEMBLANCE * spread
