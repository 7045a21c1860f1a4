"""What becomes of `.grad` around a backward pass: it is kept too long, lost, or clipped in vain."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Hashable, Iterable, NamedTuple

from torch import Tensor

from ..._capture.compat import private
from ..._data.updates import Line
from ..summaries import Summariser, TensorStats
from .optimizers import sample_of

BY_HAND = id(None)  # in place of the id of an optimizer
_ONLY_MEASURES = 1e3  # a clip with such a limit is called for the norm that it returns


@dataclass
class _Applied:
    """A `.grad` as an optimizer's step left it."""

    optimizer: int
    address: int
    version: int
    # Its values before each backward pass since. Zeroing `.grad.data` changes no version.
    contents: list[TensorStats | None] = field(default_factory=list)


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

    def after_step(self, parameter: Tensor, optimizer: int) -> list[TensorStats | None]:
        """Return summaries of `.grad` since this optimizer last applied it, or [] if it is new.

        Unless one of them is zero, the old gradient was applied again.
        """
        old, gradient = self._applied.get(id(parameter)), parameter.grad
        if optimizer == BY_HAND and old is not None and old.optimizer != BY_HAND:
            return []  # its optimizer merely sat this update out
        self._applied.pop(id(parameter), None)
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


class Unread(NamedTuple):
    """A weight's gradient that nothing had read when the next backward pass began."""

    line: Line  # of the pass that gave it
    site: Hashable
    is_gone: bool  # `.grad` was None. Zeros may be what the pass gave this one weight
    left: list[TensorStats | None]  # the other gradients of that pass, as they were by then


class UnreadGradients:
    """Finds the recorded passes whose gradients are cleared before any code has read them."""

    def __init__(self, summariser: Summariser) -> None:
        self._summariser = summariser
        self._line: Line = Line()  # these three are of the latest pass
        self.site: Hashable = None
        self._unread: list[Tensor] = []
        self._missed: dict[int, Unread] = {}  # the latest of each parameter, by its id

    def before_backward(self, line: Line, site: Hashable) -> None:
        left = [self._summarise(each.grad) for each in self._unread if each.grad is not None]
        for each in self._unread:
            self._missed[id(each)] = Unread(self._line, self.site, each.grad is None, left)
        self._line, self.site, self._unread = line, site, []

    def on_gradient(self, parameter: Tensor) -> None:
        self._unread.append(parameter)

    def after_backward(self) -> None:
        self._unread = [each for each in self._unread if each.grad is not None]  # a hook took it

    def on_read(self) -> None:
        self._unread = []

    def after_step(self, parameters: Iterable[Tensor]) -> dict[int, Unread]:
        self._unread = []
        return {id(x): self._missed.pop(id(x)) for x in parameters if id(x) in self._missed}

    def _summarise(self, gradient: Tensor) -> TensorStats | None:
        sample = sample_of(gradient, is_coarse=False)
        return self._summariser.summarise(gradient if sample is None else sample.values)


class Clips:
    """Finds the lines that clip where a gradient is missing or incomplete, and no step follows."""

    def __init__(self) -> None:
        self._pass: Line | None = None  # the latest since a step
        self._latest: list[Line] = []  # since that pass
        self._suspects: dict[Line, None] = {}
        self._before_a_step: set[Line] = set()

    @property
    def idle(self) -> list[Line]:
        return [line for line in self._suspects if line not in self._before_a_step]

    def before_backward(self, line: Line) -> None:
        if line == self._pass:  # a pass from another line may be for other weights
            self._suspects.update(dict.fromkeys(self._latest))
        self._pass, self._latest = line, []

    def on_clip(self, line: Line, limit: object) -> None:
        if isinstance(limit, (int, float)) and limit < _ONLY_MEASURES:
            self._latest.append(line)
            if self._pass is None:
                self._suspects[line] = None

    def after_step(self) -> None:
        self._before_a_step.update(self._latest)
        self._pass, self._latest = None, []
