"""Starts fairseq's own entry point as a dry run: on one device, and writing nothing."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any, Callable, Iterator
from unittest import mock

import torch
from fairseq import checkpoint_utils, distributed_utils
from fairseq_cli import train  # type: ignore[import-not-found]
from torch import distributed

from ..._data.errors import InputError
from ..guarded import replaced
from ..verdict import Verdict
from . import compat
from .autoinstall import install
from .command_line import Command, as_one_hydra_job, read_command
from .dry_run import dry_run
from .restoring import report_checkpoint

# Each is changed only if this fairseq has it.
_OVERRIDES: dict[str, dict[str, Any]] = {
    "common": {"log_file": None, "log_graph": False, "log_graph_at": None},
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
# These would open log files: hydra's own, the job's, and the job's again for fairseq.
_LOG_SETUP = (
    ("hydra._internal.hydra", "configure_log"),
    ("hydra.core.utils", "configure_log"),
    ("logging.config", "dictConfig"),
)
_AS_UNDER_TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
# The job may name a cluster's network interface, which this machine lacks.
_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


class _Done(Exception):
    """Raised to leave fairseq's loop over epochs."""


def check_command(arguments: list[str]) -> Verdict:
    install()
    command = read_command(arguments)
    entry_point = compat.entry_point(command.is_hydra)
    arguments = as_one_hydra_job(command.arguments) if command.is_hydra else command.arguments
    verdict, started = Verdict(), time.time() - 1  # a file system's clock is coarse
    folders: list[Path] = []
    patches: list[tuple[Any, str, Any]] = [
        (sys, "argv", ["fairseq-graphlog check", *arguments]),
        (distributed_utils, "call_main", functools.partial(_run_main, verdict, folders)),
        (train, "train", functools.partial(_train, verdict)),
        (checkpoint_utils, "verify_checkpoint_directory", _do_nothing),
    ]
    if command.is_hydra:
        patches += [(importlib.import_module(x), name, _do_nothing) for x, name in _LOG_SETUP]
    with contextlib.ExitStack() as changes:
        for patch in patches:
            changes.enter_context(replaced(*patch))
        changes.callback(logging.disable, logging.NOTSET)
        if "LOGLEVEL" not in os.environ:  # fairseq logs its whole config and model
            logging.disable(logging.INFO)
        try:
            entry_point()
        except SystemExit as stop:  # a parser has printed its reason by now
            verdict.error = InputError(stop.code) if isinstance(stop.code, str) else verdict.error
        except Exception as error:  # noqa: BLE001 - as from a broken --user-dir
            verdict.error = _clearer_error(error, command)
    for folder in folders:
        _remove_if_new(folder, started)
    if verdict.error is None and not verdict.has_trained:
        verdict.error = InputError("fairseq stopped before it trained")
    return verdict


def _clearer_error(error: Exception, command: Command) -> Exception:
    """Replace the empty RuntimeError that fairseq's parser raises without --arch."""
    is_bare = type(error) is RuntimeError and not error.args
    if is_bare and not command.is_hydra and not command.names_architecture:
        return InputError("the command names no model; add --arch")
    return error


def _run_main(
    verdict: Verdict, folders: list[Path], cfg: Any, main: Callable[..., Any], **more: Any
) -> None:
    """Replace `call_main`. Keep any error, which hydra would swallow or turn into its own exit."""
    folders.append(Path.cwd())
    try:
        on_gpu = torch.cuda.is_available() and not compat.setting(cfg, "common.cpu")
        with report_checkpoint(cfg, verdict):
            _restrict_to_dry_run(cfg, verdict)
            with _one_rank_group(on_gpu):
                main(cfg, **more)
    except _Done:
        pass
    except Exception as error:  # noqa: BLE001 - reported by the command
        verdict.error = error


def _train(verdict: Verdict, cfg: Any, trainer: Any, task: Any, epoch_itr: Any) -> None:
    dry_run(trainer, epoch_itr, verdict)
    raise _Done


def _restrict_to_dry_run(cfg: Any, verdict: Verdict) -> None:
    """Change the settings so that the job runs on one device and saves nothing."""
    common, ranks = compat.group(cfg, "common"), compat.group(cfg, "distributed_training")
    if common.tpu or common.model_parallel_size > 1 or ranks.pipeline_model_parallel:
        raise InputError("it needs a model that runs on one CPU or GPU, not split or on a TPU")
    if ranks.distributed_world_size > 1:
        count = ranks.distributed_world_size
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
    return is_torchs and is_wrapped and not ranks.find_unused_parameters


def _remove_if_new(folder: Path, since: float) -> None:
    """Remove the empty folders that hydra created as the job's working directory."""
    with contextlib.suppress(OSError):  # stops at the first that is not empty
        for each in (folder, *folder.parents):
            if each == Path.cwd() or each.stat().st_mtime < since:
                break
            each.rmdir()


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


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
