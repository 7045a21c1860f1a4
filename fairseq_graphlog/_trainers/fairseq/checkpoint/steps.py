"""Finds a way to run a checkpoint's model, through its criterion if it can be done.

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
from .building import Built
from .reading import in_one_line


class Step(NamedTuple):
    """One forward pass, which has been tried once and is therefore warm."""

    run: Callable[[Any], Any]  # takes the batch
    companions: Mapping[str, Any]
    notes: tuple[str, ...] = ()


def working_step(built: Built, batch: Any, criterion_weights: Any) -> Step:
    cfg, task, model, *_ = built
    errors = []
    for way in (_validate, _train_without_learning):
        try:
            criterion = task.build_criterion(compat.group(cfg, "criterion")).eval()
            if criterion_weights:
                criterion.load_state_dict(criterion_weights)
            step = Step(functools.partial(way, task, model, criterion), {"criterion": criterion})
            step.run(copy.deepcopy(batch))
            return step
        except Exception as error:  # noqa: BLE001 - raised or noted below
            errors.append(error)
    if not batch.get("net_input"):
        raise errors[0]
    note = f"Drawn without its criterion, which raised {in_one_line(errors[0])}"
    step = Step(functools.partial(_model_alone, model), {}, (note,))
    step.run(copy.deepcopy(batch))
    return step


def _validate(task: Any, model: Any, criterion: Any, batch: Any) -> Any:
    with _word_errors_uncounted():
        return {"loss": task.valid_step(batch, model, criterion)[0]}


def _train_without_learning(task: Any, model: Any, criterion: Any, batch: Any) -> Any:
    """Some tasks set their criterion up only in `train_step`."""
    optimizer = SimpleNamespace(backward=lambda loss: None)
    with replaced(model, "train", lambda mode=True: model), _word_errors_uncounted():
        return {"loss": task.train_step(batch, model, criterion, optimizer, 0)[0]}


def _model_alone(model: Any, batch: Any) -> Any:
    return model(**batch["net_input"])


@contextlib.contextmanager
def _word_errors_uncounted() -> Iterator[None]:
    """In eval mode CTC counts errors for its log, with a package that fairseq does not install."""
    with contextlib.ExitStack() as stand_in:
        if "editdistance" not in sys.modules and importlib.util.find_spec("editdistance") is None:
            sys.modules["editdistance"] = SimpleNamespace(eval=lambda *texts: 0)  # type: ignore[assignment]
            stand_in.callback(sys.modules.pop, "editdistance")
        yield
