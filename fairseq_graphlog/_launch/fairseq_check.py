"""Turns a job on fairseq into a dry run on one device, in the job's own `main`, loop and Trainer.

The job is taken over when it has loaded its checkpoint. After the last update, its loop validates,
and is stopped when it is about to save or to go on training.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import os
import sys
import traceback
from typing import Any, Callable, NamedTuple, NoReturn

import torch
from fairseq import checkpoint_utils, distributed_utils, options
from fairseq import trainer as trainer_module
from fairseq.file_io import PathManager
from torch import distributed

from .._capture.scopes.code import is_library, location_of
from .._data.findings import Finding, not_checked
from .._data.messages import InputError
from .._passes.training_call import Outcome
from .._patching import intercepted, replaced, wrap
from .._training.fairseq import autoinstall, compat, install
from .._training.fairseq.adapter import FairseqAdapter
from .._training.fairseq.decoding import decoding_question
from .._training.fairseq.leaks import ModelCall
from .._training.fairseq.saving import reload
from .._training.fairseq.validation import Validation
from .command import FairseqCommand
from .dry_run import MAX_STEPS, DryRun
from .verdict import Verdict

_ONE_QUIET_DEVICE = {
    "common.log_graph": False,
    "common.log_graph_at": None,
    "common.log_format": "none",
    "common.tensorboard_logdir": None,
    "common.wandb_project": None,
    "common.aim_repo": None,
    "common.azureml_logging": False,
    "checkpoint.no_save": True,
    "checkpoint.write_checkpoints_asynchronously": False,
    "optimization.use_bmuf": False,
    "distributed_training.distributed_world_size": 1,
    "distributed_training.distributed_rank": 0,
    "distributed_training.distributed_init_method": None,
    "distributed_training.nprocs_per_node": 1,
    "distributed_training.zero_sharding": "none",
    "distributed_training.cpu_offload": False,
}
# These change only once the learning rate's schedule has read them.
_GOING_ON = {
    "optimization.max_update": 0,
    "optimization.stop_time_hours": 0,
    **compat.NO_MINIMUM_LR,
}
# What the dry run uses of a Trainer, which may be a project's own.
_TRAINER = (
    *("task", "train_step", "_prepare_sample", "zero_grad", "get_model", "get_criterion"),
    *("get_num_updates", "get_valid_iterator", "valid_step", "save_checkpoint"),
)
_CHECKPOINT_UTILS = ("load_checkpoint", "save_checkpoint", "load_model_ensemble_and_task")
_AS_UNDER_TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
# The job may name a cluster's network interface, which this machine lacks.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
_LAST = "checkpoint_last.pt"  # also the default of --restore-file


class Launcher(NamedTuple):
    """What the dry run needs of the process, which follows the job until it is taken over."""

    verdict: Verdict
    keep_first_rank: Callable[[], None]  # on any other, it never returns
    has_trained: Callable[[], bool]
    take_over: Callable[[], None]
    deliver: Callable[[Verdict], NoReturn]


def replace_training(launcher: Launcher) -> None:
    """Have any `main` that trains end in a verdict."""

    def call_main(original: Any, cfg: Any, main: Any, *args: Any, **kwargs: Any) -> Any:
        if compat.setting(cfg, "common_eval.path"):  # it generates or evaluates
            return original(cfg, main, *args, **kwargs)
        launcher.keep_first_rank()
        return _Main(launcher, cfg, main).run(kwargs)

    def parse(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            if error.args or FairseqCommand(False, sys.argv[1:]).names_architecture:
                raise
            launcher.deliver(Verdict(error=InputError("the command names no model; add --arch")))

    autoinstall.install()  # first, or under --log-graph it would wrap `main` before we see it
    wrap(distributed_utils, "call_main", call_main)
    wrap(options, "parse_args_and_arch", parse)


class _Main:
    """One call of a job's `main`."""

    def __init__(self, launcher: Launcher, cfg: Any, main: Any) -> None:
        self._launcher, self._cfg, self._main = launcher, cfg, main
        # A project that has copied the Trainer may have copied this module too.
        own = getattr(inspect.unwrap(main), "__globals__", {}).get("checkpoint_utils")
        is_whole = all(hasattr(own, each) for each in _CHECKPOINT_UTILS)
        self._checkpoints = own if is_whole else checkpoint_utils
        is_sharded = compat.setting(cfg, "distributed_training.ddp_backend") == "fully_sharded"
        self._has_shards = is_sharded and bool(
            compat.setting(cfg, "distributed_training.use_sharded_state")
        )
        self._loop: _Loop | None = None

    def run(self, more: dict[str, Any]) -> Any:
        """Keep any error, which hydra would swallow or turn into its own exit."""
        verdict = self._launcher.verdict
        if "LOGLEVEL" not in os.environ:  # fairseq logs its whole config and model
            logging.disable(logging.INFO)
        try:
            _restrict_to_dry_run(self._cfg, verdict)
            with intercepted(self._checkpoints, "load_checkpoint", self._load):
                result = self._main(self._cfg, **more)
        except Exception as error:
            if self._loop is not None:
                self._loop.end(error)
            if self._launcher.has_trained():
                raise
            verdict.error = error
            self._launcher.deliver(verdict)
        if self._loop is not None:
            self._loop.end(None)
        return result

    def _load(self, original: Any, settings: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # Which file fairseq picks differs between versions, so see what it asks the trainer for.
        verdict = self._launcher.verdict
        report = functools.partial(_load_file, verdict, settings, trainer, self._has_shards)
        with intercepted(trainer, "load_checkpoint", report):
            result = original(settings, trainer, *args, **kwargs)
        is_known = isinstance(result, tuple) and all(hasattr(trainer, x) for x in _TRAINER)
        if is_known and self._loop is None:
            self._launcher.take_over()
            install.hook_choosers.clear()
            self._loop = _Loop(self._launcher, trainer, result[1], self._checkpoints)
        return result


class _Loop:
    """Follows the job's training loop, from its first update to the verdict."""

    def __init__(self, launcher: Launcher, trainer: Any, epoch_itr: Any, checkpoints: Any) -> None:
        self._launcher, self._trainer, self._epoch_itr = launcher, trainer, epoch_itr
        self._checkpoints = checkpoints
        verdict, cfg = launcher.verdict, compat.config_of(trainer)
        # A second batch shows what accumulating does, and more would only take time.
        batches = [min(x, 2) for x in compat.setting(cfg, "optimization.update_freq") or [1]]
        compat.change(cfg, {**_GOING_ON, "optimization.update_freq": batches})
        if epochs := compat.setting(cfg, "optimization.max_epoch"):
            enough = max(epochs, epoch_itr.next_epoch_idx + MAX_STEPS)
            compat.change(cfg, {"optimization.max_epoch": enough})
        self._first, self._dry_run = trainer.get_num_updates(), DryRun(verdict)
        self._adapter = FairseqAdapter(self._dry_run.new_monitor(), verdict.unused_breaks_ddp)
        self._call, self._validation = ModelCall(trainer), Validation(cfg, trainer)
        # The adapter stands in for this class only where fairseq's own Trainer looks it up.
        own = inspect.unwrap(type(trainer).train_step).__globals__
        if own is not vars(trainer_module) and own.get("NanDetector") is trainer_module.NanDetector:
            own["NanDetector"] = lambda *args, **more: trainer_module.NanDetector(*args, **more)
        self._sample: Any = None
        self._is_validating = False
        self._changes = contextlib.ExitStack()
        self._changes.enter_context(intercepted(trainer, "train_step", self._train_step))
        self._changes.enter_context(replaced(checkpoints, "save_checkpoint", self._end_validation))

    def _train_step(self, original: Any, samples: Any, *args: Any, **kwargs: Any) -> Any:
        self._end_validation()
        trainer, dry_run, first = self._trainer, self._dry_run, self._first
        if self._sample is None:
            self._sample = samples[0] if isinstance(samples, list) else samples
        if not args and "raise_oom" in inspect.signature(original).parameters:
            kwargs["raise_oom"] = True
        step = functools.partial(original, samples, *args, **kwargs)
        with contextlib.ExitStack() as changes:
            changes.enter_context(self._call.awaited())
            changes.enter_context(replaced(trainer, "train_step", original))  # --amp calls it again
            # On an error the trainer saves crash.pt, whatever --no-save says.
            changes.enter_context(replaced(trainer, "save_checkpoint", lambda *_, **__: None))
            try:
                result = self._adapter.train_step(trainer, samples, step)
            except Exception as error:  # noqa: BLE001 - the job's loop may swallow it
                self.end(error)
        dry_run.made = trainer.get_num_updates() - first  # whatever its optimizer is
        if dry_run.is_done:
            if not self._validation.is_on:
                self.end(None)
            self._is_validating = True
            self._validation.begin()
        return result

    def _end_validation(self, *_: Any, **__: Any) -> None:
        if self._is_validating:
            self.end(None)

    def end(self, error: Exception | None) -> NoReturn:
        """Give the verdict. A NaN, and an error in validation, become findings."""
        verdict = self._launcher.verdict
        self._changes.close()
        if error is None or self._is_validating:
            try:
                why = f"fairseq took {self._dry_run.tried} steps"
                self._dry_run.conclude(why, lambda: self._ask(error))
            except Exception as fault:  # noqa: BLE001 - reported by the command
                verdict.error = fault
        elif isinstance(error, FloatingPointError):
            verdict.stop_at_nan(error)
        else:
            verdict.error = error
        self._launcher.deliver(verdict)

    def _ask(self, error: Exception | None) -> Outcome:
        """Check the rest of the job's life. Decoding comes last, since it changes the model."""
        trainer = self._trainer
        validated = self._validation.end(error)
        if self._validation.has_spoilt_model:
            rest = not_checked("leaks, saving and decoding", "the model no longer trains")
            return validated[0], [*validated[1], rest]
        trainer.zero_grad()
        reloaded, questions = reload(trainer, self._epoch_itr, self._checkpoints, self._sample)
        asked = self._call.leaks([*questions, decoding_question(trainer, self._sample)])
        return asked[0] + validated[0] + reloaded[0], asked[1] + validated[1] + reloaded[1]


def _restrict_to_dry_run(cfg: Any, verdict: Verdict) -> None:
    """Change the settings so that the job runs on one device and saves nothing."""
    ranks = compat.group(cfg, "distributed_training")
    is_split = (compat.setting(cfg, "common.model_parallel_size") or 1) > 1
    is_split |= bool(compat.setting(cfg, "distributed_training.pipeline_model_parallel"))
    if is_split or compat.setting(cfg, "common.tpu"):
        raise InputError("it needs a model that runs on one CPU or GPU, not split or on a TPU")
    count = max(ranks.distributed_world_size, int(os.environ.get("WORLD_SIZE", 1)))
    if count > 1:
        what = f"communication between the {count} devices"
        verdict.not_checked(what, "the check ran on one", by_design=True)
        verdict.unused_breaks_ddp = _needs_every_gradient(cfg)
    if distributed.is_available():
        on_gpu = torch.cuda.is_available() and not compat.setting(cfg, "common.cpu")
        is_launched = "WORLD_SIZE" in os.environ or ranks.distributed_init_method
        if count > 1 or is_launched or ranks.distributed_port > 0:
            _make_group(on_gpu)
        else:
            _make_group_on_demand(on_gpu, verdict)
    compat.change(cfg, _ONE_QUIET_DEVICE)
    if ranks.ddp_backend == "fully_sharded":  # the leak passes need whole weights
        ranks.ddp_backend = "legacy_ddp"


def _needs_every_gradient(cfg: Any) -> bool:
    """Tell whether, on several devices, the job would fail at a weight that gets no gradient."""
    ranks = compat.group(cfg, "distributed_training")
    is_torchs = str(ranks.ddp_backend) in ("c10d", "pytorch_ddp")
    is_wrapped = not compat.setting(cfg, "optimization.use_bmuf")
    is_wrapped &= str(compat.setting(cfg, "distributed_training.distributed_wrapper")) != "SlowMo"
    finds_unused = compat.setting(cfg, "distributed_training.find_unused_parameters")
    return is_torchs and is_wrapped and not finds_unused


def _make_group(on_gpu: bool) -> None:
    """Make a process group of one, unless there is one."""
    if not distributed.is_initialized():
        os.environ.update({**_AS_UNDER_TORCHRUN, **_LOOPBACK})
        backend = "nccl" if on_gpu and distributed.is_nccl_available() else "gloo"
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group(backend, store=store, rank=0, world_size=1)


def _make_group_on_demand(on_gpu: bool, verdict: Verdict) -> None:
    """A job of one process has no group. It may be meant for more, so make one, and say so."""

    def default_group(original: Callable[[], Any]) -> Any:
        if not distributed.is_initialized():
            frames = (x for x in traceback.extract_stack() if not is_library(x.filename))
            places = [location_of(x.filename, x.lineno or 0, {}) for x in frames]
            # Name the caller of fairseq's own helpers.
            *_, place = (x for x in places if not x.startswith("fairseq/distributed"))
            why = f"a job of one process has none; the check made one when {place} asked for it"
            verdict.not_checked("a start without a process group", why)
            _make_group(on_gpu)
        return original()

    wrap(distributed.distributed_c10d, "_get_default_group", default_group)


def _load_file(
    verdict: Verdict,
    settings: Any,
    trainer: Any,
    has_shards: bool,
    original: Any,
    filename: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    state = original(filename, *args, **kwargs)
    option = _option_that_named(filename, settings)
    # The check runs unsharded, so it is not given the name that the job's first rank would be.
    is_shard = has_shards and filename != getattr(settings, "finetune_from_model", None)
    is_shard = is_shard and option != "--continue-once"
    wanted = filename.replace(".pt", "-shard0.pt") if is_shard else filename
    if PathManager.isfile(filename):
        is_reset = kwargs.get("reset_optimizer", any(args[:1]))
        what = "without its optimizer" if is_reset else f"at update {trainer.get_num_updates():,}"
        verdict.start = f"Loaded: {_absolute(filename)} ({what})."
    else:
        verdict.start = f"Started afresh: there is no {_absolute(filename)}."
    if not PathManager.isfile(wanted):
        if option:
            verdict.add(_missing(option, wanted, settings))
    elif is_shard:
        verdict.not_checked(_absolute(wanted), "the check cannot load a checkpoint in shards")
    return state


def _option_that_named(filename: str, settings: Any) -> str | None:
    """Return the option that asked for this file, or None for the job's own last checkpoint."""
    suffix = getattr(settings, "checkpoint_suffix", None) or ""
    own = os.path.join(settings.save_dir, f"checkpoint_last{suffix}.pt")
    if os.path.realpath(filename) == os.path.realpath(own):
        return None
    if settings.restore_file != _LAST:
        return "--restore-file"
    return "--continue-once" if filename == getattr(settings, "continue_once", None) else None


def _missing(option: str, filename: str, settings: Any) -> Finding:
    advice = "Correct the path"
    if not os.path.isabs(filename) and PathManager.isfile(
        os.path.join(settings.save_dir, filename)
    ):
        advice = "A relative path starts at the working folder, not at --save-dir"
    message = (
        f"{option} leads to {_absolute(filename)}, which is not a file, so fairseq would silently"
        f" start afresh. {advice}"
    )
    return Finding("no checkpoint", "", "", "", message)


def _absolute(filename: str) -> str:
    """Return a path that also makes sense outside hydra's working folder."""
    return filename if "://" in filename else os.path.abspath(filename)
