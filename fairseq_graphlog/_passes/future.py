"""`future leak`: change an example from some position on. Earlier ones must stay the same."""

from __future__ import annotations

import functools
from typing import Iterator

from .baseline import Baseline, CannotCheck, Trial
from .inputs import perturbed, truncated, unpadded_spans
from .regions import Axes, Region, axes_of_size, resized_axes


def trials(base: Baseline) -> Iterator[Trial]:
    name, pad_values, shapes = base.spec.causal, base.spec.pad_values, base.original.shapes
    assert name is not None
    sequence = base.inputs[name]
    spans = unpadded_spans(base.inputs, name, pad_values)
    span = max(spans, key=len)  # a padded position may attend to anything
    if len(span) < 2:
        raise CannotCheck(f"`{name}` has only one position")
    row, axes = spans.index(span), _time_axes(base, name)
    # A leak within blocks, as of a strided pooling, shows only if the cut falls inside a block.
    middle, last = len(span) // 2, len(span) - 1
    for offset in dict.fromkeys((middle, min(middle + 1, last), last, 1)):
        later = (slice(row, row + 1), slice(span[offset], None))
        inputs = {**base.inputs, name: perturbed(sequence, later, pad_values.get(name))}
        earlier = functools.partial(_positions, span[:offset], sequence.shape[1])
        region = Region(
            shapes, base.batch_size, base.batch_axes, range(row, row + 1), axes, earlier
        )
        yield base.compare(inputs, base.run(inputs), region)


def _time_axes(base: Baseline, name: str) -> Axes:
    """Find the axes that shrink with the input. If the model refuses that, guess by their size."""
    length = base.inputs[name].shape[1]
    shorter = truncated(base.inputs, name, length // 2 if length > 3 else length - 1)
    try:
        return resized_axes(base.original, base.run(shorter))
    except CannotCheck:
        sized, batch = axes_of_size(base.original, length), base.measured_batch_axes or {}
        return {key: tuple({*axes} - {*batch.get(key, ())}) for key, axes in sized.items()}


def _positions(span: range, length: int, old_size: int, new_size: int) -> list[range]:
    """Map `span` to an axis. If that is n shorter than the input, each position may see n ahead."""
    return [range(span.start, span.stop - max(0, length - old_size))]
