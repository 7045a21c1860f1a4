"""Modules and weights that were added, removed, replaced, tied, frozen or left out of the step."""

from __future__ import annotations

import collections
from typing import Iterator

from ..._data.graph import BoxKind, Node, Status, enclosing, format_shape, lineage
from ..._view.totals import add_up
from .pair import Change, Pair, Side, joined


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
