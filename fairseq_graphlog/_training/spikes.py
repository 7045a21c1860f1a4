"""Follows the loss and the gradient norm of every update, and warns at a spike or a NaN."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from .._capture.compat import private, shards
from .._capture.scopes.inventory import ModuleTree
from .._checks import spike
from .._data.findings import Finding
from .._data.history import History, UpdateNumbers
from .._log import stops_on_error
from .._probes.summaries import Summariser, plain_values
from .._probes.updates.optimizers import learning_rates, weights_of
from .batches import ids_as_text, ids_of, size_of

Models = Callable[[], Mapping[str, nn.Module]]  # by name; the model's own is ""

_MAX_SPIKES = 3  # a run that has had these has made its point, and each costs a recording
_guarded = stops_on_error("follow the loss")


class Reading:
    """A number that may still be on its way from a GPU. On other accelerators it has no value."""

    def __init__(self, number: object) -> None:
        self._number: Any = number if isinstance(number, Real) else None
        self._arrival: Any = None
        if isinstance(number, Tensor):
            with private.disable_torch_function():  # a step may be being recorded
                self._take(number)

    def _take(self, tensor: Tensor) -> None:
        plain = None if private.is_partial(tensor) else plain_values(tensor)
        if plain is None or plain.numel() != 1 or plain.is_complex():
            return
        if plain.is_cuda and not private.is_capturing_cuda_graph():
            self._number = plain.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(plain.device).record_event()
        elif plain.device.type == "cpu":
            self._number = _only_element(plain)

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.query())

    def value(self) -> float | None:
        """Return the number, which waits unless it has arrived."""
        if self._arrival is not None:
            self._arrival.synchronize()
            self._number, self._arrival = _only_element(self._number), None
        return None if self._number is None else float(self._number)


def _only_element(tensor: Tensor) -> Any:
    return (tensor.reshape(()) if tensor.dim() else tensor).tolist()


@dataclass
class _Update:
    """What has been gathered of one update."""

    number: int
    losses: list[Reading] = field(default_factory=list)
    loss_factor: float = 1.0  # makes the update's loss of their sum
    norm: Reading | None = None
    rates: tuple[float, ...] = ()
    size: int = 0
    ids: list[Any] = field(default_factory=list)
    squares: dict[str, float] = field(default_factory=dict)
    why_no_gradient: str = "it was gone when the numbers arrived from the device"

    @property
    def has_arrived(self) -> bool:
        return all(each.has_arrived for each in (*self.losses, self.norm) if each is not None)

    def numbers(self) -> UpdateNumbers:
        losses = [value for each in self.losses if (value := each.value()) is not None]
        loss = sum(losses) * self.loss_factor if losses else None
        norm = None if self.norm is None else self.norm.value()
        return UpdateNumbers(self.number, loss, norm, self.rates, self.size)


class SpikeWatcher:
    """Gathers each update's numbers, and judges them as soon as they are on the host.

    Only an update that has jumped costs a look at the gradients, or a wait for the device.
    """

    def __init__(self, on_spike: Callable[[int, Finding, list[str]], None], is_on: bool) -> None:
        """`on_spike` gets the update, the finding, and the ids of that update's examples."""
        self.is_on = is_on
        self.history = History()
        self.has_loss_scaler = False
        self._on_spike = on_spike
        self._usual_kind: object = None
        self._last_kind: object = None
        self._models: Models = dict  # only during an update, so that a trainer can be freed
        self._update: _Update | None = None
        self._pending: collections.deque[_Update] = collections.deque()
        self._not_finite: list[_Update] = []  # the latest in a row with such a loss

    @_guarded
    def begin(self, update: int, models: Models) -> None:
        self._judge_arrived()
        if not (self.history.recent or self._pending):
            self.history.is_resumed = update > 0
        self._update, self._models = _Update(update), models

    @_guarded
    def add_batch(self, batch: Any, size: int = 0) -> None:
        if self._update is not None:
            with private.disable_torch_function():
                self._update.size += size or size_of(batch)
                self._update.ids += ids_of(batch)

    @_guarded
    def add_loss(self, loss: object, parts: int | None = None) -> None:
        """Add to the update's loss. If that was divided into `parts`, some may never come."""
        if (update := self._update) is not None:
            update.losses.append(Reading(loss))
            update.loss_factor = 1 if parts is None else parts / len(update.losses)

    @_guarded
    def set_norm(self, norm: object) -> None:
        if self._update is not None:
            self._update.norm = Reading(norm)

    @_guarded
    def read_rates(self, optimizers: Iterable[Any]) -> None:
        if self._update is not None and not self._update.rates:
            self._update.rates = learning_rates(optimizers)

    @_guarded
    def before_gradients_are_cleared(self) -> None:
        """Measure the gradients now, if the numbers so far have jumped."""
        self._judge_arrived()
        if (update := self._update) is not None:
            so_far = update
            if not update.has_arrived:  # the norm is computed last
                so_far = _Update(update.number, update.losses, update.loss_factor, size=update.size)
            if so_far.has_arrived and spike.find_jumps(self.history, so_far.numbers()):
                self._measure_gradients(update)

    def set_kind(self, kind: object) -> None:
        """Leave out an update of an unusual kind. Two in a row begin a new history."""
        if self._usual_kind is None:
            self._usual_kind = kind
        elif kind != self._usual_kind:
            self.skip()
            if kind == self._last_kind:  # another training, or another phase
                self._usual_kind = kind
                self._pending.clear()
                self.history = History(traced_nans=self.history.traced_nans)
        self._last_kind = kind

    def skip(self) -> None:
        """Forget the present update. Unless it has ended, it is left out."""
        self._update, self._models = None, dict

    @_guarded
    def end(self) -> None:
        if self._update is not None:
            self._pending.append(self._update)
            self._judge_arrived()

    @_guarded
    def finish(self) -> None:
        """At the end of the run, wait for the numbers that are still on their way."""
        while self._pending and self.is_on:
            self._judge(self._pending.popleft())

    def _judge_arrived(self) -> None:
        while self._pending and self.is_on and self._pending[0].has_arrived:
            self._judge(self._pending.popleft())

    def _judge(self, update: _Update) -> None:
        history, numbers = self.history, update.numbers()
        if numbers.loss is not None and len(self._not_finite) < spike.NAN_UPDATES:
            self._not_finite = [] if math.isfinite(numbers.loss) else [*self._not_finite, update]
            if len(self._not_finite) == spike.NAN_UPDATES:  # once in a run
                self._report_nan(self._not_finite[0])
        if not math.isfinite((numbers.loss or 0) + (numbers.gradient_norm or 0)):
            return
        if jumps := spike.find_jumps(history, numbers):
            if update is self._update and not update.squares:
                self._measure_gradients(update)
            if not math.isfinite(sum(update.squares.values())):
                if self.has_loss_scaler:
                    return
                update.squares, update.why_no_gradient = {}, "it is not finite"
            self._report(update, numbers, jumps)
        history.add(numbers)
        if history.is_in_spike and spike.has_recovered(history):
            history.is_in_spike = False
        elif history.is_in_spike and spike.has_settled(history):
            history.adopt_level()

    def _report(self, update: _Update, numbers: UpdateNumbers, jumps: list[spike.Jump]) -> None:
        evidence = spike.Evidence(update.squares, update.why_no_gradient)
        self._publish(update, spike.describe(self.history, numbers, jumps, evidence))
        self.history.spikes.append(update.number)
        self.history.is_in_spike = True
        self.is_on = len(self.history.spikes) < _MAX_SPIKES

    def _report_nan(self, first: _Update) -> None:
        if finding := spike.describe_nan_loss(self.history, first.numbers()):
            self._publish(first, finding)

    def _publish(self, update: _Update, finding: Finding) -> None:
        self._on_spike(update.number, finding, ids_as_text(update.ids))

    def _measure_gradients(self, update: _Update) -> None:
        """Clipping by norm and loss scaling change all gradients alike, so their shares hold."""
        with private.disable_torch_function(), private.disable_torch_dispatch():
            models = {**self._models()}
            weights = weights_of(models.values())
            parameters = (each for model in models.values() for each in model.parameters())
            if any(each.select for each in weights) or any(map(shards.is_flat, parameters)):
                update.why_no_gradient = "it is sharded or flattened"
                return
            summariser = Summariser()
            gradients = ((each.module, each.parameter.grad) for each in weights)
            summaries = [(m, summariser.summarise(x)) for m, x in gradients if x is not None]
            summariser.fetch()
        tree = ModuleTree(models.pop("", nn.Module()), models)
        names = {id(module): name for name, chain in tree.chains.items() for module in chain}
        squares: dict[str, float] = collections.defaultdict(float)
        for module, summary in summaries:
            if summary is not None:
                squares[names.get(id(module), "")] += summary.norm * summary.norm
        if any(squares.values()):
            update.squares = squares
        update.why_no_gradient = "it had been cleared"
