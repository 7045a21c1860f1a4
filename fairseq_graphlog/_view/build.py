"""Turns a recording and its findings into the graph that the reports are made from."""

from __future__ import annotations

import dataclasses
import operator
from typing import Sequence

from .._data.findings import Diagnosis
from .._data.graph import Box, GraphData, Node
from .._data.recording import RecordedNode, Recording, nodes_under
from .generation import collapse_generation
from .layout import lay_out
from .loops import fold_loops
from .status import set_statuses
from .tensors import place_tensors

_node_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(Node)))


def build_graph(
    recording: Recording, diagnoses: Sequence[Diagnosis] = (), notes: Sequence[str] = ()
) -> GraphData:
    draft = recording.draft()
    set_statuses(draft, recording, diagnoses)
    collapse_generation(draft)
    fold_loops(draft)
    root = lay_out(draft)
    place_tensors(draft.nodes, root)
    # The graph keeps only the nodes that are in the tree, in the tree's order.
    numbers = {index: number for number, index in enumerate(nodes_under(root))}
    _renumber_boxes(root, numbers)
    for info in draft.modules.values():
        info.inputs = {name: numbers[i] for name, i in info.inputs.items() if i in numbers}
    return GraphData(
        _renumbered_nodes(draft.nodes, numbers),
        draft.modules,
        root,
        tuple(each.finding for each in diagnoses),
        recording.cut_short_at,
        dict(recording.metrics),
        (*recording.notes, *notes),
        gaps=(*recording.gaps, *notes),
    )


def _renumber_boxes(root: Box, numbers: dict[int, int]) -> None:
    """Replace each node's index by its new one, and drop the boxes that are empty."""
    for box in reversed(root.walk()):
        box.children = [
            numbers[child] if isinstance(child, int) else child
            for child in box.children
            if isinstance(child, int) or child.children
        ]


def _renumbered_nodes(recorded: Sequence[RecordedNode], numbers: dict[int, int]) -> list[Node]:
    nodes = [Node(*_node_fields(recorded[index])) for index in numbers]
    for node in nodes:
        node.inputs = [(numbers[source], slot) for source, slot in node.inputs]
    return nodes
