"""Runs the passes that compare two calls, and pairs and compares their outputs in full."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Dict, NamedTuple

import torch
from torch import Tensor

from ..._capture.containers import Path
from ..._data.graph import Edge, Kind, lineage
from ..._data.recording import Recording
from ..._data.walk import reachable
from ..numerics import TF32, Measure, as_real, precision_of, rms_difference, sample_of
from ..sandbox import STACKED, Pass, is_position, output_name
from .samples import FUSED_PROJECTIONS, Request, Side, Subject, fits, orders, sampled_pass
from .twins import Divergence, Search, Twins

# Elements that are sampled of each result. A fault in one row shows only in a large sample.
# A fault in fewer than about one element in 10,000 may be blamed on a later op.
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


Outputs = Dict[Path, Tensor]  # the main one first
_GLANCE = 256  # elements by which outputs are paired
RELATED = 0.5  # results that differ by more may be two different things


class Output(NamedTuple):
    """One of the candidate's outputs and the reference's that it stands for, by their names."""

    name: str
    reference: str
    size: int  # in elements, or 0 if the shapes do not fit
    measure: Measure
    is_exact: bool = False  # integers or booleans: the difference is the share that is not equal
    is_rearranged: bool = False  # it was compared in another shape or order of the axes

    @property
    def difference(self) -> float:
        return self.measure.difference

    @property
    def is_compared(self) -> bool:
        return self.size > self.measure.masked + self.measure.undefined


def outputs_of(own: Pass, other: Pass) -> Outputs:
    """Return a pass's outputs, in the form that is nearest to those of the other model.

    An empty tensor, or one that is returned a second time, counts only if the other has its path.
    """
    wanted = _distinct(other)
    outputs = _distinct(own)
    outputs.update({x: own.outputs[name] for name, x in own.paths.items() if x in wanted})
    return _with_lists_stacked(outputs, {tensor.numel() for tensor in wanted.values()})


def _distinct(result: Pass) -> Outputs:
    firsts = {id(x): name for name, x in reversed(result.outputs.items()) if x.numel()}
    return {
        result.paths[name]: x for name, x in result.outputs.items() if firsts.get(id(x)) == name
    }


def _with_lists_stacked(outputs: Outputs, sizes: set[int]) -> Outputs:
    """Stack each list of steps that has one of these sizes only as a whole."""
    for stem in dict.fromkeys(path[:-1] for path in outputs):
        items = ((*stem, str(index)) for index in itertools.count())
        paths = [*itertools.takewhile(outputs.__contains__, items)]
        parts = [outputs[path] for path in paths]
        size = parts[0].numel() if len({x.shape for x in parts}) == 1 else 0
        if size not in sizes and len(parts) * size in sizes:
            whole = {(*stem, STACKED): torch.stack(parts)}
            rest = {path: x for path, x in outputs.items() if path not in paths}
            outputs = {**whole, **rest} if next(iter(outputs)) in paths else {**rest, **whole}
    return outputs


def pair_outputs(candidate: Outputs, reference: Outputs) -> list[Output]:
    """Pair the outputs under each key that both have, and then the rest. Some may be left over."""
    shared = ({*map(_keys, candidate)} & {*map(_keys, reference)}) - {()}
    groups: dict[Path, tuple[Outputs, Outputs]] = {keys: ({}, {}) for keys in ((), *shared)}
    for side, outputs in enumerate((candidate, reference)):
        for path, tensor in outputs.items():
            groups.get(_keys(path), groups[()])[side][path] = tensor
    mains = next(iter(candidate), ()), next(iter(reference), ())
    pairs: dict[Path, Path] = {}
    for keys, (own, theirs) in groups.items():
        # Beside keys that both have, one that only one model has is likely an extra output.
        are_alike = len(own) == len(theirs) and bool(keys or not shared)
        pairs.update(_pair_group(own, theirs, mains, are_alike=are_alike))
    # Pairing by value forgives outputs that have changed places, but the caller will not.
    for one, other in itertools.combinations(sorted(pairs), 2):
        if _are_crossed((one, other), (pairs[one], pairs[other])):
            pairs[one], pairs[other] = pairs[other], pairs[one]
    return [
        _compare(output_name(x), output_name(pairs[x]), candidate[x], reference[pairs[x]])
        for x in candidate
        if x in pairs
    ]


def _keys(path: Path) -> Path:
    """Leave out the positions, which shift when a model returns one thing more."""
    return tuple(key for key in path if not is_position(key))


def _pair_group(
    own: Outputs, theirs: Outputs, mains: tuple[Path, Path], are_alike: bool
) -> dict[Path, Path]:
    """Pair by value, and what is left by place. With `are_alike`, each should have a partner."""
    has_same_paths = own.keys() == theirs.keys()
    if has_same_paths and all(_orders(x, theirs[path]) for path, x in own.items()):
        return {path: path for path in own}
    glances = {
        (path, other): min(_nearest_order(own[path], theirs[other])[0], RELATED)
        for path, other in itertools.product(own, theirs)
        if _orders(own[path], theirs[other])
    }
    meant = [
        pair
        for pair in sorted(glances, key=lambda x: (glances[x], x != mains, x[0] != x[1]))
        if glances[pair] < RELATED or are_alike or pair == mains or pair[0] == pair[1]
    ]
    # These stand for each other even if their shapes do not fit.
    meant += [(x, x) for x in own if x in theirs and (has_same_paths or _keys(x[-1:]))]
    pairs: dict[Path, Path] = {}
    for path, other in meant:
        if path not in pairs and other not in pairs.values():
            pairs[path] = other
    return pairs


def _are_crossed(own: tuple[Path, Path], theirs: tuple[Path, Path]) -> bool:
    """Tell whether two outputs, nested alike in both models, are in each other's places."""
    if len(own[0]) - len(theirs[0]) != len(own[1]) - len(theirs[1]):
        return False
    # The keys at which the two paths part, in each model.
    (a, b), (c, d) = (next((x for x in zip(*y) if x[0] != x[1]), ("", "")) for y in (own, theirs))
    if all(key.isdecimal() for key in (a, b, c, d)):
        return (int(a) < int(b)) != (int(c) < int(d))
    return a != b and (a, b) == (d, c)


def _compare(name: str, other: str, values: Tensor, wanted: Tensor) -> Output:
    if not _orders(values, wanted):
        return Output(name, other, size=0, measure=Measure(math.inf))
    values, wanted = as_real(values), as_real(wanted)
    if is_rearranged := values.shape != wanted.shape:
        values = values.permute(_nearest_order(values, wanted)[1]).reshape(wanted.shape)
    size, is_exact = wanted.numel(), not (values.is_floating_point() and wanted.is_floating_point())
    measure = _share_unequal(values, wanted) if is_exact else rms_difference(values, wanted)
    return Output(
        name, other, size, measure=measure, is_exact=is_exact, is_rearranged=is_rearranged
    )


def _share_unequal(*pair: Tensor) -> Measure:
    a, b = (x.cpu().double() if x.is_floating_point() else x.cpu().long() for x in pair)
    return Measure(int((a != b).sum()) / a.numel())


def _orders(values: Tensor, wanted: Tensor) -> list[tuple[int, ...]]:
    """Return the orders of the axes to try. An output of the right shape is taken as it is."""
    shape, target = tuple(as_real(values).shape), tuple(as_real(wanted).shape)
    if shape == target:
        return [tuple(range(len(shape)))]
    return [x for x in orders(shape) if fits(tuple(shape[axis] for axis in x), target)]


def _nearest_order(values: Tensor, wanted: Tensor) -> tuple[float, tuple[int, ...]]:
    values, wanted = as_real(values), as_real(wanted)
    goal = sample_of(wanted, _GLANCE)
    glances = {x: sample_of(values.permute(x), _GLANCE) for x in _orders(values, wanted)}
    return min((rms_difference(glance, goal).difference, x) for x, glance in glances.items())
