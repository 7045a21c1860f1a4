"""Chooses the layers that get curves, and adds up their weights' numbers."""

from __future__ import annotations

import collections
import math
from typing import Iterable, Mapping

from .._data.graph import lineage
from .._data.history import WeightNumbers
from .._data.run import CURVES, Curves, LossPoint

# The depth is the deepest with up to the usual number of layers, unless that has too few.
_FEW_LAYERS, _USUAL_LAYERS = 12, 48
_MAX_LAYERS, _MAX_NAMED = 60, 8  # with more, a run of a million updates might take over 20 MB
_SINGLE_LOSSES = 256  # a point covers this share of the run so far: a million updates have 2,500


class Layers:
    """The modules down to one depth, and those that findings name."""

    def __init__(self, min_elements: int) -> None:
        self._min_elements = min_elements
        self._named: dict[str, None] = {}
        self._weights: list[str] = []
        self._members: dict[str, list[str]] = {}  # each layer's weights

    def add(self, modules: Iterable[str]) -> None:
        for module in modules:
            if module and module not in self._members and len(self._named) < _MAX_NAMED:
                self._named[module], self._weights = None, []

    def curves(self, step: int, weights: Mapping[str, WeightNumbers]) -> Curves:
        """Return each layer's point on each curve."""
        if [*weights] != self._weights:
            self._weights, self._members = [*weights], self._choose(weights)
        found: Curves = {name: {} for name in CURVES}
        for layer, names in self._members.items():
            for curve, value in zip(CURVES, self._values([weights[each] for each in names])):
                if value is not None:
                    found[curve][layer] = [(step, value)]
        return found

    def _values(self, weights: list[WeightNumbers]) -> tuple[float | None, ...]:
        count, norm = sum(x.count for x in weights), math.hypot(*(x.norm for x in weights))
        gradients = [x.gradient for x in weights if x.gradient is not None]
        changes = [x.change for x in weights if x.change is not None]
        reached = sum(x.count for x in weights if x.gradient is not None)
        return (
            math.hypot(*gradients) / math.sqrt(reached) if reached >= self._min_elements else None,
            math.hypot(*changes) / norm if norm and len(changes) == len(weights) else None,
            norm / math.sqrt(count),
        )

    def _choose(self, weights: Mapping[str, WeightNumbers]) -> dict[str, list[str]]:
        members = collections.defaultdict(list)
        parents = {"", *(name for x in weights.values() for name in lineage(x.module)[1:])}
        for name, weight in weights.items():
            # A weight beside layers, such as `pos_embed`, would else only show in their sum.
            for layer in (*lineage(weight.module)[-2::-1], *[name] * (weight.module in parents)):
                members[layer].append(name)
        sizes = {x: sum(weights[each].count for each in names) for x, names in members.items()}
        large = [layer for layer, size in sizes.items() if size >= self._min_elements]
        chosen: list[str] = []
        for depth in range(max((each.count(".") for each in large), default=0) + 1):
            deeper = [each for each in large if each.count(".") <= depth]
            if len(deeper) > _USUAL_LAYERS and len(chosen) >= _FEW_LAYERS:
                break
            if len(deeper) > _MAX_LAYERS:  # evenly spaced ones, with the first and the last
                new = [each for each in large if each.count(".") == depth]
                room = _MAX_LAYERS - len(chosen)
                chosen += [new[n * (len(new) - 1) // (room - 1)] for n in range(room)]
                break
            chosen = deeper
        return {each: members[each] for each in large if each in chosen or each in self._named}


class LossCurve:
    """Thins out the loss, ever more as the run goes on."""

    def __init__(self) -> None:
        self.points: list[LossPoint] = []
        self._losses: list[float] = []
        self._step = self._count = 0

    def add(self, step: int, loss: float) -> None:
        if len(self._losses) >= self._count // _SINGLE_LOSSES:
            self.close()
        self._step, self._count = step, self._count + 1
        self._losses.append(loss)

    def close(self) -> None:
        """End the present point."""
        if self._losses:
            finite = [*filter(math.isfinite, self._losses)] or [math.nan]
            self.points.append(LossPoint(self._step, sum(finite) / len(finite), max(finite)))
            self._losses = []
