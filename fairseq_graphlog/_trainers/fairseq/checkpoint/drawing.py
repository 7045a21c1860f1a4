"""Records one forward pass of a checkpoint, in eval mode: LayerDrop then skips nothing."""

from __future__ import annotations

import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from fairseq import utils
from fairseq.data import data_utils

from ...._capture.containers import find_tensors
from ...._capture.settings import Settings, Timing
from ...._data.errors import InputError
from ...._data.graph import GraphData
from ...._session import Session
from ..losses import losses_of
from ..mixin import named_inputs
from .batches import made_up_batch, real_batch
from .building import Built, build
from .moving import task_name
from .reading import explained, in_one_line, read_checkpoint
from .steps import Step, working_step

# Validation would also search for translations or transcripts, with tools that may be missing.
_NO_SCORING = {"eval_bleu": False, "eval_wer": False, "eval_inference": False}
_MOST_NAMED = 8
_WITHOUT_DATA = "for a made-up one, put the dictionaries beside the file and leave out --data"


def draw(
    path: Path, data: str | None, user_dir: str | None, overrides: Mapping[str, Any]
) -> tuple[GraphData, int]:
    """Return the graph, and the number of updates that the checkpoint has had."""
    with explained(f"could not import --user-dir {user_dir}"):
        utils.import_user_module(Namespace(user_dir=user_dir))
    state = read_checkpoint(path, {**_NO_SCORING, **overrides})
    updates = int(state["optimizer_history"][-1]["num_updates"])
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad(), data_utils.numpy_seed(0):
        torch.manual_seed(0)
        built = build(path, state, data, Path(scratch))
        batch, note, advice = _batch_for(built, data)
        with explained(f"the model of {path} did not run", advice):
            step = working_step(built, batch, state.get("criterion"))
        graph = _record(built, step, batch)
    graph.notes = (*graph.notes, note, *step.notes, *_dropped_note(built.dropped))
    graph.title = f"{path.name}, update {updates}"
    return graph, updates


def _dropped_note(names: list[str]) -> Iterator[str]:
    if names:
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        listed = ", ".join(names[:_MOST_NAMED])
        yield f"Settings that this fairseq does not have were left out: {listed}{more}."


def _batch_for(built: Built, data: str | None) -> tuple[Any, str, str]:
    """Return a batch, a note on where it is from, and advice in case it does not run."""
    cfg, task, model, folder, _ = built
    advice = f"for a real batch of task {task_name(cfg)}, pass its data as --data DIR"
    with explained("could not make up a batch", advice):
        made_up = None if data else made_up_batch(task, model)
    if made_up is not None:
        note = "Run in eval mode on a made-up batch, so the statistics of outputs say little."
        return made_up, note, advice
    failure = "cannot make up a batch"
    if data:
        failure, advice = f"could not load a batch from {folder}", _WITHOUT_DATA
    with explained(failure, advice):
        split, batch = real_batch(cfg, task, model)
    return batch, f"Run in eval mode on a batch of split {split}.", ""


def _record(built: Built, step: Step, batch: Any) -> GraphData:
    results: list[Any] = []
    with losses_of(step.companions.get("criterion")) as losses:
        settings = Settings(
            timing=Timing.WARM,
            inputs=lambda: named_inputs(built.task, batch),
            outputs=lambda: losses or find_tensors(results[0]),
            companions=step.companions,
        )
        session = Session(built.model, settings)
        session.start(sys._getframe())
        try:
            results.append(step.run(batch))
        except Exception as error:
            session.stop(error)
            raise InputError(f"the model ran once, but not again ({in_one_line(error)})") from error
        return session.stop()
