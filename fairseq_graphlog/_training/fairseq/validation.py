"""Has a job's own loop validate on one batch, for `check`."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

from fairseq import metrics
from fairseq.data.iterators import CountingIterator

from ..._data.findings import checked, not_checked
from ..._data.messages import listed
from ..._passes.training_call import Outcome
from ..._patching import intercepted
from . import compat
from .errors import error_finding

VALIDATION = "validation"


class Validation:
    """Holds the job's validation back until `begin`, and then cuts each subset to one batch."""

    def __init__(self, cfg: Any, trainer: Any) -> None:
        self._cfg, self._trainer = cfg, trainer
        self.is_on = not compat.setting(cfg, "dataset.disable_validation")
        self._has_stepped = False
        self._changes = contextlib.ExitStack()
        compat.change(cfg, {"dataset.disable_validation": True})

    def begin(self) -> None:
        """Make validation due after this update. fairseq validates whenever it is about to save."""
        due = {"dataset.validate_after_updates": 0, "checkpoint.save_interval_updates": 1}
        compat.change(self._cfg, {"dataset.disable_validation": False, **due})
        self._changes.enter_context(intercepted(self._trainer, "get_valid_iterator", self._cut))
        self._changes.enter_context(intercepted(self._trainer, "valid_step", self._step))

    def end(self, error: Exception | None) -> Outcome:
        """Return the outcome, given what the job's loop has raised since `begin`."""
        self._changes.close()
        if not self.is_on:
            return [], [not_checked(VALIDATION, "the job has it off", by_design=True)]
        if error is None and not self._has_stepped:
            return [], [not_checked(VALIDATION, "the job's loop ran none when it was due")]
        coverage = [checked(VALIDATION, "one batch")]
        if error is None:
            return [], coverage
        model, advice = self._trainer.get_model(), self._advice(error)
        return [error_finding(VALIDATION, error, model, advice=advice)], coverage

    def _cut(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        epoch_itr = original(*args, **kwargs)
        self._changes.enter_context(intercepted(epoch_itr, "next_epoch_itr", _first_batch))
        return epoch_itr

    def _step(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._has_stepped = True
        return result

    def _advice(self, error: Exception) -> str:
        metric = compat.setting(self._cfg, "checkpoint.best_checkpoint_metric")
        if not (self._has_stepped and isinstance(error, KeyError) and error.args == (metric,)):
            return ""
        names = listed([x for x in metrics.get_meters("valid") if not x.startswith("_")], 8)
        return f"That is the --best-checkpoint-metric, and validation yields only {names}"


def _first_batch(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return CountingIterator(list(itertools.islice(original(*args, **kwargs), 1)))
