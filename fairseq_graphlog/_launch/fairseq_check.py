"""Turns fairseq's own `main` into a dry run on one device."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import sys
from pathlib import PurePath
from typing import Any, Callable, ContextManager, Iterator, NoReturn
from unittest import mock

import torch
from fairseq import checkpoint_utils, distributed_utils, options
from fairseq.file_io import PathManager
from torch import distributed

from .._data.findings import Finding
from .._data.messages import InputError
from .._patching import intercepted, replaced, wrap
from .._training.fairseq import autoinstall, compat, install
from .._training.fairseq.adapter import FairseqAdapter
from .._training.fairseq.decoding import QUESTIONS
from .._training.fairseq.leaks import ModelCall
from .command import FairseqCommand
from .dry_run import MAX_STEPS, DryRun
from .verdict import Verdict

# Each is changed only if this fairseq has it.
_OVERRIDES: dict[str, dict[str, Any]] = {
    "common": {"log_graph": False, "log_graph_at": None},
    "checkpoint": {"no_save": True, "write_checkpoints_asynchronously": False},
    "optimization": {"max_epoch": 0, **compat.NO_MINIMUM_LR, "use_bmuf": False},
    "distributed_training": {
        "distributed_world_size": 1,
        "distributed_rank": 0,
        "distributed_init_method": None,
        "nprocs_per_node": 1,
        "zero_sharding": "none",
        "cpu_offload": False,
    },
}
_AS_UNDER_TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
# The job may name a cluster's network interface, which this machine lacks.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def replace_training(start: Callable[[], None], deliver: Callable[[Verdict], NoReturn]) -> None:
    """Have fairseq's `main` begin with `start`, and end in `deliver`."""

    def call_main(original: Any, cfg: Any, main: Any, *args: Any, **kwargs: Any) -> Any:
        file = PurePath(getattr(getattr(main, "__code__", None), "co_filename", ""))
        if file.parts[-2:] != ("fairseq_cli", "train.py"):  # a project's own is followed as it runs
            return original(cfg, main, *args, **kwargs)
        start()
        return _run_main(deliver, cfg, main, kwargs)

    def parse(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except RuntimeError as error:
            if error.args or FairseqCommand(False, sys.argv[1:]).names_architecture:
                raise
            deliver(Verdict(error=InputError("the command names no model; add --arch")))

    autoinstall.install()  # first, or under --log-graph it would wrap `main` before we see it
    wrap(distributed_utils, "call_main", call_main)
    wrap(options, "parse_args_and_arch", parse)


def _run_main(
    deliver: Callable[[Verdict], NoReturn], cfg: Any, main: Any, more: dict[str, Any]
) -> NoReturn:
    """Keep any error, which hydra would swallow or turn into its own exit."""
    verdict = Verdict()

    def train(cfg: Any, trainer: Any, task: Any, epoch_itr: Any, *_: Any, **__: Any) -> None:
        _dry_run(trainer, epoch_itr, verdict)
        deliver(verdict)

    main.__globals__["train"] = train  # under `python -m`, its module is `__main__`
    install.hook_choosers.clear()
    if "LOGLEVEL" not in os.environ:  # fairseq logs its whole config and model
        logging.disable(logging.INFO)
    try:
        on_gpu = torch.cuda.is_available() and not compat.setting(cfg, "common.cpu")
        with report_checkpoint(cfg, verdict):
            _restrict_to_dry_run(cfg, verdict)
            with _one_rank_group(on_gpu):
                main(cfg, **more)
        verdict.error = InputError("fairseq stopped before it trained")
    except Exception as error:  # noqa: BLE001 - reported by the command
        verdict.error = error
    deliver(verdict)


def _dry_run(trainer: Any, epoch_itr: Any, verdict: Verdict) -> None:
    """Fill in the verdict. An error in training is raised, but a NaN becomes a finding."""
    first, dry_run, call = trainer.get_num_updates(), DryRun(verdict), ModelCall(trainer)
    adapter = FairseqAdapter(dry_run.new_monitor(), verdict.unused_breaks_ddp)
    try:
        # On an error the trainer saves crash.pt, whatever --no-save says.
        with call.awaited(), replaced(trainer, "save_checkpoint", lambda *args, **kwargs: None):
            for sample in itertools.islice(_batches(trainer, epoch_itr), MAX_STEPS):
                step = functools.partial(trainer.train_step, [sample], raise_oom=True)
                adapter.train_step(trainer, [sample], step)
                dry_run.made = trainer.get_num_updates() - first  # whatever its optimizer is
                if dry_run.is_done:
                    break
    except FloatingPointError as error:
        verdict.stop_at_nan(error)
        return
    trainer.zero_grad()
    dry_run.conclude(f"fairseq took {dry_run.tried} steps", lambda: call.leaks(QUESTIONS))


def _batches(trainer: Any, epoch_itr: Any) -> Iterator[Any]:
    curriculum = compat.setting(compat.config_of(trainer), "dataset.curriculum")
    for _ in range(MAX_STEPS):
        is_shuffled = epoch_itr.next_epoch_idx > curriculum
        batches = epoch_itr.next_epoch_itr(shuffle=is_shuffled)
        trainer.begin_epoch(epoch_itr.epoch)
        yield from batches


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
    for name, values in _OVERRIDES.items():
        group = compat.group(cfg, name)
        for key, value in values.items():
            if key in compat.names_in(group):
                setattr(group, key, value)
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


@contextlib.contextmanager
def _one_rank_group(on_gpu: bool) -> Iterator[None]:
    """Make a process group of one, for a model that asks for its rank, unless there is one."""
    if not distributed.is_available() or distributed.is_initialized():
        yield
        return
    backend = "nccl" if on_gpu and distributed.is_nccl_available() else "gloo"
    with mock.patch.dict(os.environ, {**_AS_UNDER_TORCHRUN, **_LOOPBACK}):
        store = distributed.HashStore()  # type: ignore[attr-defined]
        distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        try:
            yield
        finally:
            distributed.destroy_process_group()


_LAST = "checkpoint_last.pt"  # also the default of --restore-file


def report_checkpoint(cfg: Any, verdict: Verdict) -> ContextManager[None]:
    """Tell the verdict what the block loads. `cfg` is the job's own, before the check's changes."""
    has_shards = compat.setting(cfg, "distributed_training.ddp_backend") == "fully_sharded"
    has_shards = has_shards and bool(compat.setting(cfg, "distributed_training.use_sharded_state"))

    # Which file fairseq picks differs between versions, so see what it asks the trainer for.
    def load(original: Any, settings: Any, trainer: Any, **more: Any) -> Any:
        report = functools.partial(_load_file, verdict, settings, trainer, has_shards)
        with intercepted(trainer, "load_checkpoint", report):
            return original(settings, trainer, **more)

    return intercepted(checkpoint_utils, "load_checkpoint", load)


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
