"""Gathers the few numbers of every update, and the layers' samples, for the run's checks."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator, Mapping, Protocol, Sequence

from torch import Tensor, nn

from .._capture.compat import private, wrappers
from .._capture.compat.optimizers import held_by
from .._checks import spike, trends
from .._data.findings import Lead
from .._data.history import History, Trends, UpdateNumbers, WeightNumbers
from .._log import stops_on_error
from .._probes.layers import Clip, LayerSample
from .._probes.modes import depends_on_mode
from .._probes.summaries import Reading
from .._probes.updates.optimizers import learning_rates
from .batches import ids_as_text, ids_of, size_of
from .sampling import Models, Sampler

_MAX_SPIKES = 3  # a run that has had these has made its point, and each costs a recording
_MAX_PARTS = 8  # of a model, whose modes are read in each update
_guarded = stops_on_error("follow the loss")


class Listener(Protocol):
    """Gets what a `RunWatcher` has found out."""

    trends: Trends
    traced_nans: set[int]

    def on_numbers(self, numbers: UpdateNumbers, step: int) -> None: ...

    def on_sample(self, step: int, weights: Mapping[str, WeightNumbers]) -> None: ...

    def on_lead(self, lead: Lead, ids: Sequence[str] = ()) -> None: ...


@dataclass
class _Update:
    """What has been gathered of one update."""

    number: int
    step: int
    losses: list[Reading] = field(default_factory=list)
    loss_factor: float = 1.0  # makes the update's loss of their sum
    steps: dict[int, int] = field(default_factory=dict)  # the first optimizer after so many losses
    norms: list[Reading] = field(default_factory=list)  # a script may clip group by group
    loss_scale: Reading | None = None
    rates: dict[int, tuple[float, ...]] = field(default_factory=dict)  # by optimizer
    size: int = 0
    ids: list[Any] = field(default_factory=list)
    modes: dict[str, bool] = field(default_factory=dict)
    is_skipped: bool = False
    is_usual: bool = True  # its loss can be compared with those before it
    sample: LayerSample | None = None
    # The state of the gradients.
    passes: int = 0
    has_stepped: bool = False
    scale: Reading | None = None  # by which they are too large
    clips: list[Clip] = field(default_factory=list)  # since the last backward pass
    is_measured: bool = False

    @property
    def has_arrived(self) -> bool:
        readings = (*self.losses, *self.norms, self.loss_scale, self.sample)
        return all(each.has_arrived for each in readings if each is not None)

    def numbers(self, waits: bool = True) -> UpdateNumbers:
        losses, norms = [*self._weighted_losses(waits)], _values(self.norms, waits)
        return UpdateNumbers(
            self.number,
            sum(losses) * self.loss_factor if losses else None,
            math.hypot(*norms) if norms else None,
            tuple(itertools.chain(*self.rates.values())),
            self.size,
            optimizers=tuple(self.rates),
            is_skipped=self.is_skipped,
            loss_scale=self.loss_scale.value() if self.loss_scale and waits else None,
            modes=tuple(self.modes.items()),
        )

    def _weighted_losses(self, waits: bool) -> Iterator[float]:
        """The losses of one step add up. Those of one optimizer's several steps are averaged."""
        optimizers, start = [*self.steps.values()], 0
        for end, optimizer in (*self.steps.items(), (None, None)):
            count = optimizers.count(optimizer) if optimizer else 1
            yield from (each / count for each in _values(self.losses[start:end], waits))
            start = end or 0


def _values(readings: Iterable[Reading], waits: bool) -> list[float]:
    values = (each.value() for each in readings if waits or each.has_arrived)
    return [each for each in values if each is not None]


class RunWatcher:
    """Judges each update's numbers as soon as they are on the host. It waits only at the end."""

    def __init__(self, listener: Listener, is_on: bool) -> None:
        self.is_on = is_on
        self.history = History(traced_nans=listener.traced_nans)
        self.sampler = Sampler(self._judge_sample, is_on)
        self.has_loss_scaler = False
        self._listener, self._trends = listener, listener.trends
        self._usual_kind: object = None
        self._last_kind: object = None
        self._models: Models = dict  # only during an update, so that a trainer can be freed
        self._optimizers: list[Any] = []  # likewise
        self._update: _Update | None = None
        self._names_optimizers = self._is_suspicious = False
        self._spikes = self._skipped_spikes = 0
        self._pending: collections.deque[_Update] = collections.deque()
        self._not_finite: list[_Update] = []  # the latest in a row with such a loss

    @_guarded
    def begin(self, update: int, step: int, models: Models, optimizers: Sequence[Any]) -> None:
        self._judge_arrived()
        if not (self._pending or self._trends.last_update >= 0):
            self.history.is_resumed, self._trends.first_update = update > 0, update
        self._update, self._models = _Update(update, step), models
        self._optimizers, self._names_optimizers = [*optimizers], bool(optimizers)
        if optimizers:
            self._update.rates[0] = learning_rates(optimizers)
        self.sampler.begin(update, step, models, is_whole=bool(optimizers))

    def sample_if_due(self, has_suspicion: bool, is_last: bool) -> None:
        self.sampler.start_if_due(has_suspicion or self._is_suspicious, is_last)

    @_guarded
    def add_batch(self, batch: Any, size: int = 0) -> None:
        if self._update is not None and (size or batch is not None):
            with private.disable_torch_function():
                self._update.size += size or size_of(batch)
                self._update.ids += ids_of(batch)

    @_guarded
    def add_loss(self, loss: object, parts: int | None = None) -> None:
        """Add to the update's loss. If that was divided into `parts`, some may never come."""
        if (update := self._update) is not None:
            update.losses.append(Reading(loss))
            update.loss_factor = 1 if parts is None else parts / len(update.losses)
            if not self._names_optimizers and isinstance(loss, Tensor):  # we see no script's batch
                with private.disable_torch_function():
                    update.size += private.terms_of(loss)

    @_guarded
    def after_backward(self, loss_scale: object) -> None:
        if (update := self._update) is None:
            return
        update.passes, update.clips, update.is_measured = update.passes + 1, [], False
        update.scale = update.loss_scale = None if loss_scale is None else Reading(loss_scale)
        for name, module, _ in self._parts():
            update.modes[name] = update.modes.get(name) or module.training
        self.sampler.after_backward()
        self._measure(update, is_due=self.sampler.sample is not None)

    @_guarded
    def after_clip(self, norm: object, limit: object, weights: Any, scale: object) -> None:
        """`scale` is the factor by which the gradients are still too large."""
        if (update := self._update) is not None:
            if weights is None and update.norms:  # the trainer has tried its batch again
                update.norms, update.clips, update.is_measured = [], [], False
            update.norms.append(reading := Reading(norm))
            update.clips.append(Clip(reading, Reading(limit), weights))
            update.scale = None if scale is None else Reading(scale)
            # At a jump, measure again: the script's own work on the gradients may be its cause.
            if update.passes or self._names_optimizers:  # or it is the last update's gradient
                self._measure(update, self.sampler.sample is not None and not update.is_measured)

    @_guarded
    def at_step(self, optimizer: Any) -> None:
        if (update := self._update) is not None:
            if not self._names_optimizers:
                self._optimizers.append(optimizer)
                update.steps.setdefault(len(update.losses), id(optimizer))
                update.rates.setdefault(id(optimizer), learning_rates([optimizer]))
            update.has_stepped = True
            self.sampler.note_step(optimizer)

    def set_kind(self, kind: object) -> None:
        """Compare no update of an unusual kind with the rest. Two in a row begin a new history."""
        if self._usual_kind is None:
            self._usual_kind = kind
        elif kind != self._usual_kind and self._update is not None:
            self._update.is_usual = False
            if kind == self._last_kind:  # another training, or another phase
                self._usual_kind = kind
                for each in self._pending:
                    each.is_usual = False
                self.history = History(traced_nans=self.history.traced_nans)
        self._last_kind = kind

    def mark_skipped(self) -> None:
        if self._update is not None:
            self._update.is_skipped = True

    def drop(self) -> None:
        """Forget the present update. Unless it has ended, it is left out."""
        self._update, self._models, self._optimizers = None, dict, []
        self.sampler.end(is_kept=False)

    @_guarded
    def end(self) -> None:
        if (update := self._update) is None:
            return
        self._check_eval_mode(update)
        is_intact = True
        if self.sampler.sample is None and self._has_jumped(update):
            # By now the gradients may have been changed or unscaled, but hardly their shares.
            is_intact = not (update.has_stepped or update.scale or self.has_loss_scaler)
            self.sampler.start(False)
            self.sampler.take_gradients(update.scale, update.clips)
        update.sample, update.clips = self.sampler.sample, []
        self.sampler.end(is_kept=not update.is_skipped, is_shown=is_intact)
        self._pending.append(update)
        self._judge_arrived()
        self.sampler.hand_on(False)

    @_guarded
    def finish(self) -> None:
        """At the end of the run, wait for the numbers that are still on their way."""
        while self._pending:
            self._judge(self._pending.popleft())
        self.sampler.finish()

    def _has_jumped(self, update: _Update) -> bool:
        is_judged = self._spikes < _MAX_SPIKES and update.is_usual and not update.is_skipped
        return is_judged and bool(spike.find_jumps(self.history, update.numbers(waits=False)))

    def _measure(self, update: _Update, is_due: bool) -> None:
        if is_due or self._has_jumped(update):
            self.sampler.start(True)
            self.sampler.take_gradients(update.scale, update.clips)
            update.is_measured = True

    def _parts(self) -> Iterator[tuple[str, nn.Module, bool]]:
        """Yield each model, and its first parts, since a wrapper's own mode says little."""
        for name, outer in self._models().items():
            yield name, (model := wrappers.unwrapped(outer)), True
            for key, part in itertools.islice(private.children_of(model).items(), _MAX_PARTS):
                if part is not None:
                    yield f"{name}.{key}" if name else key, part, False

    def _check_eval_mode(self, update: _Update) -> None:
        """Of what has just gone into eval mode, forget what no longer trains, as a teacher."""
        seen = self._trends
        in_eval = [x for x, is_on in update.modes.items() if not is_on and x not in seen.in_eval]
        if new := seen.have_trained.intersection(in_eval):
            with private.disable_torch_function():
                held = {id(each) for each in held_by(self._optimizers) if each.requires_grad}
            for name, module, is_model in self._parts():
                if name in new and held.isdisjoint(map(id, module.parameters())):
                    seen.have_trained.remove(name)
                elif name in new and is_model and depends_on_mode(module):
                    seen.depend_on_mode.add(name)

    def _judge_arrived(self) -> None:
        while self._pending and self._pending[0].has_arrived:
            self._judge(self._pending.popleft())

    def _judge(self, update: _Update) -> None:
        numbers = update.numbers()
        self._trends.add(numbers)
        self._listener.on_numbers(numbers, update.step)
        if numbers.loss is not None and len(self._not_finite) < spike.NAN_UPDATES:
            self._not_finite = [] if math.isfinite(numbers.loss) else [*self._not_finite, update]
            if len(self._not_finite) == spike.NAN_UPDATES:  # once in a run
                first = self._not_finite[0]
                if finding := spike.describe_nan_loss(self.history, first.numbers()):
                    lead = Lead("NaN", first.number, finding, overflow_is_fatal=True)
                    self._listener.on_lead(lead, ids_as_text(first.ids))
        if update.is_usual and math.isfinite(numbers.loss or 0):
            self._look_for_spike(update, numbers)
        for lead in trends.after_update(self._trends, self.history):
            is_explained = lead.overflow_is_fatal and len(self._not_finite) == spike.NAN_UPDATES
            if not is_explained:
                self._listener.on_lead(lead)

    def _look_for_spike(self, update: _Update, numbers: UpdateNumbers) -> None:
        history, norm = self.history, numbers.gradient_norm or 0
        jumps = spike.find_jumps(history, numbers) if self._spikes < _MAX_SPIKES else []
        weights = update.sample.numbers() if jumps and update.sample else None
        is_finite = math.isfinite(norm) and not (self.has_loss_scaler and _has_overflowed(weights))
        about = (str(update.number),)
        excused = functools.partial(Lead, update=update.number, about=about, is_recorded=False)
        if update.is_skipped or not is_finite:
            is_absorbed = update.is_skipped or self.has_loss_scaler
            finding = spike.describe_skipped(numbers, jumps) if is_absorbed else None
            if finding and self._skipped_spikes < _MAX_SPIKES:
                self._skipped_spikes += 1
                self._listener.on_lead(excused("skipped", finding=finding))
            return
        if finding := spike.describe_new_task(self._trends, numbers, jumps, weights):
            self._listener.on_lead(excused("task", finding=finding))
            history.begin_task(numbers)
        elif jumps:
            finding = spike.describe(history, numbers, jumps, weights)
            lead = Lead(spike.KIND, update.number, finding, about=about)
            self._listener.on_lead(lead, ids_as_text(update.ids))
            self.sampler.sample_next()  # to show whether it was one update's
            history.spikes.append(update.number)
            history.is_in_spike, self._spikes = True, self._spikes + 1
        history.add(numbers)
        if history.is_in_spike and spike.has_recovered(history):
            history.is_in_spike = False
        elif history.is_in_spike and spike.has_settled(history):
            history.adopt_level()

    def _judge_sample(self, sample: LayerSample, weights: dict[str, WeightNumbers]) -> None:
        if self.has_loss_scaler and _has_overflowed(weights):
            return  # the scaler has skipped it
        self._trends.add_sample(sample.update, weights, trends.stays_still)
        self._is_suspicious = trends.is_suspicious(self._trends)
        self._listener.on_sample(sample.step, weights)
        for lead in trends.after_sample(self._trends):
            self._listener.on_lead(lead)


def _has_overflowed(weights: Mapping[str, WeightNumbers] | None) -> bool:
    return not math.isfinite(sum(each.gradient or 0 for each in (weights or {}).values()))
