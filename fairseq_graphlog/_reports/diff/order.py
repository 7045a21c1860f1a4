"""Orders a graph by its edges alone, to compare it with a file of release 0.2 or earlier.

Those list a crowded box's children group by group, which is not always the order in which they ran.
"""

from __future__ import annotations

from typing import Sequence

from ..._data.graph import Box, Child, GraphData, Node
from ..._data.recording import nodes_under
from ..._view.build import renumbered
from ..crowding import SMALL_BOX


def in_dataflow_order(graph: GraphData) -> GraphData:
    """Return a graph in which each child of a crowded box follows its operands, first to last."""
    order = []
    pending = _sorted(graph.nodes, graph.root)[::-1]
    while pending:
        child = pending.pop()
        if isinstance(child, int):
            order.append(child)
        else:
            pending += _sorted(graph.nodes, child)[::-1]
    return renumbered(graph, order)


def _sorted(nodes: Sequence[Node], box: Box) -> list[Child]:
    children = box.children
    if len(children) <= SMALL_BOX:
        return children
    place = {index: at for at, child in enumerate(children) for index in nodes_under(child)}
    operands: list[list[int]] = [[] for _ in children]
    for index, at in place.items():
        sources = (source for source, _ in nodes[index].inputs if not nodes[source].is_used_weight)
        operands[at] += (place[source] for source in sources if place.get(source, at) < at)
    read = {at for each in operands for at in each}
    done: dict[int, None] = {}
    pending = [at for at in reversed(range(len(children))) if at not in read]
    while pending:
        waiting = [at for at in operands[pending[-1]] if at not in done]
        if waiting:
            pending += reversed(waiting)
        else:
            done[pending.pop()] = None
    return [children[at] for at in done]
