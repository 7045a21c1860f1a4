"""Finds a way to run a checkpoint's model, through its criterion if possible.

The criterion picks a classifier's head, and applies an adaptive softmax.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.util
import sys
from types import SimpleNamespace
from typing import Any, Callable, Iterator, Mapping, NamedTuple

from ...guarded import replaced
from .. import compat
from .building import LoadedCheckpoint
from .reading import full_error_line


class Step(NamedTuple):
    """One forward pass, which has been tried once and is therefore warm."""

    run: Callable[[Any], Any]  # takes the batch
    companions: Mapping[str, Any]
    notes: tuple[str, ...] = ()


def find_working_step(loaded: LoadedCheckpoint, batch: Any, criterion_weights: Any) -> Step:
    """Try `valid_step`, then `train_step`, then the bare model; return the first that runs."""
    cfg, task, model, *_ = loaded
    errors = []
    for run_step in (_validate, _train_without_backward):
        try:
            criterion = task.build_criterion(compat.group(cfg, "criterion")).eval()
            if criterion_weights:
                criterion.load_state_dict(criterion_weights)
            step = Step(
                functools.partial(run_step, task, model, criterion), {"criterion": criterion}
            )
            step.run(copy.deepcopy(batch))
            return step
        except Exception as error:  # noqa: BLE001 - raised or noted below
            errors.append(error)
    if not batch.get("net_input"):
        raise errors[0]
    note = f"Drawn without its criterion, which raised {full_error_line(errors[0])}"
    step = Step(functools.partial(_model_alone, model), {}, (note,))
    step.run(copy.deepcopy(batch))
    return step


def _validate(task: Any, model: Any, criterion: Any, batch: Any) -> Any:
    with _stub_editdistance():
        return {"loss": task.valid_step(batch, model, criterion)[0]}


def _train_without_backward(task: Any, model: Any, criterion: Any, batch: Any) -> Any:
    """Run `train_step` in eval mode, since some tasks set up their criterion only there."""
    optimizer = SimpleNamespace(backward=lambda loss: None)
    with replaced(model, "train", lambda mode=True: model), _stub_editdistance():
        return {"loss": task.train_step(batch, model, criterion, optimizer, 0)[0]}


def _model_alone(model: Any, batch: Any) -> Any:
    return model(**batch["net_input"])


@contextlib.contextmanager
def _stub_editdistance() -> Iterator[None]:
    """Stub `editdistance` if it is missing. In eval mode, CTC uses it, but only for its log."""
    with contextlib.ExitStack() as undo:
        if "editdistance" not in sys.modules and importlib.util.find_spec("editdistance") is None:
            sys.modules["editdistance"] = SimpleNamespace(eval=lambda *texts: 0)  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "editdistance")
        yield
