"""The modules whose outputs, weights or gradients changed most in size."""

from __future__ import annotations

import math

from ..._data.graph import GraphData, lineage
from ..._data.messages import InputError
from ..._data.metrics import Unit, format_value
from .changes import Change

_MAX_MODULES = 10
_NOTABLE = math.log(1.05)


def moved_numbers(before: GraphData, after: GraphData) -> list[Change]:
    """Rank the modules by their largest ratio, leaving out those that only hold others."""
    metrics = [
        metric
        for name, metric in after.metrics.items()
        if metric.unit is Unit.MAGNITUDE and metric.per_module and name in before.metrics
    ]
    if not metrics:
        raise InputError(
            "there are no numbers to compare: both graphs must be of real steps, "
            "and logged by release 0.2 or later"
        )
    parents = {lineage(name)[1] for name in after.modules if name}
    ranked = []
    for name, info in after.modules.items():
        if name not in before.modules or (name in parents and not info.parameters):
            continue
        old, new = before.modules[name].metrics, info.metrics
        moves = []
        for metric in (each for each in metrics if each.name in old and each.name in new):
            was, now = old[metric.name], new[metric.name]
            if (distance := _distance(was, now)) > _NOTABLE:
                values = " -> ".join(format_value(each, metric.unit) for each in (was, now))
                ratio = f" (x{now / was:.3g})" if math.isfinite(distance) else ""
                moves.append((distance, f"{metric.name} {values}{ratio}"))
        if moves:
            moves.sort(reverse=True)
            ranked.append((moves[0][0], Change(name, ", ".join(text for _, text in moves))))
    ranked.sort(key=lambda each: each[0], reverse=True)
    return [change for _, change in ranked[:_MAX_MODULES]]


def _distance(was: float, now: float) -> float:
    """Return the size of the log of the ratio; infinity if only one is zero or not finite."""
    if was == now or (math.isnan(was) and math.isnan(now)):
        return 0.0
    if all(0 < each < math.inf for each in (was, now)):
        return abs(math.log(now) - math.log(was))
    return math.inf
