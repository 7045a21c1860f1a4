"""Modules that were added, removed, replaced or left out of the step."""

from __future__ import annotations

from typing import Iterator

from ..._data.graph import BoxKind, enclosing, lineage
from ..._view.totals import add_up
from .changes import Change
from .pair import Pair, Side


def compare(pair: Pair) -> Iterator[Change]:
    before, after = pair.before, pair.after
    yield from _only_in(after, before, "added", "is no longer tied to")
    yield from _only_in(before, after, "removed", "is now tied to")
    toggled = set()
    for name in pair.shared:
        old, new = before.modules[name], after.modules[name]
        if old.type != new.type:
            yield Change(name, f"is a {new.type} in place of a {old.type}")
        runs = after.ran(name)
        if before.ran(name) != runs and pair.is_complete and name not in pair.skipped_layers:
            toggled.add(name)
            if toggled.isdisjoint(lineage(name)[1:]):
                yield Change(name, "now runs" if runs else "no longer runs")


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
