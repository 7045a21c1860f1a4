"""One batch's first pass, against which the changed ones are judged."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from .claims import Claims
from .inputs import is_mask, with_examples
from .passes import Inputs, ModelRaised, Pass, Runner
from .regions import Axes, Region, axes_of_size, axes_that_follow, difference, least_difference

_LEAST_TOLERANCE = 1e-4
_ROUNDINGS = 10  # that add up when other shapes make the kernels sum in another order
_NOISE_MARGIN = 3
_MOST_TOLERANCE = 0.2


class CannotCheck(Exception):
    """A kind of leak cannot be looked for. The message says why."""


class Trial(NamedTuple):
    """A changed batch, and how far each result moved where it must not."""

    study: Study
    inputs: Inputs
    region: Region
    moved: dict[str, float]  # of the results in which the region was found, the main one first
    tolerance: float
    has_effect: bool  # anywhere at all
    states: tuple[str, ...] = ()  # results that rightly moved, and are left out of `moved`

    @property
    def leaking(self) -> list[str]:
        return [name for name, size in self.moved.items() if size > self.tolerance]


class Study:
    """Knows the first pass, its axes, and how much the results vary by themselves."""

    def __init__(self, runner: Runner, inputs: Inputs, claims: Claims) -> None:
        self.runner, self.inputs, self.claims = runner, inputs, claims
        self.base = runner.run(inputs)
        self._jitter = self._distance(runner.run(inputs))
        if any(self._jitter.values()):  # a first call may make weights, or fill a cache
            self.base = runner.run(inputs)
            self._jitter = self._distance(runner.run(inputs))

    @functools.cached_property
    def leader(self) -> str:
        """The input whose first axis is taken for the batch."""
        tensors = {name: x for name, x in self.inputs.items() if x.dim() and x.numel()}
        data = (name for name, x in tensors.items() if x.dim() > 1 and not is_mask(x))
        for name in filter(None, (self.claims.causal, *self.claims.fills, *data, *tensors)):
            return name
        raise CannotCheck("the batch holds no tensor with an axis of examples")

    @property
    def size(self) -> int:
        return len(self.inputs[self.leader])

    @functools.cached_property
    def followed_axes(self) -> Axes | None:
        """The axes that grow with the batch, if the model takes a larger one."""
        rows = [*range(self.size), self.size - 1]
        try:
            return axes_that_follow(
                self.base, self.run(with_examples(self.inputs, self.size, rows))
            )
        except CannotCheck:
            return None

    @functools.cached_property
    def batch_axes(self) -> Axes:
        return self.followed_axes or axes_of_size(self.base, self.size)

    def run(self, inputs: Inputs, other_noise: bool = False) -> Pass:
        try:
            return self.runner.run(inputs, other_noise=other_noise)
        except ModelRaised as error:  # it may refuse a batch of our making
            reason = f"the model raised {error} on a changed batch"
        raise CannotCheck(reason)  # outside the handler, whose traceback holds the pass's tensors

    def judge(self, inputs: Inputs, after: Pass, region: Region) -> Trial:
        ran_alike = list(after.shapes.items()) == list(self.base.shapes.items())
        noise = self._jitter if ran_alike else self._noise
        rounding = max(_LEAST_TOLERANCE, self._epsilon * (1 if ran_alike else _ROUNDINGS))
        moved, tolerance, is_noisy = {}, rounding, False
        for name, before in self.base.results.items():
            now = region.views(name, after.results[name]) if name in after.results else []
            size = least_difference(region.views(name, before), now)
            margin = _NOISE_MARGIN * noise[name]
            if size is not None and size > rounding and margin > _MOST_TOLERANCE:
                is_noisy = True
            elif size is not None:
                moved[name] = size
                tolerance = max(tolerance, margin) if size > rounding else tolerance
        trial = Trial(self, inputs, region, moved, tolerance, any(self._distance(after).values()))
        if is_noisy and not trial.leaking:
            cause = "from call to call" if ran_alike else "with the random numbers that it draws"
            raise CannotCheck(f"even in eval mode the model's result varies {cause}")
        return trial

    @functools.cached_property
    def _noise(self) -> dict[str, float]:
        """How far other random numbers move each result. Other shapes draw other numbers."""
        noise = self._distance(self.run(self.inputs, other_noise=True))
        return {name: max(size, self._jitter[name]) for name, size in noise.items()}

    @functools.cached_property
    def _epsilon(self) -> float:
        """That of the coarsest type in which the model computes."""
        nodes = self.base.recording.nodes
        used = {dtype for node in nodes for dtype in node.dtypes}
        if any(node.device.startswith("cuda") for node in nodes):
            used.add("float16")  # TensorFloat-32 has as few digits
        coarse = used & {"bfloat16", "float16"}
        return max((torch.finfo(getattr(torch, name)).eps for name in coarse), default=0.0)

    def _distance(self, after: Pass) -> dict[str, float]:
        return {
            name: difference(before, after.results.get(name, before[None]))
            for name, before in self.base.results.items()
        }
