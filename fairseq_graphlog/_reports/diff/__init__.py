"""What changed between two graphs, whatever the seed, the batch or the machine."""

from __future__ import annotations

from ..._data.graph import GraphData
from . import findings, modules, numbers, ops, weights
from .changes import Change, merge_alike
from .pair import Pair

__all__ = ["Change", "changes", "moved_numbers"]

# Each takes the pair and yields changes.
_ASPECTS = (modules.compare, weights.compare, ops.compare)


def changes(before: GraphData, after: GraphData) -> list[Change]:
    """Return the changes of the model in the order of its modules, then those of the findings."""
    pair = Pair(before, after)
    names = {**pair.after.modules, **pair.before.modules}
    position = {name: number for number, name in enumerate(names)}
    found = [change for compare in _ASPECTS for change in compare(pair)]
    found.sort(key=lambda change: position[change.module])
    return [*merge_alike(found), *findings.compare(pair)]


moved_numbers = numbers.compare
