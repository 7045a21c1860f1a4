"""The pass on the unchanged batch, with which each pass on a changed batch is compared."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from .inputs import is_mask, with_examples
from .passes import Inputs, ModelRaised, Pass, Runner
from .regions import Axes, Region, axes_of_size, difference, least_difference, resized_axes
from .spec import BatchSpec

_MIN_TOLERANCE = 1e-4
_MAX_TOLERANCE = 0.2
_ROUNDING_ERRORS = 10  # that add up when other shapes make the kernels sum in another order
_NOISE_MARGIN = 3


class CannotCheck(Exception):
    """A kind of leak cannot be looked for. The message says why."""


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
        tensors = {name: x for name, x in self.inputs.items() if x.dim() and x.numel()}
        data = (name for name, x in tensors.items() if x.dim() > 1 and not is_mask(x))
        for name in filter(None, (self.spec.causal, *self.spec.pad_values, *data, *tensors)):
            return name
        raise CannotCheck("the batch holds no tensor with an axis of examples")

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

    def compare(self, inputs: Inputs, after: Pass, region: Region) -> Trial:
        """Measure how much each output changed in the region, and how much of that may be noise."""
        same_shapes = list(after.shapes.items()) == list(self.original.shapes.items())
        noise = self._repeat_noise if same_shapes else self._seed_noise
        rounding = max(_MIN_TOLERANCE, self._epsilon * (1 if same_shapes else _ROUNDING_ERRORS))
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
        trial = Trial(self, inputs, region, changes, tolerance, has_effect)
        if is_noisy and not trial.leaking:
            cause = "from call to call" if same_shapes else "with the random numbers that it draws"
            raise CannotCheck(f"even in eval mode the model's result varies {cause}")
        return trial

    @functools.cached_property
    def _seed_noise(self) -> dict[str, float]:
        """How much each output changes with other random numbers, which other shapes draw."""
        noise = self._differences(self.run(self.inputs, reseed=True))
        return {name: max(size, self._repeat_noise[name]) for name, size in noise.items()}

    @functools.cached_property
    def _epsilon(self) -> float:
        """The machine epsilon of the model's coarsest 16-bit dtype, or 0 if it has none."""
        nodes = self.original.recording.nodes
        used = {dtype for node in nodes for dtype in node.dtypes}
        if any(node.device.startswith("cuda") for node in nodes):
            used.add("float16")  # TensorFloat-32 has as few digits
        coarse = used & {"bfloat16", "float16"}
        return max((torch.finfo(getattr(torch, name)).eps for name in coarse), default=0.0)

    def _differences(self, after: Pass) -> dict[str, float]:
        outputs = self.original.outputs.items()  # a missing one is compared with another shape
        return {name: difference(x, after.outputs.get(name, x[None])) for name, x in outputs}
