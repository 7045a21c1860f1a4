"""Watches what a job does beside its training steps: validation, checkpoints and other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import weakref
from typing import Any, Callable, ClassVar, Iterator, Mapping, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from ..._capture.compat.training import LOADER_ITERATOR, notify_of_calls
from ..._checks import beside, labels, ranks, validation
from ..._checks.problems import culprit
from ..._data.beside import Beside
from ..._data.findings import Diagnosis, Finding, is_new
from ..._data.recording import Recording
from ..._data.updates import Line
from ..._log import stops_on_error, warn_on_error
from ..._patching import Undo, after_import
from ..sampling import Models
from .calls import Calls
from .exchanges import Exchanges
from .loads import Loads
from .saves import SavedWeights

Report = Callable[[Sequence[Diagnosis]], None]
# By module, the functions that write weights in a form that we don't look into.
_OTHER_FORMATS = {
    "torch.jit": ("save", "RecursiveScriptModule.save", "ScriptModule.save"),
    "torch.onnx": ("export",),
    "torch.export": ("save",),
}
_MAX_ENDINGS = 1024
_guarded = stops_on_error("watch the job")


class BesideWatcher:
    """Hears torch's calls until `finish`. A `TrainingMonitor` tells it of the steps between them.

    A job loads before it trains and saves afterwards. So whoever follows the whole job makes a
    `shared` watcher for all its monitors. Without one, each monitor has its own.
    """

    shared: ClassVar[BesideWatcher | None] = None

    def __init__(self, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Unless it `is_wanted`, as on a rank other than the first, it ignores the steps."""
        self.is_on = True
        self.undo = Undo()
        self._is_wanted = is_wanted
        self._start_anew()

    def _start_anew(self) -> None:
        self.seen = seen = Beside()
        self._calls, self._loads = Calls(seen), Loads(seen)
        self._saves, self._exchanges = SavedWeights(seen), Exchanges(seen)
        self._process = os.getpid()
        self._models: Mapping[str, nn.Module] = {}
        self._report: Report | None = None  # to the run that trained last
        self._said: list[Finding] = []
        self._last_counts: tuple[int, ...] = ()
        self._quiet = 0  # updates since those changed

    def listen(self) -> None:
        """Wrap those of torch's functions that a job calls between its steps."""
        on_calls = functools.partial(notify_of_calls, undo=self.undo)

        def on_saves(owner: Any, *names: str) -> None:
            for name in names:
                original = getattr(owner, name)
                on_calls(owner, name, lambda *args: self._saves.on_save(*args))
                self.undo.stand_in_everywhere(original, getattr(owner, name))

        self.undo.add(self._unhook)
        on_calls(nn.Module, "eval", lambda *_: self._calls.listen())
        on_calls(LOADER_ITERATOR, "__init__", lambda args, _: self._calls.listen(args[0]))
        on_calls(nn.Module, "load_state_dict", lambda *args: self._loads.on_module(*args))
        on_calls(Optimizer, "load_state_dict", lambda *args: self._loads.on_optimizer(*args))
        on_saves(torch, "save")
        after_import("safetensors.torch", lambda x: on_saves(x, "save_file", "save"), self.undo)
        for module, paths in _OTHER_FORMATS.items():
            after_import(module, functools.partial(self._listen_to_exports, paths), self.undo)

    def _listen_to_exports(self, paths: Sequence[str], module: Any) -> None:
        for *parents, name in (each.split(".") for each in paths):
            owner = functools.reduce(lambda x, part: getattr(x, part, None), parents, module)
            if hasattr(owner, name):  # new torch has no TorchScript
                notify_of_calls(owner, name, lambda *_: self._saves.on_export(), self.undo)

    def share(self) -> None:
        """Listen, and serve every monitor that begins before `finish`."""
        self.undo.replace(BesideWatcher, "shared", self)
        self.listen()

    @_guarded
    def on_step(
        self, update: int, models: Models, optimizers: Sequence[Any], report: Report
    ) -> None:
        """A trainer, which names its `optimizers`, begins a micro-batch, or a script ends one."""
        if os.getpid() != self._process:  # a fork trains for itself
            self._unhook()
            self._start_anew()
        if not self._is_wanted():
            return
        seen, is_new_run = self.seen, report != self._report
        is_new_update = is_new_run or update != seen.update
        seen.update, self._report = update, report
        seen.first_update = update if is_new_run else seen.first_update
        self._calls.begin_step() if optimizers else self._calls.after_backward()
        if not is_new_update:
            return
        if known := models():
            known = {"": next(iter(known.values()))} if len(known) == 1 else known
            earlier = set(map(id, self._models.values()))
            are_new = earlier.isdisjoint(map(id, known.values()))
            self._models = weakref.WeakValueDictionary(known)
            self._calls.set_models(self._models, are_new)
            self._saves.set_models(self._models, are_new)
        if is_new_run:
            self._loads.at_start(optimizers)
        was_following = self._loads.is_following
        self._loads.on_update()
        self._exchanges.on_update(known.values())
        seen.clock += 1
        self._judge_if_news(was_following or seen.silent_updates == ranks.LONG_SILENCE)

    def end_step(self) -> None:
        """A trainer's micro-batch has ended."""
        self._calls.end_step()

    @_guarded
    def on_recording(self, recording: Recording) -> None:
        seen = self.seen
        for each in recording.observations.labels:
            if each.endings:
                is_full = len(seen.endings) >= _MAX_ENDINGS  # then only a stop token is news
                seen.endings += (
                    [x for x in each.endings if x.has_stop][:1] if is_full else each.endings
                )
                seen.stop_tokens = each.stop_tokens
                seen.label_clocks.append(seen.clock)
                if each.node is not None and seen.loss_line is None:
                    seen.loss_line = Line("", *culprit(recording, each.node)[2:])

    @property
    def wants_recording(self) -> bool:
        return labels.needs_examples(self.seen)

    def pause(self) -> None:
        """Hook no module until the next step, since the steps are no longer heard of."""
        self._calls.pause()

    def finish(self, is_cut_short: bool) -> None:
        """Stop listening, and judge what had to wait for the end. Only the first call counts."""
        self.undo.close()
        if self.is_on and os.getpid() == self._process:
            self.is_on = False
            with warn_on_error("watch the job"):
                self._calls.finish()
                self.seen.has_ended = True
                self.seen.is_cut_short |= is_cut_short
                self._judge()
        self._report = None

    def _unhook(self) -> None:
        self._calls.pause()
        self._exchanges.undo.close()

    def _judge_if_news(self, is_due: bool) -> None:
        """Run the checks for a few updates after anything has happened, and not in the others."""
        seen = self.seen
        latest = (id(each[-1]) if each else 0 for each in (seen.evaluations, seen.loads))
        counts = (*latest, seen.saves.count, len(seen.endings))
        self._quiet = self._quiet + 1 if counts == self._last_counts else 0
        self._last_counts = counts
        if is_due or self._quiet <= validation.WAIT:
            self._judge()

    def _judge(self) -> None:
        for each in beside.diagnose(self.seen) if self._report else ():
            # By its line alone, since a script's models may get other names.
            finding = dataclasses.replace(each.finding, module="")
            if self._report is not None and is_new(finding, self._said):
                self._said.append(finding)
                self._report([each])


@contextlib.contextmanager
def watching_job() -> Iterator[None]:
    """Share a watcher for the length of the block, unless there is one."""
    watcher, has_ended = BesideWatcher(), False
    try:
        if BesideWatcher.shared is None:
            with warn_on_error("watch the job"):
                watcher.share()
        yield
        has_ended = True
    finally:
        watcher.finish(is_cut_short=not has_ended)
