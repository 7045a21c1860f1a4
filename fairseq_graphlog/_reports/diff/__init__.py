"""Says what changed between two graphs, ignoring the seed, the batch and the machine."""

from __future__ import annotations

import collections
import math
import re
from typing import Iterable, Iterator

from ..._data.findings import Finding
from ..._data.graph import BoxKind, GraphData, Node, Status, enclosing, format_shape, lineage
from ..._data.messages import InputError, name_range
from ..._data.metrics import Unit, format_value
from ..._view.totals import add_up
from ..table import printable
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


def changed_modules(pair: Pair) -> Iterator[Change]:
    """Yield the changes that the tree of modules and the weights show, whatever the ops are."""
    yield from _only_in(pair.after, pair.before, "added", "is no longer tied to")
    yield from _only_in(pair.before, pair.after, "removed", "is now tied to")
    toggled = set()
    for name in pair.shared:
        was, now = pair.before.modules[name].type, pair.after.modules[name].type
        if was != now:
            yield Change(name, f"is a {now} in place of a {was}")
        runs = pair.after.ran(name)
        if pair.before.ran(name) != runs and pair.is_complete and name not in pair.skipped_layers:
            toggled.add(name)
            if toggled.isdisjoint(lineage(name)[1:]):
                yield Change(name, "now runs" if runs else "no longer runs")
        yield from _changed_weights(pair, name)
    yield from _frozen_or_cast(pair)


def _only_in(side: Side, other: Side, verb: str, tie: str) -> Iterator[Change]:
    """Report the outermost modules that the other graph lacks."""
    totals, aliases = add_up(side.graph).modules, _aliases(other)
    for name, info in side.modules.items():
        if name in other.modules or lineage(name)[1] not in other.modules:
            continue
        if name in aliases:  # a module with two parents is listed under the first
            yield Change(name, f"{tie} {aliases[name]}")
        else:
            count = totals[name].parameters
            size = f" with {count:,} parameters" if count else ""
            yield Change(name, f"{verb}: {info.type}{size}")


def _aliases(side: Side) -> dict[str, str]:
    """Map the name by which each module was called to the one under which it is listed."""
    parents, aliases = side.graph.root.parents(), {}
    for box in side.graph.root.walk():
        if box.kind is BoxKind.MODULE and box.module:
            caller = next(x.module for x in enclosing(parents, box) if x.module is not None)
            aliases[f"{caller}.{box.label}" if caller else box.label] = box.module
    return aliases


def _shape(node: Node) -> str:
    return format_shape(node.shapes[0] if node.shapes else None)


def _changed_weights(pair: Pair, name: str) -> Iterator[Change]:
    """Report resized, lost and gained weights. A weight has one owner, so a tied one looks lost."""
    old, new = pair.before.weights[name], pair.after.weights[name]
    resized = [key for key in sorted(old.keys() & new.keys()) if old[key].shapes != new[key].shapes]
    if resized:
        yield Change(name, joined([f"{x} {_shape(old[x])} -> {_shape(new[x])}" for x in resized]))
    was, now = (each.modules[name].tied_to for each in (pair.before, pair.after))
    made, undone = [each for each in now if each not in was], [e for e in was if e not in now]
    for own, others, ties, tie, verb in (
        (old, new, made, "is now tied to", "loses"),
        (new, old, undone, "is no longer tied to", "gains"),
    ):
        keys = sorted(own.keys() - others.keys())
        if keys and ties:
            yield Change(name, f"{joined(keys)} {tie} {joined(ties)}")
        elif keys:
            yield Change(name, f"{verb} {joined([f'{key} {_shape(own[key])}' for key in keys])}")
    if made and undone and old.keys() == new.keys():
        yield Change(name, f"is tied to {joined(made)} in place of {joined(undone)}")


def _frozen_or_cast(pair: Pair) -> Iterator[Change]:
    """Name the largest modules all of whose weights were frozen, unfrozen or cast alike."""
    before, after = pair.before.weights, pair.after.weights
    freezing: dict[tuple[str, str], str] = {}
    casts: dict[tuple[str, str], str] = {}
    for name in pair.shared:
        for key in sorted(before[name].keys() & after[name].keys()):
            old, new = before[name][key], after[name][key]
            was, now = _is_frozen(pair.before, name, old), _is_frozen(pair.after, name, new)
            if was is not None and now is not None:
                freezing[name, key] = "" if was == now else "frozen" if now else "trained"
            cast = f"{'/'.join(new.dtypes)} in place of {'/'.join(old.dtypes)}"
            casts[name, key] = "" if old.dtypes == new.dtypes else cast
    if pair.is_other_precision and not any(casts.values()):  # as under autocast
        yield Change("", f"now computes in {pair.after.dtype} in place of {pair.before.dtype}")
    for states in (freezing, casts):
        under = collections.defaultdict(set)
        for (name, _), state in states.items():
            for module in lineage(name):
                under[module].add(state)
        for (name, key), state in states.items():
            whole = [module for module in lineage(name) if under[module] == {state}]
            if state and whole:
                yield Change(whole[-1], f"its weights are now {state}")
            elif state:
                yield Change(name, f"{key} is now {state}")


def _is_frozen(side: Side, module: str, weight: Node) -> bool | None:
    """Tell whether a weight is frozen. None if the step did not use it, and so does not show it."""
    if weight.status is not Status.NOT_RUN:
        return weight.status is Status.FROZEN
    return None if side.modules[module].trainable else True
