"""Says what changed between two graphs, ignoring the seed, the batch and the machine."""

from __future__ import annotations

from ..._data.graph import GraphData
from . import findings, modules, ops, precision, wiring
from .changes import Change, merge_alike
from .dataflow import Dataflow
from .numbers import moved_numbers
from .pair import Pair
from .steps import align_modules

__all__ = ["Change", "changes", "moved_numbers"]


def changes(before: GraphData, after: GraphData) -> list[Change]:
    """Return the changes of the model in the order of its modules, then those of the findings."""
    pair = Pair(before, after)
    aligned = align_modules(pair)
    flow = Dataflow(pair, aligned)
    found = [
        *modules.compare(pair),
        *ops.compare(pair, aligned),
        *wiring.compare(pair, aligned, flow),
        *precision.compare(pair, flow),
    ]
    names = {**pair.after.modules, **pair.before.modules}
    position = {name: number for number, name in enumerate(names)}
    found.sort(key=lambda change: position[change.module])
    return [*merge_alike(found), *findings.compare(pair)]
