"""Saves a checkpoint for `check`, and compares the model that is loaded from it with the job's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import shutil
import tempfile
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from ..._capture.compat import private
from ..._capture.containers import SCALARS, Contents, contents_of
from ..._checks.checkpoints import KIND
from ..._checks.problems import Culprit, diagnosis, shortened
from ..._data.findings import Coverage, Diagnosis, checked, not_checked
from ..._data.graph import Kind
from ..._data.messages import is_out_of_memory, one_line
from ..._data.recording import Recording
from ..._data.walk import upstream_of
from ..._passes.compare.comparison import Comparison
from ..._passes.compare.explanation import by
from ..._passes.compare.judgement import find_randomness, judge
from ..._passes.compare.samples import Subject
from ..._passes.numerics import max_difference, precision_of
from ..._passes.sandbox import ModelRaised, Runner, is_dense, sandbox
from ..._passes.training_call import Outcome, Question
from ..._patching import intercepted
from . import compat
from .errors import error_finding

SAVING = "saving"
_ONLY_THE_LAST = {
    "checkpoint.no_save": False,
    "checkpoint.no_last_checkpoints": False,
    "checkpoint.no_epoch_checkpoints": True,
    "checkpoint.save_interval_updates": 0,
    "checkpoint.checkpoint_suffix": "",
}
_FULL_DISK = 1 << 26  # bytes that may be left when a write fails for lack of room
_SAFE_LOADING = not_checked(
    "loading by torch's default",
    "the check passed weights_only=False for its own checkpoint; "
    "to resume or generate, the job needs TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1",
    by_design=True,
)


def reload(
    trainer: Any, epoch_itr: Any, checkpoints: Any, sample: Any
) -> tuple[Outcome, list[Question]]:
    """Save and load with the job's `checkpoint_utils`. The question compares the two models."""
    model, cfg, supplied = trainer.get_model(), compat.config_of(trainer), []
    with tempfile.TemporaryDirectory() as folder:
        path, what = os.path.join(folder, "checkpoint_last.pt"), "saving a checkpoint"
        compat.change(cfg, {**_ONLY_THE_LAST, "checkpoint.save_dir": folder})

        def load(original: Any, file: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(file, *args, **kwargs)
            except pickle.UnpicklingError:
                if getattr(file, "name", file) != path:  # only this file is known to be safe
                    raise
            supplied.append(_SAFE_LOADING)
            return original(path, *args, **{**kwargs, "weights_only": False})

        try:
            checkpoints.save_checkpoint(compat.group(cfg, "checkpoint"), trainer, epoch_itr, None)
            what = "restoring the optimizer's state"
            trainer.optimizer.load_state_dict(trainer.optimizer.state_dict())
            what = "loading the checkpoint into a fresh model"
            with intercepted(torch, "load", load):
                (fresh,), *_ = checkpoints.load_model_ensemble_and_task([path], task=trainer.task)
            weight = next(model.parameters())
            is_cast = compat.setting(cfg, "common.fp16") or compat.setting(cfg, "common.bf16")
            fresh.to(weight.device, weight.dtype if is_cast else None)
        except Exception as error:  # noqa: BLE001 - it is reported
            is_refused = isinstance(error, pickle.UnpicklingError)
            if is_refused or is_out_of_memory(error) or shutil.disk_usage(folder).free < _FULL_DISK:
                return ([], [not_checked(SAVING, f"{what} raised {one_line(error)}")]), []
            finding = error_finding(what, error, model, kind=KIND)
            return ([finding], [checked(SAVING, "one checkpoint")]), []
    compat.unfuse(model, fresh)
    return ([], supplied), [Question(SAVING, functools.partial(_ask, trainer, sample, fresh))]


def _ask(trainer: Any, sample: Any, fresh: nn.Module, runner: Runner, *_: object) -> Outcome:
    """If the models differ, try again once the job has set on both what it sets for a call."""
    outcome = _compare(fresh, runner)
    if not outcome[0]:
        return outcome
    both: tuple[Any, Any] = runner.model, fresh
    for model in both:
        with contextlib.suppress(Exception), torch.no_grad():
            model.set_num_updates(trainer.get_num_updates())
            batch = compat.prepared_batch(trainer._prepare_sample(sample))
            trainer.task.valid_step(batch, model, trainer.get_criterion())
    return _compare(fresh, runner)


def _compare(fresh: nn.Module, runner: Runner) -> Outcome:
    name = next(name for name, x in runner.model.named_modules() if x is runner.call.model)
    loaded = Runner(fresh, dataclasses.replace(runner.call, model=fresh.get_submodule(name)))
    how = "a fresh model, loaded from one checkpoint, against the trained one"
    try:
        comparison = Comparison(Subject(loaded), Subject(runner), None)
        found = _problem(comparison, runner, loaded)
    except ModelRaised as raised:
        if is_out_of_memory(raised.error):
            return [], [not_checked(SAVING, f"the fresh model raised {raised}")]
        what = "the model that was loaded from a checkpoint"
        return [error_finding(what, raised.error, fresh, kind=KIND)], [checked(SAVING, how)]
    if isinstance(found, Coverage):
        return [], [found]
    return found, [checked(SAVING, f"{how}, to within {comparison.tolerance:g}")]


def _problem(comparison: Comparison, trained: Runner, loaded: Runner) -> list[Diagnosis] | Coverage:
    """Return the finding, if any, or say why a difference need not be the checkpoint's fault."""
    recording = comparison.candidate.result.recording
    size = max((each.difference for each in comparison.outputs), default=0)
    if not size and not comparison.differs:
        return []
    before, after = dict(_tensors(trained.model)), dict(_tensors(loaded.model))
    # A cache, such as a causal mask, has grown in training.
    alike = (name for name, x in before.items() if name in after and after[name].shape == x.shape)
    changed = [x for x in alike if not before[x].equal(after[x].to(before[x]))]
    read = set(_names_read(recording))
    lost = [name for name in changed if name in read]
    place, where = Culprit("".join(lost[:1]).rpartition(".")[0]), ""
    # Two updates of a warm-up move a weight too little for the scores to leave the tolerance.
    if not any(before[name].requires_grad for name in lost):
        judgement = judge(comparison)
        if judgement.explanation is None or judgement.is_rounding:
            return []
        if not lost and find_randomness(comparison):
            return not_checked(SAVING, "the model is random even in eval mode")
        if _has_memory(loaded):
            return not_checked(SAVING, "the model's scores depend on its earlier batches")
        if judgement.explanation.op is not None:
            place = judgement.explanation.place
            where = f", first at {place.text}"
            # A recording has no names for what a list holds.
            unlisted = (x for x in changed if x not in trained.model.state_dict())
            lost = lost or [name for name in unlisted if name.startswith(f"{place.module}.")]
    problem = f"a fresh model that loads the checkpoint differs {by(size)} (relative RMS){where}"
    if lost:
        problem = f"saving and loading loses {shortened(lost)}: {problem}"
    advice = "Keep all state in parameters or persistent buffers, and load all of `state_dict`"
    return [diagnosis(recording, KIND, place, message=f"{problem}. {advice}", affected=lost)]


def _names_read(recording: Recording) -> Iterator[str]:
    """Yield the names of the tensors that the outputs depend on."""
    nodes = recording.nodes
    outputs = (index for index, node in enumerate(nodes) if node.kind is Kind.OUTPUT)
    for node in map(nodes.__getitem__, upstream_of(nodes, outputs)):
        if node.kind in (Kind.PARAMETER, Kind.CONSTANT) and node.module is not None:
            yield node.parameter or f"{node.module}.{node.name}".lstrip(".")


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's tensors, also those of plain attributes and of layers in plain lists."""
    pending: list[tuple[str, Any]] = [("", model)]
    seen = set()
    for path, item in pending:
        if isinstance(item, Tensor) and is_dense(item):
            yield path[1:], item
        elif isinstance(item, (nn.Module, list, tuple, dict)) and id(item) not in seen:
            seen.add(id(item))
            inside = _attributes(item) if isinstance(item, nn.Module) else contents_of(item)
            pending += [(f"{path}.{key}", x) for key, x in inside if type(x) not in SCALARS]


def _attributes(module: nn.Module) -> Contents:
    own = (module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    plain = ((name, getattr(module, name)) for name in private.own_names(vars(module)))
    return itertools.chain(*own, module.named_children(), plain)


def _has_memory(runner: Runner) -> bool:
    """Tell whether a call in eval mode changes the next one's scores, as in Transformer-XL."""
    before = runner.run(runner.inputs)
    with sandbox(nn.Module()), torch.no_grad():  # restores only the random generators
        runner.model.eval()
        runner.call_with(runner.inputs)[0]()
    after = runner.run(runner.inputs).outputs
    changes = (max_difference(x, after.get(name, x)) for name, x in before.outputs.items())
    return max(changes, default=0) > precision_of(before.recording.nodes).rounding
