"""Has a job's own loop validate on one batch, for `check`."""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any, Mapping

from fairseq import metrics
from fairseq.data.iterators import CountingIterator
from torch import Tensor

from ..._checks.gradients import no_gradient
from ..._checks.problems import shortened
from ..._data.findings import Diagnosis, Finding, checked, not_checked
from ..._data.graph import Status
from ..._data.messages import listed
from ..._passes.training_call import Outcome
from ..._patching import intercepted
from ..._probes.summaries import Reading
from . import compat
from .errors import error_finding

VALIDATION = "validation"


class Validation:
    """Holds the job's validation back until `begin`, and then cuts each subset to one batch."""

    def __init__(self, cfg: Any, trainer: Any) -> None:
        self._cfg, self._trainer = cfg, trainer
        self.is_on = not compat.setting(cfg, "dataset.disable_validation")
        self._has_stepped = self.has_spoilt_model = False
        self._trainable: list[tuple[str, Tensor]] = []
        self._not_finite: dict[str, None] = {}  # the names of such metrics
        self._changes = contextlib.ExitStack()
        compat.change(cfg, {"dataset.disable_validation": True})

    def begin(self) -> None:
        """Make validation due after this update. fairseq validates whenever it is about to save."""
        weights = self._trainer.get_model().named_parameters()
        self._trainable = [(name, weight) for name, weight in weights if weight.requires_grad]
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
        model, findings = self._trainer.get_model(), []
        if error is not None:
            findings.append(error_finding(VALIDATION, error, model, advice=self._advice(error)))
        for name in self._not_finite:
            message = f"validation gives NaN or infinity for its `{name}`, though training does not"
            findings.append(Diagnosis(Finding(Status.NAN.value, "", "", "", message)))
        if frozen := [name for name, weight in self._trainable if not weight.requires_grad]:
            message = f"validation leaves {shortened(frozen)} frozen, so it trains no further"
            finding = Finding(no_gradient.kind, "", "", "", message, affected=tuple(frozen))
            findings.append(Diagnosis(finding))
        try:
            model.train()
        except Exception as raised:  # noqa: BLE001 - it is reported
            self.has_spoilt_model = True
            findings.append(error_finding("training after validation", raised, model))
        return findings, [checked(VALIDATION, "one batch")]

    def _cut(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        epoch_itr = original(*args, **kwargs)
        self._changes.enter_context(intercepted(epoch_itr, "next_epoch_itr", _first_batch))
        return epoch_itr

    def _step(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._has_stepped = True
        for name in ("loss", compat.setting(self._cfg, "checkpoint.best_checkpoint_metric")):
            value = Reading(result.get(name)).value() if isinstance(result, Mapping) else None
            if not math.isfinite(value or 0):
                self._not_finite[name] = None
        return result

    def _advice(self, error: Exception) -> str:
        metric = compat.setting(self._cfg, "checkpoint.best_checkpoint_metric")
        if not (self._has_stepped and isinstance(error, KeyError) and error.args == (metric,)):
            return ""
        names = listed([x for x in metrics.get_meters("valid") if not x.startswith("_")], 8)
        return f"That is the --best-checkpoint-metric, and validation yields only {names}"


def _first_batch(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return CountingIterator(list(itertools.islice(original(*args, **kwargs), 1)))
