"""The magnitudes around a NaN, which tell a run that diverged from a slip in one op."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._data.graph import Kind
from .._data.metrics import OUTPUT_MAX, OUTPUT_RMS, WEIGHT_RMS
from .._data.recording import Condition, Recording
from .._data.walk import parameters_of

# Each is far above all that healthy models show. Layers of t5-small give an RMS of 522.
_HUGE_OUTPUT = 1e4
_HUGE_GRADIENT = 1e8
_HUGE_WEIGHTS = 3.0  # for most matrices at once; they start at 0.01 to 1


def input_size(recording: Recording, index: int) -> float | None:
    """Return the largest finite magnitude that went into an op."""
    sources = (recording.nodes[source] for source, _ in recording.nodes[index].inputs)
    sizes = (node.metrics.get(OUTPUT_MAX.name) for node in sources)
    return max((size for size in sizes if size is not None and math.isfinite(size)), default=None)


class Growth(NamedTuple):
    """Values that are out of range, and the node at which they first are."""

    node: int
    text: str


def divergence(recording: Recording, before: int | None = None) -> Growth | None:
    """Say where values grew out of range: before this op ran, or in the whole step."""
    parts = [_weights(recording), _outputs(recording, before)]
    found = list(filter(None, parts if before is not None else [*parts, _gradients(recording)]))
    return Growth(found[-1].node, ", and ".join(each.text for each in found)) if found else None


def _weights(recording: Recording) -> Growth | None:
    matrices = [
        (node.metrics[WEIGHT_RMS.name], readers[0], node.parameter)
        for node, readers in zip(recording.nodes, recording.readers)
        if node.kind is Kind.PARAMETER and readers and len(node.shapes[0] or ()) > 1
        if math.isfinite(node.metrics.get(WEIGHT_RMS.name, math.nan))
    ]
    if 2 * sum(size > _HUGE_WEIGHTS for size, _, _ in matrices) <= len(matrices):
        return None
    size, reader, name = max(matrices)
    return Growth(reader, f"the weights have grown to an RMS of up to {size:.3g} ({name})")


def _outputs(recording: Recording, last: int | None) -> Growth | None:
    """Look only at ops with weights, since a mask is large by design."""
    sizes = [
        (size, index)
        for index, node in enumerate(recording.nodes[:last])
        if _HUGE_OUTPUT < (size := node.metrics.get(OUTPUT_RMS.name, 0)) < math.inf
        if parameters_of(recording.nodes, index)
    ]
    return _growth(recording, "outputs", sizes)


def _gradients(recording: Recording) -> Growth | None:
    sizes = []
    for op in recording.backward_ops:
        if op.produced > Condition.FINITE:
            break
        if _HUGE_GRADIENT < op.rms < math.inf:
            sizes.append((op.rms, op.node))
    return _growth(recording, "gradients", sizes)


def _growth(recording: Recording, what: str, sizes: list[tuple[float, int]]) -> Growth | None:
    if not sizes:
        return None
    first, peak = sizes[0], max(sizes)
    start, end = (f"{n:.1e} in {recording.nodes[i].module or 'the step'}" for n, i in (first, peak))
    text = f"{what} reach {start}" if first == peak else f"{what} grow from {start} to {end}"
    return Growth(first[1], text)
