"""Tells a run that diverged from a bug in one op, by the size of the values before a NaN."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._data.graph import Kind
from .._data.metrics import OUTPUT_RMS, WEIGHT_RMS
from .._data.recording import Condition, Recording
from .._data.walk import parameters_of
from .dataflow import rank_of

# Each RMS is far above any that healthy models show. Layers of t5-small output 522.
_HUGE_OUTPUT = 1e4
_HUGE_GRADIENT = 1e8
_HUGE_WEIGHTS = 3.0  # for most matrices at once; they start at 0.01 to 1


class Growth(NamedTuple):
    """The node at which values first become huge, and a description for the message."""

    node: int
    text: str


def find_divergence(recording: Recording, before: int | None = None) -> Growth | None:
    """Say where values became huge: before the op `before` ran, or else in the whole step."""
    gradients = _huge_gradients(recording) if before is None else None
    parts = _huge_weights(recording), _huge_outputs(recording, before), gradients
    found = [each for each in parts if each]
    return Growth(found[-1].node, ", and ".join(each.text for each in found)) if found else None


def _huge_weights(recording: Recording) -> Growth | None:
    matrices = [
        (node.metrics[WEIGHT_RMS.name], readers[0], node.parameter)
        for node, readers in zip(recording.nodes, recording.readers)
        if node.kind is Kind.PARAMETER and readers and rank_of(node) > 1
        if math.isfinite(node.metrics.get(WEIGHT_RMS.name, math.nan))
    ]
    if 2 * sum(size > _HUGE_WEIGHTS for size, _, _ in matrices) <= len(matrices):
        return None
    size, reader, name = max(matrices)
    return Growth(reader, f"the weights have grown to an RMS of up to {size:.3g} ({name})")


def _huge_outputs(recording: Recording, before: int | None) -> Growth | None:
    sizes = [
        (size, index)
        for index, node in enumerate(recording.nodes[:before])
        if _HUGE_OUTPUT < (size := node.metrics.get(OUTPUT_RMS.name, 0)) < math.inf
        if parameters_of(recording.nodes, index)  # other ops may hold a mask, huge by design
    ]
    return _describe(recording, "outputs", sizes)


def _huge_gradients(recording: Recording) -> Growth | None:
    sizes = []
    for op in recording.backward_ops:
        if op.produced > Condition.FINITE:
            break
        if _HUGE_GRADIENT < op.rms < math.inf:
            sizes.append((op.rms, op.node))
    return _describe(recording, "gradients", sizes)


def _describe(recording: Recording, what: str, sizes: list[tuple[float, int]]) -> Growth | None:
    if not sizes:
        return None
    first, peak = sizes[0], max(sizes)
    start, end = (f"{n:.1e} in {recording.nodes[i].module or 'the step'}" for n, i in (first, peak))
    text = f"{what} reach {start}" if first == peak else f"{what} grow from {start} to {end}"
    return Growth(first[1], text)
