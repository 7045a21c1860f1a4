"""Hears what is loaded into modules and optimizers, and follows a restored optimizer's rate."""

from __future__ import annotations

import difflib
import weakref
from typing import Any, Mapping, Sequence

from torch import Tensor, nn

from ..._capture.compat import private, wrappers
from ..._capture.compat.optimizers import StepCallers, scheduler_count
from ..._capture.tensors import shape_of
from ..._checks.checkpoints import is_open
from ..._data.beside import Beside, Load, Resume
from ..._data.updates import Line
from ..._log import stops_on_error
from ..._probes.updates.optimizers import learning_rates, saved_steps, steps_taken

_MAX_RESUMES, _MAX_COMPARED = 16, 1000
_guarded = stops_on_error("watch the checkpoints")


class Loads:
    """Fills in the loads and the resumes of a `Beside`."""

    def __init__(self, seen: Beside) -> None:
        self.is_on = True  # until a fault
        self._seen, self._callers = seen, StepCallers()
        self._open: dict[int, tuple[weakref.ref[Any], Resume]] = {}  # by the optimizer's id

    @_guarded
    def on_module(self, args: Sequence[Any], result: Any) -> None:
        module, state = args[:2]
        missing = getattr(result, "missing_keys", None)
        if missing is None or not isinstance(state, Mapping):
            return
        wanted = [name for name, _ in nn.Module.named_parameters(module)]
        if not wanted:
            return
        matched = len(set(wanted).difference(missing)) / len(wanted)
        if not matched and any(name in state for name, _ in nn.Module.named_buffers(module)):
            return
        with private.disable_torch_function():
            shapes = sorted(shape_of(x) or () for x in state.values() if isinstance(x, Tensor))
        keys, ending = [] if matched else list(map(str, state)), wanted[0].rpartition(".")[2]
        given = next((each for each in keys if each.endswith(ending)), "".join(keys[:1]))
        (example,) = difflib.get_close_matches(given, wanted[: _MAX_COMPARED if given else 1], 1, 0)
        plain = wrappers.unwrapped(module)
        load = Load(
            Line("load_state_dict", *self._callers.source_of()),
            id(plain),
            wrappers.class_name(type(plain)),
            self._seen.clock,
            matched,
            shapes=hash(tuple(shapes)),
            structure=hash((type(plain), len(wanted))),
            given=given,
            wanted=example,
        )
        # One weight at a time, as transformers loads them, would crowd out the others.
        follows_a_miss = any(not each.matched for each in list(self._seen.loads)[-2:])
        if len(state) != 1 or follows_a_miss or not matched:
            self._seen.loads.append(load)

    @_guarded
    def on_optimizer(self, args: Sequence[Any], _: object) -> None:
        optimizer, saved = args[:2]
        if (steps := saved_steps(saved)) != 0:
            line = Line("load_state_dict", *self._callers.source_of())
            rate = max(learning_rates([optimizer]), default=None)
            self._follow(optimizer, Resume(line, steps, rate))

    @_guarded
    def at_start(self, optimizers: Sequence[Any]) -> None:
        """A callback hears of no load before its training, but the optimizer has kept its count."""
        for each in () if self._seen.resumes else optimizers:
            if steps := steps_taken(each):
                # If the trainer has kept the count too, only a drop of the rate is evidence.
                self._follow(
                    each, Resume(Line(), steps if steps > 2 * self._seen.update else None, None)
                )

    @_guarded
    def on_update(self) -> None:
        for key, (reference, resume) in list(self._open.items()):
            if rates := learning_rates([reference()]):
                if not resume.updates:  # a script may step a new scheduler before its optimizer
                    resume.update = self._seen.update
                    resume.has_restored_schedule = scheduler_count(reference()) > 1
                resume.updates += 1
                resume.rates += [] if resume.rates[-1:] == [max(rates)] else [max(rates)]
            if not (rates and is_open(resume)):
                del self._open[key]

    @property
    def is_following(self) -> bool:
        return bool(self._open)

    def _follow(self, optimizer: Any, resume: Resume) -> None:
        resumes = self._seen.resumes
        if (earlier := self._open.get(id(optimizer))) and not earlier[1].updates:
            resume.line = earlier[1].line  # accelerate loads the state again, to move it
            resumes[:] = [each for each in resumes if each is not earlier[1]]
        if len(resumes) < _MAX_RESUMES:
            resumes.append(resume)
            self._open[id(optimizer)] = weakref.ref(optimizer), resume
