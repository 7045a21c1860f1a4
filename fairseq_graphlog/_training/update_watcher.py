"""Keeps an `UpdateWatch` on a trainer's optimizers during the updates that matter."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Sequence

from torch import nn

from .._capture.compat.optimizers import StepHook
from .._capture.probe import remove_hooks
from .._capture.settings import Settings
from .._data.recording import Recording
from .._probes.updates import Updates, UpdateWatch, describe_updates
from .clock import Phase, StepClock


class UpdateWatcher:
    """Watches a recorded update, and the one before it.

    That one shows whether the rate is rising, and which gradients have been applied.
    """

    def __init__(self, clock: StepClock) -> None:
        self._clock = clock
        self.is_open = False
        self._watch: UpdateWatch | None = None
        self._hooks: list[Any] = []

    @property
    def has_stepped(self) -> bool:
        return self._watch is not None and self._watch.has_stepped

    def begin(self, models: Callable[[], Sequence[nn.Module]], is_recorded: bool) -> None:
        self._watch = self._watch or UpdateWatch(models())
        self._watch.forget_updates()
        if not is_recorded:
            self._watch.begin_unrecorded_update()
        self.is_open = True
        self.resume()

    def before_unrecorded_backward(self) -> None:
        if self.is_open and self._watch is not None:
            self._watch.before_unrecorded_backward()

    def resume(self) -> None:
        if self.is_open and self._watch is not None and not self._hooks:
            # Our look at the step is no part of its time.
            look = functools.partial(self._clock.timed, None, Phase.FORWARD, self._watch.after_step)
            StepHook(look, self._hooks)

    def pause(self) -> None:
        """Unhook the optimizers, while code runs whose errors the adapter would not hear of."""
        remove_hooks(self._hooks)

    def settings(self, settings: Settings) -> Settings:
        """Return the settings with which a micro-batch of this update is recorded."""
        probes = (functools.partial(Updates, watch=self._watch),) if self.is_open else ()
        extra_probes = (*settings.extra_probes, *probes)
        return dataclasses.replace(settings, is_micro_batch=True, extra_probes=extra_probes)

    def end(self, recording: Recording | None) -> None:
        """End the update, and add what was seen of it to its recording."""
        self.pause()
        self.is_open = False
        if self._watch is None:
            return
        if recording is None:
            self._watch.end_update()
        else:
            describe_updates(self._watch, recording)

    def forget(self) -> None:
        self.pause()
        self.is_open, self._watch = False, None
