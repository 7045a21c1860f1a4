"""Follows each gradient that an optimizer has applied, until it is cleared."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch import Tensor

from ..._capture.compat import private
from ..summaries import Summariser, Summary


@dataclass
class _Applied:
    """A `.grad` as an optimizer's step left it."""

    optimizer: int
    address: int
    version: int
    # Its values before each backward pass since. Zeroing `.grad.data` changes no version.
    contents: list[Summary | None] = field(default_factory=list)


class AppliedGradients:
    """Holds no gradient, and reads only those that seem not to have been cleared."""

    def __init__(self, summariser: Summariser) -> None:
        self._summariser = summariser
        self._applied: dict[int, _Applied] = {}  # by the parameter's id

    def before_accumulation(self, parameter: Tensor) -> None:
        """Look at `.grad` before autograd adds to it."""
        applied, gradient = self._applied.get(id(parameter)), parameter.grad
        if applied is None:
            return
        if gradient is None or not (applied.contents or _is_untouched(gradient, applied)):
            del self._applied[id(parameter)]
        else:
            applied.contents.append(self._summariser.summarise(gradient))

    def after_step(self, parameter: Tensor, optimizer: int) -> list[Summary | None]:
        """Return summaries of `.grad` since this optimizer last applied it, or [] if it is new.

        Unless one of them is zero, the old gradient was applied again.
        """
        old, gradient = self._applied.pop(id(parameter), None), parameter.grad
        if gradient is None:
            return []
        address = _address(gradient)
        self._applied[id(parameter)] = _Applied(optimizer, address, private.version_of(gradient))
        if old is None or not old.contents or (old.optimizer, old.address) != (optimizer, address):
            return []
        return [*old.contents, self._summariser.summarise(gradient)]

    def forget(self) -> None:
        self._applied.clear()


def _is_untouched(gradient: Tensor, applied: _Applied) -> bool:
    return (_address(gradient), private.version_of(gradient)) == (applied.address, applied.version)


def _address(gradient: Tensor) -> int:
    return 0 if gradient.is_sparse else private.data_address(gradient)
