"""Finds the tensors whose statistics would give single values away."""

from __future__ import annotations

import math
from typing import Mapping, Sequence

from ..._data.graph import Edge, Kind
from ..._data.recording import RecordedNode
from ..ops import names
from .summaries import Summary

MIN_ELEMENTS = 16  # a statistic of fewer would give their values away
_CONSTANTS = names(
    "zeros zeros_like new_zeros zero_ ones ones_like new_ones full full_like new_full fill_ "
    "empty empty_like new_empty"
)
_SUMS = names("add add_ sub sub_ subtract subtract_ rsub")
_NEARLY_CONSTANT = 1.1  # the largest magnitude, as a multiple of the root mean square


def made_of_few_values(nodes: Sequence[RecordedNode]) -> dict[int, dict[Edge, int]]:
    """Find the nodes that are computed from a few numbers alone, as a scalar that is repeated.

    Each comes with the small tensors behind it, and their sizes.
    """
    few: dict[int, dict[Edge, int]] = {}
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
    return {index: sources for index, sources in few.items() if sources}


def dominated_by_few_inputs(
    nodes: Sequence[RecordedNode],
    few: Mapping[int, Mapping[Edge, int]],
    summaries: Mapping[Edge, Summary],
) -> set[int]:
    """Find the sums in which a few numbers of the batch dwarf the rest, and what passes them on."""
    of_batch = {index for index in few if any(nodes[i].kind is Kind.INPUT for i, _ in few[index])}
    dominated: set[int] = set()
    for index, node in enumerate(nodes if of_batch else ()):
        adds = node.op in _SUMS and index not in few
        if any(i in dominated or (adds and i in of_batch) for i, _ in node.inputs):
            summary = summaries.get((index, 0))  # a view has none
            if summary is None or 0 < (summary.peak or 0) < _NEARLY_CONSTANT * summary.rms:
                dominated.add(index)
    return dominated
