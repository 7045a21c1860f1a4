"""Decides which updates are sampled for the layers' curves, and takes the samples."""

from __future__ import annotations

import collections
import weakref
from typing import Any, Callable, Hashable, Mapping, Sequence

from torch import nn
from torch.optim import Optimizer

from .._capture.compat import private
from .._capture.compat.optimizers import held_by, hook_steps
from .._capture.scopes.inventory import ModuleTree
from .._data.history import WeightNumbers
from .._log import stops_on_error
from .._patching import Undo
from .._probes.layers import Clip, LayerSample
from .._probes.summaries import Reading
from .._probes.updates.optimizers import Weight, weights_of

Models = Callable[[], Mapping[str, nn.Module]]  # by name; the model's own is ""

_MAX_EXTRA = 100  # samples that follow a suspicion, in a run
_SUSPICIOUS_GAP = 2


def gap_after(updates: int) -> int:
    """Give about 25 samples in 100 updates, 60 in 1,000, and 600 in a million."""
    return max(round(updates ** (2 / 3) / 2.1), 1)


def _guarded(method: Callable[..., None]) -> Callable[..., None]:
    """Hide a method's ops from torch's modes, and keep its faults from the training step."""

    @stops_on_error("sample the layers")
    def guarded(sampler: Sampler, *args: Any) -> None:
        with private.disable_torch_function(), private.disable_torch_dispatch():
            method(sampler, *args)

    return guarded


class Sampler:
    """Samples the weights of some updates, and hands on each sample once it is on the host.

    A trainer says where an update begins and ends. A script may write to its weights at any time
    after a step, so there a change is from one update's backward pass to that of the next.
    """

    def __init__(
        self, on_sample: Callable[[LayerSample, dict[str, WeightNumbers]], None], is_on: bool
    ) -> None:
        self.is_on = is_on
        self.sample: LayerSample | None = None  # of the present update
        self._on_sample = on_sample
        self._count = self._last = self._next = self._extra = 0  # in updates of this process
        self._position = (0, 0)  # the update, and its step
        self._models: Models = dict  # these four only during an update, so that it can be freed
        self._weights: list[Weight] | None = None
        self._stepped: list[Any] = []  # optimizers
        self._spared: set[int] = set()  # the ids of the weights that had no gradient at their step
        self._hook = Undo()
        self._have_stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_whole = self._may_change = False
        self._unfinished: LayerSample | None = None  # it lacks its changes
        self._sent: collections.deque[LayerSample] = collections.deque()
        self._names: dict[Hashable, tuple[str, str]] = {}
        self._model_names: list[str] = []
        self._unmoved: set[Hashable] = set()  # in the last sample, though they had a gradient

    def begin(self, update: int, step: int, models: Models, is_whole: bool) -> None:
        """Begin an update. It `is_whole` if nothing but it changes the weights until `end`."""
        self._position, self._models, self._is_whole = (update, step), models, is_whole
        self._count += 1

    def start_if_due(self, is_suspicious: bool, is_last: bool) -> None:
        since = self._count - self._last
        is_extra = is_suspicious and since >= _SUSPICIOUS_GAP and self._extra < _MAX_EXTRA
        if self._count >= self._next or is_last:
            self._next = self._count + gap_after(self._count)
        elif is_extra:
            self._extra += 1
        else:
            return
        self._last = self._count
        self.start(True)

    def sample_next(self) -> None:
        self._next = self._count

    @_guarded
    def start(self, may_change: bool) -> None:
        """Sample the present update, whether or not that is due."""
        if self.sample is None:
            self.sample = LayerSample(*self._position)
            if self._is_whole or not may_change:
                self.sample.take_weights(self._training(may_change), may_change)
            self._may_change = may_change
            if self._unmoved:
                # Weakly, since a trainer may be ended by an error that we never hear of.
                hook = self._hook
                listener = weakref.WeakMethod(self._after_step, lambda _: hook.close())
                hook_steps(lambda each: (alive := listener()) and alive(each), hook)

    def after_backward(self) -> None:
        if not self._is_whole:  # its recording may have met a further model
            self._weights = None
        if self._unfinished is not None:
            self._finish()

    @_guarded
    def take_gradients(self, scale: Reading | None, clips: Sequence[Clip]) -> None:
        if (sample := self.sample) is not None:
            sample.take_weights(weights := self._training(self._may_change))
            sample.take_gradients(weights, scale, clips)

    def note_step(self, optimizer: Any) -> None:
        self._stepped.append(optimizer)
        self._have_stepped.add(optimizer)
        if self.sample is not None:
            with private.disable_torch_function():
                self._spared.update(id(x) for x in held_by([optimizer]) if x.grad is None)

    def end(self, is_kept: bool, is_shown: bool = True) -> None:
        """End the update. Unless its sample `is_shown`, only the shares of its gradient hold."""
        if self.sample is not None and is_kept:
            self._keep(self.sample, is_shown)
        self._hook.close()
        self._spared.clear()
        self.sample, self._models, self._weights, self._stepped = None, dict, None, []

    def finish(self) -> None:
        """At the end of the run, wait for the samples that are still on their way."""
        if self._unfinished is not None:  # since then, the script may have loaded other weights
            self._sent.append(self._unfinished)
            self._unfinished = None
        self.hand_on(True)

    @_guarded
    def _keep(self, sample: LayerSample, is_shown: bool) -> None:
        sample.names = self._named()
        if self._stepped and len(self._have_stepped) > 1:  # a generator may wait for its critic
            idle = {*map(id, held_by(self._have_stepped))} - {*map(id, held_by(self._stepped))}
            keys = {each.key for each in self._listed() if id(each.parameter) in idle}
            sample.names = {key: name for key, name in sample.names.items() if key not in keys}
        sample.send()
        if is_shown:
            self._unfinished = sample
            if self._is_whole:
                self._finish()

    @_guarded
    def _finish(self) -> None:
        sample, self._unfinished = self._unfinished, None
        assert sample is not None
        sample.take_changes(self._listed())
        sample.send()
        self._sent.append(sample)

    @_guarded
    def _after_step(self, optimizer: Optimizer) -> None:
        if self.sample is not None:
            self.sample.take_step((x for x in self._listed() if x.key in self._unmoved), optimizer)

    @stops_on_error("sample the layers")
    def hand_on(self, waits: bool) -> None:
        while self._sent and (waits or self._sent[0].has_arrived):
            sample = self._sent.popleft()
            numbers = sample.numbers()
            unmoved = {name for name, x in numbers.items() if x.gradient and x.change == 0}
            names = sample.names.items() if unmoved else ()
            self._unmoved = {key for key, name in names if ".".join(filter(None, name)) in unmoved}
            self._on_sample(sample, numbers)

    def _listed(self) -> list[Weight]:
        if self._weights is None:
            self._weights = weights_of(self._models().values())
        return self._weights

    def _training(self, is_before_step: bool) -> list[Weight]:
        """A GAN freezes its models in turn, or adds to the gradients of one that has stepped."""
        stepped = set(map(id, held_by(self._stepped if is_before_step else ()))) - self._spared
        trainable = (each for each in self._listed() if each.parameter.requires_grad)
        return [each for each in trainable if id(each.parameter) not in stepped]

    def _named(self) -> dict[Hashable, tuple[str, str]]:
        """Name the weights as a graph does, in its order. The names seldom change."""
        models, weights = dict(self._models()), self._listed()
        if [*models] != self._model_names or {x.key for x in weights} != self._names.keys():
            self._model_names = [*models]
            tree = ModuleTree(models.pop("", nn.Module()), models)
            chains = enumerate(tree.chains.items())
            places = {id(each): (n, name) for n, (name, chain) in chains for each in chain}
            known = (each for each in weights if id(each.module) in places)
            ordered = sorted(known, key=lambda each: places[id(each.module)])
            self._names = {each.key: (places[id(each.module)][1], each.name) for each in ordered}
        return self._names
