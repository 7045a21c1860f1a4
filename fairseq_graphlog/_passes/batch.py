"""`batch leak`: change the first example, then all the others. The rest must stay the same."""

from __future__ import annotations

from typing import Iterator

from .baseline import Baseline, CannotCheck, Trial
from .inputs import is_mask, perturbed, with_examples
from .passes import Inputs, ModelRaised, Pass
from .regions import Region, chunks, difference


def trials(base: Baseline) -> Iterator[Trial]:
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
        trial = base.compare(inputs, after, Region(base.original.shapes, size, axes, kept))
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
        largest = max(largest, difference(original, nearer))
    return {name: largest}
