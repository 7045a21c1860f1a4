"""Turns fairseq's own `main` into a dry run on one device."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from pathlib import PurePath
from typing import Any, Callable, Iterator, NoReturn
from unittest import mock

import torch
from fairseq import distributed_utils, options
from torch import distributed

from ..._data.messages import InputError
from ..._launch.verdict import Verdict
from ..guarded import wrap
from . import autoinstall, compat, install
from .command_line import Command
from .dry_run import dry_run
from .restoring import report_checkpoint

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
            if error.args or Command(False, sys.argv[1:]).names_architecture:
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
        dry_run(trainer, epoch_itr, verdict)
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
