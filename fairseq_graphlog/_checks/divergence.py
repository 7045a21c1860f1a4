"""The magnitudes around a NaN, which tell a run that diverged from a slip in one op."""

from __future__ import annotations

import math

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


def divergence(recording: Recording, index: int, in_backward: bool) -> str:
    """Say where values grew out of range before this op ran, or nothing if they did not."""
    last = len(recording.nodes) if in_backward else index
    clauses = [
        _weights(recording),
        _outputs(recording, last),
        _gradients(recording) if in_backward else "",
    ]
    return ", and ".join(filter(None, clauses))


def _weights(recording: Recording) -> str:
    matrices = [
        (node.metrics[WEIGHT_RMS.name], node.parameter)
        for node, readers in zip(recording.nodes, recording.consumers)
        if node.kind is Kind.PARAMETER and readers and len(node.shapes[0] or ()) > 1
        if math.isfinite(node.metrics.get(WEIGHT_RMS.name, math.nan))
    ]
    if 2 * sum(size > _HUGE_WEIGHTS for size, _ in matrices) <= len(matrices):
        return ""
    size, name = max(matrices)
    return f"the weights have grown to an RMS of up to {size:.3g} ({name})"


def _outputs(recording: Recording, last: int) -> str:
    """Look only at ops with weights, since a mask is large by design."""
    sizes = [
        (size, node.module)
        for index, node in enumerate(recording.nodes[:last])
        if _HUGE_OUTPUT < (size := node.metrics.get(OUTPUT_RMS.name, 0)) < math.inf
        if parameters_of(recording.nodes, index)
    ]
    return _growth("outputs", sizes)


def _gradients(recording: Recording) -> str:
    sizes = []
    for op in recording.backward_ops:
        if op.produced > Condition.FINITE:
            break
        if _HUGE_GRADIENT < op.rms < math.inf:
            sizes.append((op.rms, recording.nodes[op.node].module))
    return _growth("gradients", sizes)


def _growth(what: str, sizes: list[tuple[float, str | None]]) -> str:
    if not sizes:
        return ""
    first, peak = sizes[0], max(sizes, key=lambda each: each[0])
    start, end = (f"{size:.1e} in {module or 'the step'}" for size, module in (first, peak))
    return f"{what} reach {start}" if first is peak else f"{what} grow from {start} to {end}"
