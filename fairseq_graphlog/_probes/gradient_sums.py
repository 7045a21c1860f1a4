"""Sums up each weight's gradient over the step's backward passes, and over no earlier ones."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .._capture.compat import private
from .._data.recording import Condition
from .summaries import Summariser, Summary, plain_values

_COPIED_BYTES = 1 << 22  # of all weights together


@dataclass
class _Gradient:
    """What is known of one weight's gradient so far."""

    latest: Summary | None  # of the first pass; after another, of `.grad` with that one added
    passes: int = 1
    # The rest is for a weight whose `.grad` was set before the first pass.
    was_set: bool = False
    before: Summary | None = None
    own_sum: Tensor | None = None  # kept only if it is small


class GradientSums:
    """Follows each weight's gradient. `.grad` is the passes' sum only if it began at zero."""

    def __init__(self, summariser: Summariser) -> None:
        self._summariser = summariser
        self._gradients: dict[int, _Gradient] = {}  # by the weight's node
        self._room = _COPIED_BYTES

    def is_first(self, index: int, weight: Tensor) -> bool:
        """Tell whether a gradient that arrives now is the first since `.grad` was cleared."""
        return index not in self._gradients or weight.grad is None

    def begin(self, index: int, weight: Tensor, gradient: Tensor, summary: Summary | None) -> None:
        """Take in a weight's first gradient, before autograd adds it to `.grad`."""
        known = self._gradients[index] = _Gradient(summary, was_set=weight.grad is not None)
        if weight.grad is None:
            return
        known.before = self._summariser.summarise(weight.grad)
        size = gradient.numel() * gradient.element_size()
        with private.disable_torch_dispatch():
            if size <= self._room and (values := _dense(gradient)) is not None:
                self._room -= size
                known.own_sum = values.clone()

    def add(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        """Take in a later pass, before autograd adds it to `.grad`."""
        known = self._gradients[index]
        known.passes += 1
        known.latest = None
        if type(gradient) is Tensor and weight.grad is not None:
            known.latest = self._summariser.summarise_sum(weight.grad, gradient)
        if known.own_sum is not None:
            with private.disable_torch_dispatch():
                values = _dense(gradient)
                known.own_sum = None if values is None else known.own_sum.add_(values)

    def totals(self) -> dict[int, Summary | None]:
        """Return the summary of each weight's sum, or None where it cannot be known."""
        own = {
            index: self._summariser.summarise(each.own_sum)
            for index, each in self._gradients.items()
            if each.passes > 1 and each.own_sum is not None
        }
        self._summariser.fetch()
        sums = {}
        for index, each in self._gradients.items():
            was_zero = each.before is not None and each.before.condition is Condition.ZERO
            is_own = each.passes == 1 or was_zero or not each.was_set
            sums[index] = each.latest if is_own else own.get(index)
        return sums

    def condition(self, index: int) -> Condition:
        """Judge a gradient whose sum is not known by `.grad`, which the optimizer will get."""
        latest = self._gradients[index].latest
        return Condition.FINITE if latest is None else latest.condition


def _dense(gradient: Tensor) -> Tensor | None:
    return plain_values(gradient) if type(gradient) is Tensor and not gradient.is_sparse else None
