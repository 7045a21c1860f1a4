"""The trials for each kind of leak: how the batch is changed, and what must stay the same."""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import replace
from typing import Callable, Iterator

import torch
from torch import Tensor

from ..._data.families import MOVES
from ..._data.walk import upstream_of
from ..numerics import LARGE_FILL, chunks, max_difference
from ..sandbox import CannotCheck, Inputs, ModelRaised, Pass
from .baseline import (
    Axes,
    Baseline,
    Trial,
    axes_of_size,
    resized_axes,
)
from .inputs import (
    aligned_with,
    are_lengths,
    end_runs,
    is_mask,
    padding_mask,
    perturbed,
    truncated,
    unpadded_spans,
    with_examples,
)

_SAME_LOSS = 1e-6  # far below the tolerance, since a mean hides most of a leak


def batch_trials(base: Baseline) -> Iterator[Trial]:
    """Change the first example, then all the others. The rest must stay the same."""
    if base.batch_size == 1:
        try:
            base = Baseline(base.runner, with_examples(base.inputs, 1, [0, 0]), base.spec)
        except ModelRaised:
            raise CannotCheck("the batch has one example, and the model refused two") from None
    size, axes = base.batch_size, base.batch_axes
    # In these outputs the batch axis is merged with another, so no slice of it is one example.
    flattened = [
        name
        for name, output in base.original.outputs.items()
        if len(axes.get(name, ())) == 1 and output.shape[axes[name][0]] != size
    ]
    earlier = None
    for changed, kept in ((slice(0, 1), range(1, size)), (slice(1, size), range(1))):
        inputs = _with_rows_changed(base, changed)
        after = base.run(inputs)
        trial = base.compare(inputs, after, base.region(kept))
        for name in flattened:
            trial.changes.pop(name, None)
            if earlier is not None and name in earlier.outputs and name in after.outputs:
                trial.changes.update(_change_in_both(name, base.original, earlier, after))
        earlier = after if flattened else None
        yield trial


def _with_rows_changed(base: Baseline, rows: slice) -> Inputs:
    """Change the data of these examples. Masks and lengths stay, so the batch remains valid."""
    inputs = dict(base.inputs)
    for name, tensor in base.inputs.items():
        # Unless the model took a larger batch, an equal first axis may be chance.
        is_batched = tensor.shape[:1] == (base.batch_size,) and base.measured_batch_axes is not None
        if name == base.main_input or (is_batched and tensor.dim() > 1 and not is_mask(tensor)):
            inputs[name] = perturbed(tensor, (rows,), base.spec.pad_values.get(name))
    return inputs


def _change_in_both(name: str, *passes: Pass) -> dict[str, float]:
    """Measure the elements that changed in both trials: wherever they are, they mix examples."""
    outputs = [each.outputs[name] for each in passes]
    if len({each.shape for each in outputs}) > 1:
        return {}
    largest = 0.0
    for parts in zip(*map(chunks, outputs)):
        original, one, other = (each.nan_to_num() for each in parts)
        nearer = one.where((one - original).abs() < (other - original).abs(), other)
        largest = max(largest, max_difference(original, nearer))
    return {name: largest}


def future_trials(base: Baseline) -> Iterator[Trial]:
    """Change an example from some position on. Its earlier positions must stay the same."""
    name, pad_values = base.spec.causal, base.spec.pad_values
    assert name is not None
    sequence = base.inputs[name]
    spans = unpadded_spans(base.inputs, name, pad_values)
    length = sequence.shape[1]
    if (scored := base.spec.scored) is not None:  # a prompt may be meant to look ahead
        spans = list(map(_longest_scored, spans, scored.tolist()))
        # Scores that lack the last position must not see it. A loss for each token does.
        length -= next(iter(base.original.outputs.values())).dim() > 2
    span = max(spans, key=len)  # a padded position may attend to anything
    if len(span) < 2:
        raise CannotCheck(f"`{name}` has only one position")
    row, axes = spans.index(span), _time_axes(base, name)
    # A leak within blocks, as of a strided pooling, shows only if the cut falls inside a block.
    middle, last = len(span) // 2, len(span) - 1
    for offset in dict.fromkeys((middle, min(middle + 1, last), last, 1)):
        later = (slice(row, row + 1), slice(span[offset], None))
        inputs = {**base.inputs, name: perturbed(sequence, later, pad_values.get(name))}
        earlier = functools.partial(_earlier_positions, span[:offset], length)
        region = replace(base.region(range(row, row + 1)), time_axes=axes, positions=earlier)
        yield base.compare(inputs, base.run(inputs), region)


def _longest_scored(span: range, is_scored: list[bool]) -> range:
    """Return the longest part of `span` in which each position's target is the next."""
    starts = [span.start, *(i + 1 for i in span[:-1] if not is_scored[i])]
    return max(map(range, starts, [*starts[1:], span.stop]), key=len)


def _time_axes(base: Baseline, name: str) -> Axes:
    """Find the axes that shrink with the input. If the model refuses that, guess by their size."""
    length = base.inputs[name].shape[1]
    shorter = truncated(base.inputs, name, length // 2 if length > 3 else length - 1)
    try:
        return resized_axes(base.original, base.run(shorter))
    except CannotCheck:
        sized, batch = axes_of_size(base.original, length), base.measured_batch_axes or {}
        return {key: tuple({*axes} - {*batch.get(key, ())}) for key, axes in sized.items()}


def _earlier_positions(span: range, length: int, old_size: int, new_size: int) -> list[range]:
    """Map `span` to an axis. If that is n shorter than the input, each position may see n ahead."""
    return [range(span.start, span.stop - max(0, length - old_size))]


def padding_trials(base: Baseline) -> Iterator[Trial]:
    """Pad each group of inputs of one length and side. Real positions must stay the same."""
    groups: dict[tuple[int, bool], list[str]] = {}
    for name in base.spec.pad_values:
        groups.setdefault((base.inputs[name].shape[1], _pads_left(base, name)), []).append(name)
    problems = []
    for (_, left), names in groups.items():
        try:
            yield _trial_within_max_length(base, names, left)
        except CannotCheck as problem:  # another input may still show a leak
            problems.append(f"for `{names[0]}`, {problem}" if len(groups) > 1 else str(problem))
    if problems:
        rest = "; the other inputs passed" if len(problems) < len(groups) else ""
        raise CannotCheck("; ".join(problems) + rest)


def _trial_within_max_length(base: Baseline, names: list[str], left: bool) -> Trial:
    """Pad these inputs. If that fails, cut them first: they may have the maximum length."""
    length = base.inputs[names[0]].shape[1]
    try:
        return _trial(base, names, left)
    except CannotCheck:
        if length > _added(length) + 1:
            shorter = truncated(base.inputs, names[0], length - _added(length))
            with contextlib.suppress(CannotCheck, ModelRaised):
                return _trial(Baseline(base.runner, shorter, base.spec), names, left)
        raise


def _trial(base: Baseline, names: list[str], left: bool) -> Trial:
    length, size = base.inputs[names[0]].shape[1], base.batch_size
    inputs, corrupted, after = _run_first_accepted(base, names, left)
    # The example with the least padding is the most sensitive to more.
    spans = unpadded_spans(base.inputs, names[0], base.spec.pad_values)
    row = max((i for i in range(size) if i != corrupted), key=lambda i: len(spans[i]))
    shapes, axes = base.original.shapes, base.batch_axes
    region = replace(
        base.region(range(row, row + 1)),
        time_axes=resized_axes(base.original, after),
        positions=functools.partial(_real_positions, spans[row], length, left, math.floor),
        covers_all=True,
    )
    trial = base.compare(inputs, after, region)
    changes = trial.changes
    # A statistic of the whole batch may count padding, unless the model returns nothing else.
    has_rows = any(axes.get(name) for name in base.original.outputs)
    if has_rows or corrupted is not None:
        changes = {name: change for name, change in changes.items() if axes.get(name)}
    if corrupted is not None:  # it must be possible to tell that example from the others
        changes = {k: v for k, v in changes.items() if all(shapes[k][a] == size for a in axes[k])}
    elif changes and not region.time_axes.get(next(iter(changes))):  # it may be a state
        changes = {**changes, **{k: v for k, v in trial.changes.items() if v <= _SAME_LOSS}}
    # A subsampled frame that is partly padding proves no leak, but may be where one begins.
    wider = functools.partial(_real_positions, spans[row], length, left, math.ceil)
    region = replace(region, positions=wider)
    trial = trial._replace(changes=changes, has_effect=True, region=region)
    if trial.reaches_main_output and _is_state(trial):
        first, *others = changes.items()
        return trial._replace(changes=dict([*others, first]))
    return trial


def _is_state(trial: Trial) -> bool:
    """Tell whether the first output is a part of what a correct output is computed from."""
    original = trial.baseline.original
    nodes = original.recording.nodes

    def origin(name: str) -> int:
        index = original.edges[name][0]
        while nodes[index].op in MOVES and nodes[index].inputs:
            index = nodes[index].inputs[0][0]
        return index

    if original.recording.cut_short_at is not None:
        return False
    correct = [origin(name) for name in trial.changes if name not in trial.leaking]
    sources = (source for index in correct for source, _ in nodes[index].inputs)
    return origin(trial.leaking[0]) in upstream_of(nodes, sources)


def _run_first_accepted(
    base: Baseline, names: list[str], left: bool
) -> tuple[Inputs, int | None, Pass]:
    problems = []
    for inputs, corrupted in _padded_batches(base, names, left):
        try:
            return inputs, corrupted, base.run(inputs)
        except CannotCheck as problem:
            problems.append(str(problem))
    raise CannotCheck(problems[0])


def _padded_batches(
    base: Baseline, names: list[str], left: bool
) -> Iterator[tuple[Inputs, int | None]]:
    """Yield the padded batch, then fallbacks. With each comes the row that it corrupts, if any."""
    sequence, pad_values = base.inputs[names[0]], base.spec.pad_values
    inputs = {**base.inputs, **{x: _padded(base.inputs[x], pad_values[x], left) for x in names}}
    yield dict(inputs), None
    others = {k: x for k, x in aligned_with(base.inputs, names[0]).items() if k not in names}
    is_padding = padding_mask(sequence, pad_values[names[0]])
    for key, tensor in others.items():
        inputs[key] = _padded(tensor, _pad_value_at(tensor, is_padding), left)
    if others:
        yield dict(inputs), None
    # A model that makes its mask from the lengths needs one example that fills the whole width.
    lengths = {key: x for key, x in inputs.items() if are_lengths(x, sequence)}
    if lengths and base.batch_size > 1:
        row = int(next(iter(lengths.values())).argmax())
        for key, tensor in lengths.items():
            inputs[key] = tensor.clone()
            inputs[key][row] += _added(sequence.shape[1])
        yield inputs, row


def _pad_value_at(tensor: Tensor, is_padding: Tensor) -> float:
    """Guess a tensor's pad value from what it holds where another input is padded."""
    if is_padding.any():
        return tensor[is_padding.to(tensor.device)].flatten()[0].item()
    if is_mask(tensor) and not tensor.any():
        return -LARGE_FILL if tensor.is_floating_point() else 1
    return 0


def _added(length: int) -> int:
    """Return how much to pad: a multiple of the usual strides, and enough for an audio frame."""
    return 4 * max(1, length // 32)


def _padded(tensor: Tensor, value: float, left: bool) -> Tensor:
    more = tensor.new_full((len(tensor), _added(tensor.shape[1]), *tensor.shape[2:]), value)
    return torch.cat([more, tensor] if left else [tensor, more], 1)


def _pads_left(base: Baseline, name: str) -> bool:
    """Tell on which side an input is padded. One pad value in every row is a start or end token."""
    if name in base.spec.pads_left:
        return base.spec.pads_left[name]
    pad_values = base.spec.pad_values
    first = next(key for key in aligned_with(base.inputs, name) if key in pad_values)
    for key in (name, first):
        leading, trailing = end_runs(padding_mask(base.inputs[key], pad_values[key]))
        if trailing.max() > min(1, int(trailing.min())):
            return False
    return bool(leading.max() > min(1, int(leading.min()))) or name in base.spec.left_padded


def _real_positions(
    span: range, length: int, left: bool, rounded: Callable[[float], int], old: int, new: int
) -> list[range]:
    """Map `span` to an axis that padding took from size `old` to `new`, and may be subsampled."""
    start, stop = math.ceil(span.start * old / length), rounded(span.stop * old / length)
    if not left:
        return [range(start, stop)]
    # Some models move the padding to the right first.
    return [range(start + new - old, stop + new - old), range(stop - start)]
