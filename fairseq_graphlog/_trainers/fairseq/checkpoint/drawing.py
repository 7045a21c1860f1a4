"""Records one forward pass of a checkpoint, in eval mode so that LayerDrop skips nothing."""

from __future__ import annotations

import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any, Mapping

import torch
from fairseq import utils
from fairseq.data import data_utils

from ...._capture.containers import find_tensors
from ...._capture.settings import Settings
from ...._capture.step import Timing
from ...._data.errors import InputError
from ...._data.graph import GraphData
from ...._data.text import listed
from ...._session import Session
from ..losses import collect_losses
from ..mixin import named_inputs
from .batches import real_batch, synthetic_batch
from .building import LoadedCheckpoint, build
from .paths import task_name
from .reading import as_input_error, full_error_line, read_checkpoint
from .steps import Step, find_working_step

# Validation would also decode and score, with tools that may not be installed.
_NO_SCORING = {"eval_bleu": False, "eval_wer": False, "eval_inference": False}
_MAX_LISTED = 8
_WITHOUT_DATA = "for a synthetic one, put the dictionaries beside the file and leave out --data"


def draw(
    path: Path, data: str | None, user_dir: str | None, overrides: Mapping[str, Any]
) -> tuple[GraphData, int]:
    """Return the graph, and the number of updates that the checkpoint has had."""
    with as_input_error(f"could not import --user-dir {user_dir}"):
        utils.import_user_module(Namespace(user_dir=user_dir))
    state = read_checkpoint(path, {**_NO_SCORING, **overrides})
    updates = int(state["optimizer_history"][-1]["num_updates"])
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), data_utils.numpy_seed(0):
        torch.manual_seed(0)
        loaded = build(path, state, data, Path(scratch))
        batch, note, advice = _batch_for(loaded, data)
        with as_input_error(f"the model of {path} did not run", advice):
            step = find_working_step(loaded, batch, state.get("criterion"))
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


def _record(loaded: LoadedCheckpoint, step: Step, batch: Any) -> GraphData:
    results: list[Any] = []
    with collect_losses(step.companions.get("criterion")) as losses:
        settings = Settings(
            timing=Timing.WARM,
            inputs=lambda: named_inputs(loaded.task, batch),
            outputs=lambda: losses or find_tensors(results[0]),
            companions=step.companions,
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
