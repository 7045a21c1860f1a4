"""Adds the nodes that are not ops to the tree: inputs, outputs, parameters and constants."""

from __future__ import annotations

from typing import Sequence

from .._data.graph import Box, Kind
from .._data.recording import RecordedNode


def place_tensors(nodes: Sequence[RecordedNode], root: Box) -> None:
    """Put inputs first, outputs last, and each parameter or constant in its first reader's box."""
    inputs = [index for index, node in enumerate(nodes) if node.kind is Kind.INPUT]
    outputs = [index for index, node in enumerate(nodes) if node.kind is Kind.OUTPUT]
    box_of = {i: box for box in root.walk() for i in box.children if isinstance(i, int)}
    # A node that stands for a whole generation reads every weight, so it comes after the ops.
    readers = sorted(box_of)
    readers.sort(key=lambda index: nodes[index].is_summary)
    first_reader = {
        source: index for index in reversed(readers + outputs) for source, _ in nodes[index].inputs
    }
    added: dict[Box, list[int]] = {}
    for index in sorted(first_reader.keys() - box_of.keys(), reverse=True):
        node, reader = nodes[index], first_reader[index]
        if node.is_used_weight:
            if node.module is None:
                node.module = nodes[reader].module
            elif node.module and node.module != nodes[reader].module:
                node.name = f"{node.module.rpartition('.')[2]}.{node.name}"
            added.setdefault(box_of.get(reader, root), []).append(index)
    for box, indices in added.items():
        box.children[:0] = indices
    for index in inputs:
        nodes[index].path = nodes[index].path or (nodes[index].name,)
    root.children = [*inputs, *root.children, *outputs]
