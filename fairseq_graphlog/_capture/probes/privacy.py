"""Finds the tensors whose statistics would give single values away."""

from __future__ import annotations

import math
from typing import Sequence

from ..._data.graph import Edge, Kind
from ..._data.recording import RecordedNode
from ..ops import names

MIN_ELEMENTS = 16  # a statistic of fewer would give their values away
_CONSTANTS = names(
    "zeros zeros_like new_zeros zero_ ones ones_like new_ones full full_like new_full fill_ "
    "empty empty_like new_empty"
)


def made_of_few_values(nodes: Sequence[RecordedNode]) -> set[int]:
    """Return the nodes that are computed from a few numbers alone, as a scalar that is repeated."""
    few: dict[int, dict[Edge, int]] = {}  # the small tensors behind each such node, and their sizes
    for index, node in enumerate(nodes):
        is_derived = node.kind is Kind.OP and (node.inputs or node.op in _CONSTANTS)
        if is_derived and all(source in few for source, _ in node.inputs):
            sources = {edge: size for i, _ in node.inputs for edge, size in few[i].items()}
            if sum(sources.values()) < MIN_ELEMENTS:
                few[index] = sources
                continue
        sizes = [MIN_ELEMENTS if shape is None else math.prod(shape) for shape in node.shapes]
        if max(sizes, default=MIN_ELEMENTS) < MIN_ELEMENTS:
            few[index] = {(index, 0): max(sizes)}
    return {index for index, sources in few.items() if sources}
