"""`padding leak`: add padding. The real positions may not feel it."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import replace
from typing import Callable, Iterator, Mapping

import torch
from torch import Tensor

from .inputs import are_lengths, beside, end_runs, filled, is_mask, real_spans, shortened
from .passes import Inputs, ModelRaised, Pass
from .recurrence import final_states
from .regions import Region, axes_that_follow
from .study import CannotCheck, Study, Trial


def trials(study: Study) -> Iterator[Trial]:
    groups: dict[tuple[int, bool], dict[str, float]] = {}
    for name, fill in study.claims.fills.items():
        length = study.inputs[name].shape[1]
        groups.setdefault((length, _pads_left(study, name)), {})[name] = fill
    problems = []
    for (_, left), fills in groups.items():
        try:
            yield _trial_that_fits(study, fills, left)
        except CannotCheck as problem:  # another input may still show a leak
            which = f"for `{next(iter(fills))}`, " * (len(groups) > 1)
            problems.append(f"{which}{problem}")
    if problems:
        rest = ["the other inputs passed"] * (len(problems) < len(groups))
        raise CannotCheck("; ".join([*problems, *rest]))


def _trial_that_fits(study: Study, fills: Mapping[str, float], left: bool) -> Trial:
    """The batch may be as long as the model allows already."""
    name = next(iter(fills))
    length = study.inputs[name].shape[1]
    try:
        return _trial(study, fills, left)
    except CannotCheck:
        if length > _added(length) + 1:
            shorter = shortened(study.inputs, name, length - _added(length))
            with contextlib.suppress(CannotCheck, ModelRaised):
                return _trial(Study(study.runner, shorter, study.claims), fills, left)
        raise


def _trial(study: Study, fills: Mapping[str, float], left: bool) -> Trial:
    name = next(iter(fills))
    length = study.inputs[name].shape[1]
    inputs, spoilt, after = _first_accepted(study, fills, left)
    # The example with the least padding feels more of it the most.
    spans = real_spans(study.inputs, name, study.claims.fills)
    row = max((i for i in range(study.size) if i != spoilt), key=lambda i: len(spans[i]))
    shapes, axes = study.base.shapes, study.batch_axes
    region = Region(
        shapes,
        study.size,
        axes,
        range(row, row + 1),
        axes_that_follow(study.base, after),
        functools.partial(_positions, spans[row], length, left, math.floor),
        covers_all=True,
    )
    trial = study.judge(inputs, after, region)
    states = final_states(trial, after, _added(length) / length)
    judged = {key: size for key, size in trial.moved.items() if key not in states}
    # A statistic of the whole batch may count padding, unless it is all that there is.
    moved = {key: size for key, size in judged.items() if axes.get(key)}
    if spoilt is None and not any(axes.get(x) for x in study.base.results if x not in states):
        moved = judged
    elif spoilt is not None:  # only where the spoilt example can be told from the others
        moved = {k: v for k, v in moved.items() if all(shapes[k][a] == study.size for a in axes[k])}
    # A subsampled frame that is partly padding proves no leak, but may be where one begins.
    wider = functools.partial(_positions, spans[row], length, left, math.ceil)
    region = replace(region, positions=wider)
    return trial._replace(moved=moved, has_effect=True, region=region, states=states)


def _first_accepted(
    study: Study, fills: Mapping[str, float], left: bool
) -> tuple[Inputs, int | None, Pass]:
    problems = []
    for inputs, spoilt in _padded_batches(study, fills, left):
        try:
            return inputs, spoilt, study.run(inputs)
        except CannotCheck as problem:
            problems.append(str(problem))
    raise CannotCheck(problems[0])


def _padded_batches(
    study: Study, fills: Mapping[str, float], left: bool
) -> Iterator[tuple[Inputs, int | None]]:
    """Yield what was asked for, then mends for a model that refuses it, with the row they spoil."""
    name = next(iter(fills))
    inputs = dict(study.inputs)
    inputs.update({key: _lengthened(inputs[key], fill, left) for key, fill in fills.items()})
    yield dict(inputs), None
    others = {key: x for key, x in beside(study.inputs, name).items() if key not in fills}
    is_padding = filled(study.inputs[name], fills[name])
    for key, tensor in others.items():
        inputs[key] = _lengthened(tensor, _fill_of(tensor, is_padding), left)
    if others:
        yield dict(inputs), None
    # A model that makes its mask from the lengths needs an example without padding.
    lengths = {key: x for key, x in inputs.items() if are_lengths(x, study.inputs[name])}
    if lengths and study.size > 1:
        row = int(next(iter(lengths.values())).argmax())
        for key, tensor in lengths.items():
            inputs[key] = tensor.clone()
            inputs[key][row] += _added(study.inputs[name].shape[1])
        yield inputs, row


def _fill_of(tensor: Tensor, is_padding: Tensor) -> float:
    """Guess what an input that goes with the padded one holds where that is padding."""
    if is_padding.any():
        return tensor[is_padding.to(tensor.device)].flatten()[0].item()
    if is_mask(tensor) and not tensor.any():
        return -1e4 if tensor.is_floating_point() else 1
    return 0


def _added(length: int) -> int:
    """A multiple of the usual strides, and enough to make a new frame of a waveform."""
    return 4 * max(1, length // 32)


def _lengthened(tensor: Tensor, fill: float, left: bool) -> Tensor:
    more = tensor.new_full((len(tensor), _added(tensor.shape[1]), *tensor.shape[2:]), fill)
    return torch.cat([more, tensor] if left else [tensor, more], 1)


def _pads_left(study: Study, name: str) -> bool:
    """Go by the padding that the batch has. One fill in each row is a start or an end token."""
    fills = study.claims.fills
    leader = next(key for key in beside(study.inputs, name) if key in fills)
    for key in (name, leader):
        leading, trailing = end_runs(filled(study.inputs[key], fills[key]))
        if trailing.max() > min(1, int(trailing.min())):
            return False
    return bool(leading.max() > min(1, int(leading.min()))) or name in study.claims.pads_left


def _positions(
    span: range, length: int, left: bool, rounded: Callable[[float], int], first: int, now: int
) -> list[range]:
    start, stop = math.ceil(span.start * first / length), rounded(span.stop * first / length)
    if not left:
        return [range(start, stop)]
    # Some models move the padding to the right first.
    return [range(start + now - first, stop + now - first), range(stop - start)]
