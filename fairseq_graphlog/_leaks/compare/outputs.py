"""Pairs the outputs of two models, whatever holds them, and compares them in full."""

from __future__ import annotations

import itertools
from typing import Mapping, NamedTuple

import torch
from torch import Tensor

from .distance import RELATED, as_real, distance
from .layouts import fits, orders, positions

_GLANCE = 256


class Output(NamedTuple):
    """One of the candidate's outputs and the reference's that it stands for, by their names."""

    name: str
    reference: str
    difference: float
    is_rearranged: bool = False  # it was compared in another shape or order of the axes


def pair_outputs(candidate: Mapping[str, Tensor], reference: Mapping[str, Tensor]) -> list[Output]:
    """Pair outputs by their keys if those are the same, else by value, and the rest by order.

    Both have their main output first. An output that is left over is not in the result.
    """
    if candidate.keys() == reference.keys() and all(
        x.shape == reference[name].shape for name, x in candidate.items()
    ):
        pairs = [_compare(name, name, candidate, reference) for name in candidate]
        if all(each.difference < RELATED or each.name.endswith("']") for each in pairs):
            return pairs
    glances = {
        (name, other): _nearest_order(candidate[name], reference[other])[0]
        for name, other in itertools.product(candidate, reference)
        if _orders(candidate[name], reference[other])
    }
    mains = next(iter(candidate), ""), next(iter(reference), "")
    are_alike = len(candidate) == len(reference)
    chosen: dict[str, str] = {}
    for names in sorted(glances, key=lambda x: (min(glances[x], RELATED), x != mains)):
        is_meant = glances[names] < RELATED or are_alike or names == mains or names[0] == names[1]
        if is_meant and names[0] not in chosen and names[1] not in chosen.values():
            chosen[names[0]] = names[1]
    return [_compare(x, chosen[x], candidate, reference) for x in candidate if x in chosen]


def with_lists_joined(
    outputs: Mapping[str, Tensor], other: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Stack each list of outputs, one for each step, if the other model returns them as a whole."""
    sizes = {tensor.numel() for tensor in other.values()}
    joined = dict(outputs)
    for stem in dict.fromkeys(name.rpartition("[")[0] for name in outputs):
        names = [
            *itertools.takewhile(
                outputs.__contains__, map(f"{stem}[{{}}]".format, range(len(outputs)))
            )
        ]
        parts = [outputs[name] for name in names]
        size = parts[0].numel() if len({x.shape for x in parts}) == 1 else 0
        if size not in sizes and len(parts) * size in sizes:
            whole = {f"{stem}[:]": torch.stack(parts)}
            rest = {name: x for name, x in joined.items() if name not in names}
            joined = {**whole, **rest} if next(iter(joined)) in names else {**rest, **whole}
    return joined


def _compare(
    name: str, other: str, candidate: Mapping[str, Tensor], reference: Mapping[str, Tensor]
) -> Output:
    values, wanted = as_real(candidate[name]), as_real(reference[other])
    if values.shape == wanted.shape:
        return Output(name, other, distance(values, wanted))
    arranged = values.permute(_nearest_order(values, wanted)[1]).reshape(wanted.shape)
    return Output(name, other, distance(arranged, wanted), is_rearranged=True)


def _orders(values: Tensor, wanted: Tensor) -> list[tuple[int, ...]]:
    """Return the orders of the axes to try. An output of the right shape is taken as it is."""
    shape, target = tuple(as_real(values).shape), tuple(as_real(wanted).shape)
    if shape == target:
        return [tuple(range(len(shape)))]
    return [x for x in orders(shape) if fits(tuple(shape[axis] for axis in x), target)]


def _nearest_order(values: Tensor, wanted: Tensor) -> tuple[float, tuple[int, ...]]:
    values, wanted = as_real(values), as_real(wanted)
    picks = positions(wanted.numel(), _GLANCE)
    goal, picks = wanted.take(picks.to(wanted.device)), picks.to(values.device)
    return min((distance(values.permute(x).take(picks), goal), x) for x in _orders(values, wanted))
