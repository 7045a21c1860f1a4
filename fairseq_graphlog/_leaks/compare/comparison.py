"""Runs the passes that compare two calls, in the precision that they are given in."""

from __future__ import annotations

import functools
import math

from ..._data.graph import Edge, Kind, lineage
from ..._data.recording import Recording
from .locate import Divergence, Search
from .outputs import Output, pair_outputs, with_lists_joined
from .precision import precision_of
from .samples import FUSED_PROJECTIONS, Request, Side, Subject, sampled_pass
from .twins import Twins

# Elements that are sampled of each result. A fault in one row shows only in a large sample.
_FEWEST = 256
_MOST = 16384
_BUDGET = 1 << 22  # for all the results of a pass, in one layout


class Comparison:
    """Calls both models once and compares their outputs. The rest is worked out when asked for."""

    def __init__(
        self, reference: Subject, candidate: Subject, tolerance: float | None, reseed: bool = False
    ) -> None:
        """With `reseed`, the candidate draws other random numbers than the reference."""
        self.subjects, self._reseed = (reference, candidate), reseed
        self.reference = sampled_pass(reference, Request(_FEWEST))
        self.candidate = sampled_pass(candidate, Request(_FEWEST, self.reference.shapes), reseed)
        self.precision = precision_of([*self.reference.nodes, *self.candidate.nodes])
        self.tolerance = self.precision.tolerance if tolerance is None else tolerance
        ref, cand = self.reference.result.outputs, self.candidate.result.outputs
        ref, cand = with_lists_joined(ref, cand), with_lists_joined(cand, ref)
        self.outputs = pair_outputs(cand, ref)
        # The shapes of the outputs, by name, the main one first.
        self.reference_shapes = {name: tuple(x.shape) for name, x in ref.items()}
        self.candidate_shapes = {name: tuple(x.shape) for name, x in cand.items()}
        # Rounding may tip an argmax either way, so the scores behind it decide.
        real = [x for x in self.outputs if cand[x.name].is_floating_point()]
        is_coarse = self.precision.tolerance > 1e-4 and tolerance is None
        self.differing = [
            each
            for each in (real if is_coarse and real else self.outputs)
            if each.difference > self.tolerance
        ]
        for side in (self.reference, self.candidate):
            side.result.outputs.clear()

    @property
    def has_other_shape(self) -> bool:
        """Tell whether neither model's main output has the size of any output of the other."""
        mains = next(iter(self.candidate_shapes), ""), next(iter(self.reference_shapes), "")
        return all(mains) and not any(
            x.name == mains[0] or x.reference == mains[1] for x in self.outputs
        )

    @property
    def differs(self) -> bool:
        return bool(self.differing) or self.has_other_shape

    @property
    def size(self) -> float:
        return max((each.difference for each in self.differing), default=math.inf)

    @property
    def recording(self) -> Recording:
        """The candidate's, in the pass that `twins` and `divergence` are about."""
        return self.twins.candidate.result.recording

    @functools.cached_property
    def twins(self) -> Twins:
        """Run both again if that tells more: with larger samples, and with loops joined."""
        ref, cand = self.reference, self.candidate
        limit = min(self.tolerance, self.precision.tolerance)
        twins = Twins(ref, cand, limit)
        in_pieces = [x for x in cand.loops if not all(twins.agrees(edge, limit) for edge in x)]
        sizes = {cand.size([edge]) for edge in cand.result_shapes} | set(map(cand.size, in_pieces))
        is_alike = cand.result_shapes.keys() == ref.result_shapes.keys() and not in_pieces
        joined = [] if is_alike else [x for x in ref.loops if ref.size(x) in sizes]
        sizes = {*ref.shapes, *map(ref.size, joined)}
        in_pieces = [edges for edges in in_pieces if cand.size(edges) in sizes]
        has_fused = not is_alike and any(node.op == FUSED_PROJECTIONS for node in ref.nodes)
        if not (self.differs or in_pieces or joined or has_fused):
            return twins
        count = max(_FEWEST, min(_MOST, _BUDGET // max(len(ref.nodes), len(cand.nodes))))
        request = Request(count, None, joined, ref.result_shapes, opens_attention=True)
        ref = sampled_pass(self.subjects[0], request)
        ref.result.outputs.clear()
        request = Request(count, ref.shapes, in_pieces, cand.result_shapes)
        cand = sampled_pass(self.subjects[1], request, self._reseed)
        cand.result.outputs.clear()
        return Twins(ref, cand, limit)

    @functools.cached_property
    def divergence(self) -> Divergence:
        names = [each.name for each in self.differing] or [*self.candidate_shapes][:1]
        ends = [edge for name in names for edge in output_edges(self.twins.candidate, name)]
        limit = min(self.tolerance, self.precision.tolerance, self.size / 2)
        return Search(self.twins, ends).run(limit, self.precision.rounding)

    def module_differences(self) -> dict[str, float]:
        """Return the largest difference among the results that leave each module, where known."""
        twins, side = self.twins, self.twins.candidate
        counterparts = self.divergence.counterparts if self.differs else {}
        found: dict[str, float] = {}
        for node in side.nodes:
            for edge in node.inputs:
                source = side.nodes[edge[0]]
                if source.kind is not Kind.OP or source.module == node.module:
                    continue
                twin = counterparts.get(side.origin(edge))
                if twin is None and twins.agrees(edge, self.tolerance):
                    twin = twins.nearest(edge)
                if twin is not None and side.is_float(edge):
                    for name in {*lineage(source.module or "")} - {*lineage(node.module or "")}:
                        found[name] = max(found.get(name, 0), twin.whole)
        if self.outputs:
            found[""] = max(each.difference for each in self.outputs)
        return found

    @property
    def worst(self) -> Output:
        """The main output if it differs, or else the one that differs most."""
        main = next(iter(self.candidate_shapes))
        return max(self.differing, key=lambda each: (each.name == main, each.difference))


def output_edges(side: Side, name: str) -> list[Edge]:
    """Return the result that an output is, or the results of a list that was stacked."""
    edges = {key: edge for key, edge in side.result.edges.items() if isinstance(key, str)}
    stem = name[:-2] if name.endswith("[:]") else name
    return [edges[name]] if name in edges else [x for k, x in edges.items() if k.startswith(stem)]
