"""`batch leak`: change the first example, then the others. Neither may feel it."""

from __future__ import annotations

from typing import Iterator

from .inputs import altered, is_mask, with_examples
from .passes import Inputs, ModelRaised, Pass
from .regions import Region, chunks, difference
from .study import CannotCheck, Study, Trial


def trials(study: Study) -> Iterator[Trial]:
    if study.size == 1:
        try:
            study = Study(study.runner, with_examples(study.inputs, 1, [0, 0]), study.claims)
        except ModelRaised:
            raise CannotCheck("the batch has one example, and the model refused two") from None
    first, rest = range(1), range(1, study.size)
    earlier = None
    for changed, kept in ((first, rest), (rest, first)):
        inputs = _changed(study, slice(changed.start, changed.stop))
        after = study.run(inputs)
        region = Region(study.base.shapes, study.size, study.batch_axes, kept)
        trial = study.judge(inputs, after, region)
        for name in _merged(study):
            trial.moved.pop(name, None)
            if earlier is not None and name in earlier.results and name in after.results:
                trial.moved.update(_moved_both_times(name, study.base, earlier, after))
        earlier = after if _merged(study) else None
        yield trial


def _changed(study: Study, rows: slice) -> Inputs:
    """Masks and lengths stay, so that the batch stays as valid and keeps its shapes."""
    inputs = dict(study.inputs)
    for name, tensor in study.inputs.items():
        # Unless the model took a larger batch, an equal first axis may be chance.
        is_batched = tensor.shape[:1] == (study.size,) and study.followed_axes is not None
        is_data = is_batched and tensor.dim() > 1 and not is_mask(tensor)
        if is_data or name == study.leader:
            inputs[name] = altered(tensor, (rows,), study.claims.fills.get(name))
    return inputs


def _merged(study: Study) -> list[str]:
    """Name the results whose examples lie along one axis with something else, as tokens do."""
    return [
        name
        for name, result in study.base.results.items()
        if len(axes := study.batch_axes.get(name, ())) == 1 and result.shape[axes[0]] != study.size
    ]


def _moved_both_times(name: str, *passes: Pass) -> dict[str, float]:
    """An element that follows both changes mixes examples, wherever it lies."""
    results = [each.results[name] for each in passes]
    if len({each.shape for each in results}) > 1:
        return {}
    largest = 0.0
    for parts in zip(*map(chunks, results)):
        base, one, other = (each.nan_to_num() for each in parts)
        nearer = one.where((one - base).abs() < (other - base).abs(), other)
        largest = max(largest, difference(base, nearer))
    return {name: largest}
