"""Splits up scopes that hold too many children to read."""

from __future__ import annotations

import collections
import itertools
from typing import Sequence

from .._data.graph import BoxKind, Kind, Node
from .boxes import Box, Child, boxes_under, holds_model, leaves
from .nesting import dependencies

_LIMIT = 40
_COMFORTABLE = 32
_COMFORTABLE_AT_TOP = 16
_GROUP_SIZE = 20
_MIN_RUN = 2
# In a larger scope, TensorBoard pulls a child with this many edges out to the side.
_HUB_STAYS_IN_PLACE = 14
_HUB_EDGES = 5


def thin_out(nodes: Sequence[Node], top: Box) -> None:
    """Group neighbours only: children are in the order of their edges, so no cycle arises."""
    for box in boxes_under(top):
        if len(box.children) <= _HUB_STAYS_IN_PLACE:
            continue
        parameters = [child for child in box.children if _is_parameter(nodes, child)]
        children = [child for child in box.children if not _is_parameter(nodes, child)]
        if not all(_is_plain(child) for child in children):
            comfortable = _COMFORTABLE_AT_TOP if box is top else _COMFORTABLE
            if _has_hub(dependencies(nodes, children)):
                comfortable = _HUB_STAYS_IN_PLACE
            children = _group_plain_runs(nodes, children, len(children) - comfortable)
        room = _LIMIT - 2 * (box is top)  # for the inputs and the outputs
        is_list = box.kind is BoxKind.CONTAINER and all(map(holds_model, children))
        while len(children) > room and not is_list:
            parts = -(-len(children) // _GROUP_SIZE)
            size = -(-len(children) // parts)
            children = [
                _group(nodes, children[i : i + size]) for i in range(0, len(children), size)
            ]
        box.children = children + parameters


def _has_hub(reads: list[set[int]]) -> bool:
    readers = collections.Counter(source for sources in reads for source in sources)
    return max([*map(len, reads), *readers.values()]) >= _HUB_EDGES


def _is_parameter(nodes: Sequence[Node], child: Child) -> bool:
    return isinstance(child, int) and nodes[child].kind is Kind.PARAMETER


def _is_plain(child: Child) -> bool:
    return isinstance(child, int) or (child.kind is BoxKind.FUNCTION and not child.holds_model)


def _group_plain_runs(nodes: Sequence[Node], children: list[Child], excess: int) -> list[Child]:
    """Box the longest stretches of ops between modules, until the excess is gone."""
    runs = [list(run) for _, run in itertools.groupby(children, _is_plain)]
    for run in sorted(runs, key=len, reverse=True):
        if excess > 0 and len(run) >= _MIN_RUN and _is_plain(run[0]):
            excess -= len(run) - 1
            run[:] = [_group(nodes, list(run))]
    return [child for run in runs for child in run]


def _group(nodes: Sequence[Node], children: list[Child]) -> Box:
    modules = [child.label for child in children if isinstance(child, Box) and child.holds_model]
    if modules:
        label = modules[0] if len(modules) == 1 else f"{modules[0]} to {modules[-1]}"
        return Box(f"{label} ...", BoxKind.GROUP, children, holds_model=True)
    direct = [child for child in children if isinstance(child, int)]
    sources = [nodes[index].source for index in direct or leaves(Box("", BoxKind.GROUP, children))]
    places = [source.rpartition(":") for source in sources if source]
    lines = [int(line) for file, _, line in places if file == places[0][0] and line.isdigit()]
    if not lines:
        return Box("ops", BoxKind.GROUP, children)
    first, last = min(lines), max(lines)
    return Box(
        f"line {first}" if first == last else f"lines {first}-{last}", BoxKind.GROUP, children
    )
