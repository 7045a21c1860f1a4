"""Finds the tensors whose statistics would give single values away."""

from __future__ import annotations

import math
from typing import Container, Mapping, Sequence

from .._capture.ops import PendingOp, exact_names
from .._data import families
from .._data.graph import Edge, Kind
from .._data.metrics import FLOPS
from .._data.recording import RecordedNode
from .summaries import TensorStats

MIN_ELEMENTS = 16  # a statistic of fewer would give their values away
_CONSTANTS = exact_names(
    "zeros zeros_like new_zeros zero_ ones ones_like new_ones full full_like new_full fill_ "
    "empty empty_like new_empty"
)
_SUMS = exact_names("add add_ sub sub_ subtract subtract_ rsub")
# The largest magnitude over the root mean square. A choice: below it, the root mean square would
# give that one value to within a tenth.
_NEARLY_CONSTANT = 1.1
_NORMALISERS = families.SHIFT_INVARIANT | families.names("rms_norm")
_LOOKUPS = families.names("embedding embedding_bag")
_WRITE_A_NUMBER = families.names(
    "setitem fill masked_fill index_fill fill_diagonal scatter where pad clamp clip clamp_min "
    "clamp_max threshold nan_to_num"
)
_ROUNDED = 0.01  # more than a cast to bfloat16 changes a number
_SAME_VALUE = 1e-4  # the relative difference up to which a peak has passed an op unchanged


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
    summaries: Mapping[Edge, TensorStats],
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


def numbers_written(node: RecordedNode, pending: PendingOp) -> list[float]:
    """Return the magnitudes of the Python numbers that an op may put into its result unshown."""
    if node.op not in _WRITE_A_NUMBER:
        return []
    shown = [each.value for each in node.arguments]
    given = (*pending.args[2 if node.op == "setitem" else 1 :], *pending.kwargs.values())
    numbers = (each for each in given if isinstance(each, (int, float)) and each not in shown)
    return [abs(each) for each in numbers if 0 < abs(each) < math.inf]


def holding_raw_values(
    nodes: Sequence[RecordedNode],
    summaries: Mapping[Edge, TensorStats],
    written: Mapping[int, Sequence[float]],
) -> set[int]:
    """Find the *raw* nodes, whose elements may be the batch's own, or simple functions of them.

    Any tensor that is no weight, and that was not made from others, may hold the batch, as may one
    whose peak is a number that was `written` into it. So does all that follows, whatever the op,
    until one mixes it and is not seen to keep its largest magnitude.
    """
    raw: dict[int, float | None] = {}  # each with its largest magnitude, if that is known
    learned: set[int] = set()  # the weights, and all that their values flow into
    of_batch: set[int] = set()  # likewise for the inputs
    for index, node in enumerate(nodes):
        if node.dtypes == ("bool",):  # a mask passes no values on
            continue
        sources = _value_sources(node)
        if node.kind is Kind.PARAMETER or not learned.isdisjoint(sources):
            learned.add(index)
        if node.kind is Kind.INPUT or not of_batch.isdisjoint(sources):
            of_batch.add(index)
        before = [raw[source] for source in sources if source in raw]
        is_new = node.inferred or not (sources or node.kind is Kind.PARAMETER)
        if not (is_new or before or index in written):
            continue
        summary = summaries.get((index, 0))
        peak = None if summary is None else summary.peak
        is_written = (not peak or abs(peak / x - 1) < _ROUNDED for x in written.get(index, ()))
        if not (is_new or before or any(is_written)):
            continue
        if summary is None and len(sources) == len(before) == 1 and _is_whole_view(nodes, node):
            peak = before[0]
        if FLOPS.name in node.metrics or node.op in _LOOKUPS:
            mixes = any(each in learned and each not in of_batch for each in sources)
        else:  # what is added may be zero, and a new batch norm changes nothing in eval mode
            adds = node.op in _SUMS and any(each in learned and each not in raw for each in sources)
            mixes = (adds or node.op in _NORMALISERS) and None not in before
        if not mixes or any(_are_same(peak, each) for each in before):
            raw[index] = peak
    return set(raw)


def _value_sources(node: RecordedNode) -> list[int]:
    """Return what a node reads, without the positions that it selects."""
    edges = node.inputs[:1] if node.op in families.SELECTIONS else node.inputs
    return [source for source, _ in edges]


def _is_whole_view(nodes: Sequence[RecordedNode], node: RecordedNode) -> bool:
    source, number = node.inputs[0]
    shapes = (*node.shapes, *nodes[source].shapes[number : number + 1])
    return not node.writes and len({math.prod(shape or ()) for shape in shapes}) == 1


def _are_same(one: float | None, other: float | None) -> bool:
    return bool(one and other and math.isclose(one, other, rel_tol=_SAME_VALUE))


def shows_one_value(summary: TensorStats) -> bool:
    """Tell whether the root mean square is that of one value, alone or repeated."""
    peak = summary.peak or 0
    return peak < _NEARLY_CONSTANT * summary.rms or summary.norm < _NEARLY_CONSTANT * peak


def scaled_by_one_value(
    nodes: Sequence[RecordedNode], few: Mapping[int, Mapping[Edge, int]], raw: Container[int]
) -> set[int]:
    """Find what a layer applies to a single raw number: its gradient is a multiple of that."""
    single = {index for index in few if index in raw and sum(few[index].values()) == 1}
    layers = (node.inputs for node in nodes if FLOPS.name in node.metrics)
    return {i for edges in layers if any(i in single for i, _ in edges) for i, _ in edges}
