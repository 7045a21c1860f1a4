"""Runs the passes that compare two calls, in the precision that they are given in."""

from __future__ import annotations

import functools
import math

from ..._data.graph import Edge, Kind, lineage
from ..._data.recording import Recording
from ..._data.walk import reachable
from ..numerics import TF32, Measure, precision_of
from ..runner import output_name
from .outputs import RELATED, Output, outputs_of, pair_outputs
from .samples import FUSED_PROJECTIONS, Request, Side, Subject, sampled_pass
from .twins import Divergence, Search, Twins

# Elements that are sampled of each result. A fault in one row shows only in a large sample.
_MIN_SAMPLE, _MAX_SAMPLE = 256, 16384
_BUDGET = 1 << 22  # for all the results of a pass, in one layout
# Scores that differ by d tip a share of some d of the decisions made from them, and of about
# 1,000 d where a thousand are sorted. More than that is no rounding.
_TIPPED = 1000


class Comparison:
    """Calls both models once and compares their outputs. The rest is worked out when asked for."""

    def __init__(
        self,
        reference: Subject,
        candidate: Subject,
        tolerance: float | None,
        *,
        reseed: bool = False,
    ) -> None:
        """With `reseed`, the candidate draws other random numbers than the reference."""
        self.subjects, self._reseed = (reference, candidate), reseed
        self.reference = sampled_pass(reference, Request(_MIN_SAMPLE))
        request = Request(_MIN_SAMPLE, self.reference.shapes)
        self.candidate = sampled_pass(candidate, request, reseed)
        self.precision = precision_of([*self.reference.nodes, *self.candidate.nodes])
        self.tolerance = self.precision.tolerance if tolerance is None else tolerance
        self.is_strict = tolerance is not None  # then nothing beyond it passes as rounding
        ref = outputs_of(self.reference.result, self.candidate.result)
        cand = outputs_of(self.candidate.result, self.reference.result)
        self.outputs = pair_outputs(cand, ref)
        # The shapes of the outputs, by name, the main one first.
        self.reference_shapes = {output_name(path): tuple(x.shape) for path, x in ref.items()}
        self.candidate_shapes = {output_name(path): tuple(x.shape) for path, x in cand.items()}
        del ref, cand
        for side in (self.reference, self.candidate):
            side.result.outputs.clear()
        self.differing = [
            x for x in self.outputs if x.difference > (0 if x.is_exact else self.tolerance)
        ]
        # Integers and booleans that differ, but no more than rounding can make them.
        # A tolerance that was given may let in so much noise that any share would pass.
        most = RELATED if self.is_strict else 1
        exact = [x for x in self.differing if x.is_exact and x.difference <= most]
        self.tipped = [*filter(self._may_be_tipped, exact)]
        self.differing = [x for x in self.differing if x not in self.tipped]

    def _may_be_tipped(self, output: Output) -> bool:
        """Rounding may tip an argmax or a threshold either way, so the scores behind it decide."""
        side = self.twins.candidate
        behind = reachable(
            output_edges(side, output.name),
            lambda edge: () if side.is_float(edge) else side.nodes[edge[0]].inputs,
        )
        twins = [self.twins.nearest(edge) for edge in behind if side.is_float(edge)]
        noise = max((math.inf if x is None else x.whole for x in twins), default=0)
        if noise <= self.tolerance:
            return output.difference <= _TIPPED * noise
        # In few bits, sound scores may have no twin. The scores that are returned decide then.
        is_coarse = self.precision.tolerance >= TF32.tolerance
        return is_coarse and any(not x.is_exact for x in self.compared)

    @property
    def compared(self) -> list[Output]:
        """The outputs that have numbers to compare, and not only NaNs or masks."""
        return [each for each in self.outputs if each.is_compared]

    @property
    def has_other_shape(self) -> bool:
        """Tell whether neither model's main output has the size of any output of the other."""
        mains = next(iter(self.candidate_shapes), ""), next(iter(self.reference_shapes), "")
        return all(mains) and not any(
            x.size and (x.name == mains[0] or x.reference == mains[1]) for x in self.outputs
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
        share = _BUDGET // max(len(ref.nodes), len(cand.nodes))
        count = max(_MIN_SAMPLE, min(_MAX_SAMPLE, share))
        request = Request(count, loops=joined, shapes=ref.result_shapes, opens_attention=True)
        ref = sampled_pass(self.subjects[0], request)
        ref.result.outputs.clear()
        request = Request(count, ref.shapes, loops=in_pieces, shapes=cand.result_shapes)
        cand = sampled_pass(self.subjects[1], request, self._reseed)
        cand.result.outputs.clear()
        return Twins(ref, cand, limit)

    @functools.cached_property
    def divergence(self) -> Divergence:
        names = [each.name for each in self.differing or [self.worst]]
        ends = [edge for name in names for edge in output_edges(self.twins.candidate, name)]
        size = max((x.difference for x in self.differing if not x.is_exact), default=math.inf)
        limit = min(self.tolerance, self.precision.tolerance, size / 2)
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
                if twin is not None and side.is_float(edge) and twin.is_defined:
                    for name in {*lineage(source.module or "")} - {*lineage(node.module or "")}:
                        found[name] = max(found.get(name, 0), twin.whole)
        sizes = [each.difference for each in self.compared if each not in self.tipped]
        if sizes and all(each.size for each in self.outputs):  # no number fits another shape
            found[""] = max(sizes)
        return found

    @property
    def worst(self) -> Output:
        """The main output if it differs, or else the one that differs most."""
        main = next(iter(self.candidate_shapes))
        if not self.differing:  # then the two main outputs have other shapes
            return Output(
                main, next(iter(self.reference_shapes)), size=0, measure=Measure(math.inf)
            )
        return max(self.differing, key=lambda each: (each.name == main, each.difference))


def output_edges(side: Side, name: str) -> list[Edge]:
    """Return the result that an output is, or the results of a list that was stacked."""
    edges = {key: edge for key, edge in side.result.edges.items() if isinstance(key, str)}
    stem = name[:-2] if name.endswith("[:]") else name
    return [edges[name]] if name in edges else [x for k, x in edges.items() if k.startswith(stem)]
