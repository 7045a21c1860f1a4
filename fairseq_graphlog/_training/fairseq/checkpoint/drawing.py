"""Records one forward pass of a checkpoint, in eval mode so that LayerDrop skips nothing."""

from __future__ import annotations

import copy
import functools
import importlib.util
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Mapping, NamedTuple

import torch
from fairseq import utils
from fairseq.data import data_utils

from ...._capture.containers import find_tensors
from ...._capture.probe import Timing
from ...._capture.settings import Settings
from ...._data.graph import GraphData
from ...._data.messages import InputError, listed
from ...._patching import replaced
from ...._session import Session
from .. import compat
from ..adapter import collect_losses
from ..mixin import named_inputs
from .batches import real_batch, synthetic_batch
from .loading import LoadedCheckpoint, as_input_error, build, full_error_line, read_checkpoint
from .safety import no_saved_code, trusted
from .settings import task_name

# Validation would also decode and score, with tools that may not be installed.
_NO_SCORING = {"eval_bleu": False, "eval_wer": False, "eval_inference": False}
_MAX_LISTED = 8  # settings, in a note
_WITHOUT_DATA = "for a synthetic one, put the dictionaries beside the file and leave out --data"


class _Step(NamedTuple):
    """One forward pass, which has been tried once and is therefore warm."""

    run: Callable[[Any], Any]  # takes the batch
    extra_modules: Mapping[str, Any]
    notes: tuple[str, ...] = ()


def draw(
    path: Path, *, data: str | None, user_dir: str | None, overrides: Mapping[str, Any], trust: bool
) -> tuple[GraphData, int]:
    """Return the graph, and the number of updates that the checkpoint has had."""
    with as_input_error(f"could not import --user-dir {user_dir}"):
        utils.import_user_module(Namespace(user_dir=user_dir))
    with trusted() if trust else no_saved_code(overrides):
        return _draw(path, data, overrides)


def _draw(path: Path, data: str | None, overrides: Mapping[str, Any]) -> tuple[GraphData, int]:
    state = read_checkpoint(path, {**_NO_SCORING, **overrides})
    updates = int(state["optimizer_history"][-1]["num_updates"])
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), data_utils.numpy_seed(0):
        torch.manual_seed(0)
        loaded = build(path, state, data, scratch=Path(scratch))
        batch, note, advice = _batch_for(loaded, data)
        with as_input_error(f"the model of {path} did not run", advice):
            step = _find_working_step(loaded, batch, state.get("criterion"))
        graph = _record(loaded, step, batch)
    graph.notes = (*graph.notes, note, *step.notes)
    if loaded.dropped:
        names = listed(loaded.dropped, _MAX_LISTED)
        graph.notes += (f"Settings that this fairseq does not have were left out: {names}.",)
    graph.title = f"{path.name}, update {updates}"
    return graph, updates


def _batch_for(loaded: LoadedCheckpoint, data: str | None) -> tuple[Any, str, str]:
    """Return a batch, a note on where it is from, and advice in case it does not run."""
    cfg, task, model, folder, _ = loaded
    advice = f"for a real batch of task {task_name(cfg)}, pass its data as --data DIR"
    with as_input_error("could not build a synthetic batch", advice):
        synthetic = None if data else synthetic_batch(task, model)
    if synthetic is not None:
        note = "Run in eval mode on a synthetic batch, so the output statistics say little."
        return synthetic, note, advice
    failure = "cannot build a synthetic batch"
    if data:
        failure, advice = f"could not load a batch from {folder}", _WITHOUT_DATA
    with as_input_error(failure, advice):
        split, batch = real_batch(cfg, task, model)
    return batch, f"Run in eval mode on a batch of split {split}.", ""


def _record(loaded: LoadedCheckpoint, step: _Step, batch: Any) -> GraphData:
    results: list[Any] = []
    with collect_losses(step.extra_modules.get("criterion")) as losses:
        settings = Settings(
            timing=Timing.WARM,
            inputs=lambda: named_inputs(loaded.task, batch),
            outputs=lambda: losses or find_tensors(results[0]),
            extra_modules=step.extra_modules,
        )
        session = Session(loaded.model, settings)
        session.start(sys._getframe())
        try:
            results.append(step.run(batch))
        except Exception as error:
            session.stop(error)
            raise InputError(
                f"the model ran once, but not again ({full_error_line(error)})"
            ) from error
        return session.stop()


def _find_working_step(loaded: LoadedCheckpoint, batch: Any, criterion_weights: Any) -> _Step:
    """Try `valid_step`, then `train_step`, then the bare model; return the first that runs.

    The criterion is wanted since it picks a classifier's head, and applies an adaptive softmax.
    """
    cfg, task, model, *_ = loaded
    _stub_editdistance()
    errors = []
    for run_step in (_validate, _train_without_backward):
        try:
            criterion = task.build_criterion(compat.group(cfg, "criterion")).eval()
            if criterion_weights:
                criterion.load_state_dict(criterion_weights)
            run = functools.partial(run_step, task, model, criterion)
            step = _Step(run, {"criterion": criterion})
            step.run(copy.deepcopy(batch))
            return step
        except Exception as error:  # noqa: BLE001 - raised or noted below
            errors.append(error)
    if not batch.get("net_input"):
        raise errors[0]
    note = f"Drawn without its criterion, which raised {full_error_line(errors[0])}"
    step = _Step(functools.partial(_model_alone, model), {}, (note,))
    step.run(copy.deepcopy(batch))
    return step


def _validate(task: Any, model: Any, criterion: Any, batch: Any) -> Any:
    return {"loss": task.valid_step(batch, model, criterion)[0]}


def _train_without_backward(task: Any, model: Any, criterion: Any, batch: Any) -> Any:
    """Run `train_step` in eval mode, since some tasks set up their criterion only there."""
    optimizer = SimpleNamespace(backward=lambda loss: None)
    with replaced(model, "train", lambda mode=True: model):
        return {"loss": task.train_step(batch, model, criterion, optimizer, 0)[0]}


def _model_alone(model: Any, batch: Any) -> Any:
    return model(**batch["net_input"])


def _stub_editdistance() -> None:
    """Stub `editdistance` if it is missing. In eval mode, CTC uses it, but only for its log."""
    if "editdistance" not in sys.modules and importlib.util.find_spec("editdistance") is None:
        sys.modules["editdistance"] = SimpleNamespace(eval=lambda *texts: 0)  # type: ignore[assignment]
