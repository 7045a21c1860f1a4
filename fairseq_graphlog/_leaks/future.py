"""`future leak`: change an example from some position on. What came before may not feel it."""

from __future__ import annotations

import functools
from typing import Iterator

from .inputs import altered, real_spans, shortened
from .regions import Axes, Region, axes_of_size, axes_that_follow
from .study import CannotCheck, Study, Trial


def trials(study: Study) -> Iterator[Trial]:
    name, fills = study.claims.causal, study.claims.fills
    assert name is not None
    length = study.inputs[name].shape[1]
    spans = real_spans(study.inputs, name, fills)
    real = max(spans, key=len)  # a padded position may attend to anything
    if len(real) < 2:
        raise CannotCheck(f"`{name}` has only one position")
    row = spans.index(real)
    axes = _time_axes(study, name)
    # A leak within blocks, as of a strided pooling, shows only where the cut parts a block.
    middle = len(real) // 2
    for offset in dict.fromkeys((middle, min(middle + 1, len(real) - 1), len(real) - 1, 1)):
        cut = real[offset]
        later = altered(
            study.inputs[name], (slice(row, row + 1), slice(cut, None)), fills.get(name)
        )
        inputs = {**study.inputs, name: later}
        before = functools.partial(_positions, range(real.start, cut), length)
        region = Region(
            study.base.shapes, study.size, study.batch_axes, range(row, row + 1), axes, before
        )
        yield study.judge(inputs, study.run(inputs), region)


def _time_axes(study: Study, name: str) -> Axes:
    length = study.inputs[name].shape[1]
    shorter = shortened(study.inputs, name, length // 2 if length > 3 else length - 1)
    try:
        return axes_that_follow(study.base, study.run(shorter))
    except CannotCheck:
        sized = axes_of_size(study.base, length)
        taken = study.followed_axes or {}
        return {key: tuple({*axes} - {*taken.get(key, ())}) for key, axes in sized.items()}


def _positions(span: range, length: int, first: int, now: int) -> list[range]:
    """Each position of an axis that is n shorter than the input may rightly see n further."""
    return [range(span.start, span.stop - max(0, length - first))]
