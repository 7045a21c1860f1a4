"""Compares a pass on a changed batch with the baseline, in a region of tensors of any layout."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Callable, Iterator, Mapping, NamedTuple, Sequence, Tuple

from torch import Tensor

from ..numerics import TF32, max_difference, precision_of
from ..sandbox import CannotCheck, Inputs, Key, ModelRaised, Pass, Runner
from .inputs import BatchSpec, with_examples

# With more padding, the sound ones of 67 stock fairseq runs changed by under 1e-6 of their largest
# output, and by 1e-3 in float16.
_MIN_TOLERANCE = 1e-4
_ROUNDING_ERRORS = 10  # that add up when other shapes make the kernels sum in another order
_NOISE_MARGIN = 3  # times the noise between two passes, since one pair may show little of it
_MAX_TOLERANCE = 0.2  # beyond this, passing would say nothing: a lost causal mask may give 0.04

Axes = Mapping[Key, Tuple[int, ...]]
# Takes a time axis's size in the original pass and in this one. Returns where the positions may be.
Positions = Callable[[int, int], Sequence[range]]


class Trial(NamedTuple):
    """A changed batch, and how much each output changed in the region that should not."""

    baseline: Baseline
    inputs: Inputs
    region: Region
    changes: dict[str, float]  # of the outputs in which the region was found, the main one first
    tolerance: float
    has_effect: bool  # some output changed, inside the region or not

    @property
    def leaking(self) -> list[str]:
        return [name for name, change in self.changes.items() if change > self.tolerance]

    @property
    def reaches_main_output(self) -> bool:
        return next(iter(self.changes), None) in self.leaking


class Baseline:
    """Runs the unchanged batch, and finds its batch axes and the noise in its outputs."""

    def __init__(self, runner: Runner, inputs: Inputs, spec: BatchSpec) -> None:
        self.runner, self.inputs, self.spec = runner, inputs, spec
        for _ in range(2):  # a first call may make weights or fill a cache, so try once more
            self.original = runner.run(inputs)
            self._repeat_noise = self._differences(runner.run(inputs))
            if not any(self._repeat_noise.values()):
                break

    @functools.cached_property
    def main_input(self) -> str:
        """The input whose first axis is taken for the batch axis."""
        if (name := self.spec.main_input(self.inputs)) is None:
            raise CannotCheck("the batch holds no tensor with an axis of examples")
        return name

    @property
    def batch_size(self) -> int:
        return len(self.inputs[self.main_input])

    @functools.cached_property
    def measured_batch_axes(self) -> Axes | None:
        """The axes that grow with one more example, or None if the model refuses that."""
        size = self.batch_size
        try:
            larger = self.run(with_examples(self.inputs, size, [*range(size), size - 1]))
        except CannotCheck:
            return None
        return resized_axes(self.original, larger)

    @functools.cached_property
    def batch_axes(self) -> Axes:
        return self.measured_batch_axes or axes_of_size(self.original, self.batch_size)

    def run(self, inputs: Inputs, reseed: bool = False) -> Pass:
        """Run a changed batch. Raises `CannotCheck` if the model refuses it."""
        try:
            return self.runner.run(inputs, reseed=reseed)
        except ModelRaised as error:
            reason = f"on a changed batch the model raised {error.for_graph()}"
        raise CannotCheck(reason)  # outside the handler, whose traceback holds the pass's tensors

    def region(self, examples: range) -> Region:
        """Return all positions of these examples."""
        return Region(self.original.shapes, self.batch_size, self.batch_axes, examples=examples)

    def compare(self, inputs: Inputs, after: Pass, region: Region) -> Trial:
        """Measure how much each output changed in the region, and how much of that may be noise."""
        same_shapes = list(after.shapes.items()) == list(self.original.shapes.items())
        noise = self._repeat_noise if same_shapes else self._seed_noise
        rounding = max(_MIN_TOLERANCE, self._rounding * (1 if same_shapes else _ROUNDING_ERRORS))
        changes, tolerance, is_noisy = {}, rounding, False
        for name, before in self.original.outputs.items():
            now = region.views(name, after.outputs[name]) if name in after.outputs else []
            change = least_difference(region.views(name, before), now)
            margin = _NOISE_MARGIN * noise[name]
            if change is not None and change > rounding and margin > _MAX_TOLERANCE:
                is_noisy = True
            elif change is not None:
                changes[name] = change
                tolerance = max(tolerance, margin) if change > rounding else tolerance
        has_effect = any(self._differences(after).values())
        trial = Trial(
            self, inputs, region, changes=changes, tolerance=tolerance, has_effect=has_effect
        )
        if is_noisy and not trial.leaking:
            cause = "from call to call" if same_shapes else "with the random numbers that it draws"
            raise CannotCheck(f"even in eval mode the model's result varies {cause}")
        return trial

    @functools.cached_property
    def _seed_noise(self) -> dict[str, float]:
        """How much each output changes with other random numbers, which other shapes draw."""
        if not self.original.is_random:
            return self._repeat_noise
        noise = self._differences(self.run(self.inputs, reseed=True))
        return {name: max(size, self._repeat_noise[name]) for name, size in noise.items()}

    @functools.cached_property
    def _rounding(self) -> float:
        nodes = self.original.recording.nodes
        # On a GPU, a custom kernel may use TensorFloat-32 whatever torch's settings say.
        is_on_gpu = any(node.device.startswith("cuda") for node in nodes)
        return max(precision_of(nodes).rounding, TF32.rounding if is_on_gpu else 0)

    def _differences(self, after: Pass) -> dict[str, float]:
        outputs = self.original.outputs.items()  # a missing one is compared with another shape
        return {name: max_difference(x, after.outputs.get(name, x[None])) for name, x in outputs}


@dataclass(frozen=True)
class Region:
    """The examples and positions that must stay the same when the batch is changed."""

    shapes: Mapping[Key, tuple[int, ...]]  # in the original pass
    batch_size: int
    batch_axes: Axes
    examples: range
    time_axes: Axes = field(default_factory=dict)
    positions: Positions | None = None
    # Only padding was added, so a tensor whose examples cannot be told apart is compared whole.
    covers_all: bool = False

    def views(self, key: Key, tensor: Tensor) -> list[Tensor]:
        """Return the region under each possible layout, or nothing if it cannot be found."""
        shape = self.shapes.get(key)
        batch, time = self.batch_axes.get(key, ()), self.time_axes.get(key, ())
        is_found = time if self.positions is not None else batch
        if shape is None or len(shape) != tensor.dim() or not (is_found or self.covers_all):
            return []
        views = [tensor]
        for axis in sorted({*batch, *time}, reverse=True):
            is_ambiguous = axis in time and shape[axis] == self.batch_size  # time or batch?
            narrow = self._examples if axis in batch and not is_ambiguous else self._positions
            views = [x for view in views for x in narrow(view, axis, shape[axis], axis in time)]
        return [view for view in views if view.numel()]

    def _examples(self, view: Tensor, axis: int, old_size: int, is_time: bool) -> Iterator[Tensor]:
        size, rows = self.batch_size, self.examples
        if old_size == size == view.shape[axis]:
            yield view.narrow(axis, rows.start, len(rows))
        elif old_size and not old_size % size and not view.shape[axis] % size:
            # The batch axis is merged with another, and may be the outer or the inner one.
            for sizes, here, other in (((size, -1), axis, axis + 1), ((-1, size), axis + 1, axis)):
                part = view.unflatten(axis, sizes).narrow(here, rows.start, len(rows))  # type: ignore[no-untyped-call]
                yield from self._positions(part, other, old_size // size, is_time)
        elif self.covers_all and not is_time:
            yield view

    def _positions(self, view: Tensor, axis: int, old_size: int, is_time: bool) -> Iterator[Tensor]:
        if not is_time or self.positions is None:
            yield view
            return
        for span in self.positions(old_size, view.shape[axis]):
            if span and span.start >= 0 and span.stop <= view.shape[axis]:
                yield view.narrow(axis, span.start, len(span))


def resized_axes(base: Pass, resized: Pass) -> Axes:
    """Return each tensor's axes that changed size with the input: its batch or its time axes."""
    return {
        key: tuple(axis for axis, size in enumerate(shape) if size != other[axis])
        for key, shape in base.shapes.items()
        if len(other := resized.shapes.get(key, ())) == len(shape)
    }


def axes_of_size(base: Pass, size: int) -> Axes:
    """Return the axes of this size, in each op's results and the main output, as a guess."""
    return {
        key: tuple(axis for axis, each in enumerate(shape) if each == size)
        for key, shape in base.shapes.items()
        if key not in list(base.outputs)[1:]
    }


def least_difference(ones: Sequence[Tensor], others: Sequence[Tensor]) -> float | None:
    """Compare a region in two passes, under the layout in which it differs least."""
    if not ones or [each.shape for each in ones] != [each.shape for each in others]:
        return None
    return min(map(max_difference, ones, others))
