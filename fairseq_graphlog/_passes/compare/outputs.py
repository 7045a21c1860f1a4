"""Pairs the outputs of two models, whatever holds them, and compares them in full."""

from __future__ import annotations

import itertools
import math
from typing import Dict, NamedTuple

import torch
from torch import Tensor

from ..._capture.containers import Path
from ..numerics import Measure, as_real, rms_difference, sample_of
from ..runner import STACKED, Pass, is_position, output_name
from .samples import fits, orders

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
