"""Says what changed between two graphs, ignoring the seed, the batch and the machine."""

from __future__ import annotations

import math
import re
from typing import Iterable, Iterator

from ..._data.findings import Finding
from ..._data.graph import GraphData, Status, lineage
from ..._data.messages import InputError, name_range
from ..._data.metrics import Unit, format_value
from ..table import printable
from .modules import changed_modules
from .ops import changed_ops
from .pair import Change, Pair, Side, joined

__all__ = ["Change", "changes", "moved_numbers"]

# Both only keep the list short: it ranks the modules, and judges none.
_MOST_MOVED = 10
_NOTABLE = math.log(1.05)


def changes(before: GraphData, after: GraphData) -> list[Change]:
    """Return the changes of the model in the order of its modules, then those of the findings."""
    pair = Pair(before, after)
    position = {name: number for number, name in enumerate({**after.modules, **before.modules})}
    found = [*map(_on_one_line, changed_modules(pair)), *changed_ops(pair)]
    found.sort(key=lambda change: position[change.module])
    return [*_merge_alike(found), *map(_on_one_line, _changed_findings(pair))]


def _on_one_line(change: Change) -> Change:
    return Change(change.module, printable(change.message))


def _merge_alike(found: Iterable[Change]) -> Iterator[Change]:
    """Keep the first of the changes that say the same, and have it name the others' modules."""
    alike: dict[tuple[str, ...], list[Change]] = {}
    for change in found:
        without_context = (line for line in change.message.split("\n") if not line.startswith(" "))
        alike.setdefault(tuple(without_context), []).append(change)
    for first, *rest in alike.values():
        others = dict.fromkeys(each.module for each in rest if each.module != first.module)
        heading, *lines = first.message.split("\n")
        likewise = f"; likewise in {printable(_with_ranges(others))}" if others else ""
        yield Change(first.module, "\n".join([heading + likewise, *lines]))


def _with_ranges(names: Iterable[str]) -> str:
    """Write `layers.1.fc`, `layers.2.fc` and `layers.3.fc` as `layers.1–3.fc`."""
    layers: dict[str, list[str]] = {}
    for name in names:
        layers.setdefault(re.sub("[0-9]+", "#", name, count=1), []).append(name or "the model")
    return joined([name_range(each) for each in layers.values()])


def _changed_findings(pair: Pair) -> Iterator[Change]:
    """Yield the findings that only one graph has, unless a skipped layer explains that."""
    for side, other, verb in (
        (pair.after, pair.before, "new finding"),
        (pair.before, pair.after, "finding gone"),
    ):
        for finding in side.graph.findings:
            is_chance = finding.kind == Status.NOT_RUN.value and bool(pair.skipped_layers)
            if not (is_chance or finding.module in other.skipped_layers or _has(other, finding)):
                yield Change(finding.module, f"{verb} ({finding.kind}): {finding.message}")


def _has(side: Side, finding: Finding) -> bool:
    if finding.kind != Status.NOT_RUN.value:
        return _key(finding) in map(_key, side.graph.findings)
    # This kind lists unused weights, so compare those and not the module that it names.
    used = {node.parameter for node in side.nodes if node.status is not Status.NOT_RUN}
    kinds = {each.kind for each in side.graph.findings}
    return finding.kind in kinds and used.isdisjoint(finding.affected)


def _key(finding: Finding) -> tuple[str, ...]:
    """Identify a finding without its line, wording or layer number, which vary between runs."""
    parts = (part for part in finding.module.split(".") if not part.isdecimal())
    return finding.kind, finding.op, *parts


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
    return [change for _, change in ranked[:_MOST_MOVED]]


def _distance(was: float, now: float) -> float:
    """Return the size of the log of the ratio; infinity if only one is zero or not finite."""
    if was == now or (math.isnan(was) and math.isnan(now)):
        return 0.0
    if all(0 < each < math.inf for each in (was, now)):
        return abs(math.log(now) - math.log(was))
    return math.inf
