"""Starts fairseq's own entry point as a dry run: on one device, and writing nothing."""

from __future__ import annotations

import contextlib
import functools
import logging
import logging.config
import os
import sys
import time
from pathlib import Path
from typing import Any, Callable, Iterator

from fairseq import checkpoint_utils
from fairseq.distributed import utils as distributed_utils
from fairseq_cli import hydra_train, train  # type: ignore[import-not-found]
from hydra.conf import HydraConf
from omegaconf import open_dict

from ..._data.errors import InputError
from ..guarded import replaced
from .dry_run import Verdict, dry_run
from .install import install

_PROGRAMS = {
    "fairseq-train": False,
    "fairseq_cli.train": False,
    "fairseq-hydra-train": True,
    "fairseq_cli.hydra_train": True,
}
_HYDRA_FLAGS = ("--config-dir", "--config-name", "--config-path", "-cd", "-cn", "-cp")
_MULTIRUN = ("-m", "--multirun")
_OVERRIDES: dict[str, dict[str, Any]] = {
    "common": {"log_file": None, "log_graph": False, "log_graph_at": None},
    "checkpoint": {"no_save": True, "write_checkpoints_asynchronously": False},
    "optimization": {"max_epoch": 0, "stop_min_lr": -1.0, "use_bmuf": False},
    "distributed_training": {
        "distributed_world_size": 1,
        "distributed_rank": 0,
        "distributed_init_method": None,
        "nprocs_per_node": 1,
        "zero_sharding": "none",
        "cpu_offload": False,
    },
}


class _Done(Exception):
    """Leaves fairseq's loop over epochs."""


def check_command(arguments: list[str]) -> Verdict:
    install()
    is_hydra, arguments = _read_command(arguments)
    verdict, started = Verdict(), time.time() - 1  # a file system's clock is coarse
    folders: list[Path] = []
    argv = ["fairseq-graphlog check", *(_for_hydra(arguments) if is_hydra else arguments)]
    with contextlib.ExitStack() as changes:
        for owner, name, value in (
            (sys, "argv", argv),
            (distributed_utils, "call_main", functools.partial(_run_main, verdict, folders)),
            (train, "train", functools.partial(_train, verdict)),
            (checkpoint_utils, "verify_checkpoint_directory", lambda folder: None),
            (logging.config, "dictConfig", lambda config: None),  # hydra's opens the job's log
        ):
            changes.enter_context(replaced(owner, name, value))
        changes.enter_context(_quiet())
        try:
            (hydra_train if is_hydra else train).cli_main()
        except SystemExit as stop:  # a parser has printed its reason by now
            verdict.error = InputError(stop.code) if isinstance(stop.code, str) else verdict.error
        except Exception as error:  # noqa: BLE001 - as from a broken --user-dir
            verdict.error = error
    for folder in folders:
        _remove_if_new(folder, started)
    if verdict.error is None and not verdict.has_trained:
        verdict.error = InputError("fairseq stopped before it trained")
    return verdict


def _read_command(arguments: list[str]) -> tuple[bool, list[str]]:
    """Drop the program and any launcher before it, and tell whether the rest is for hydra."""
    for position, word in enumerate(arguments):
        is_value = position and arguments[0].startswith("-")
        if os.path.basename(word) in _PROGRAMS and not (
            is_value or "=" in word or os.path.isdir(word)
        ):
            return _PROGRAMS[os.path.basename(word)], arguments[position + 1 :]
    flags = {word.partition("=")[0] for word in arguments if word.startswith("-")} - {*_MULTIRUN}
    has_overrides = not flags and any("=" in word for word in arguments)
    return has_overrides or not flags.isdisjoint(_HYDRA_FLAGS), arguments


def _for_hydra(arguments: list[str]) -> list[str]:
    """Run one job here, never through a launcher, and keep the last job's saved config."""
    ours = ["hydra.output_subdir=null", *["hydra.mode=RUN"] * hasattr(HydraConf, "mode")]
    replaced_keys = tuple(f"{each.partition('=')[0]}=" for each in ours)
    words = [x for x in arguments if x not in _MULTIRUN and not x.startswith(replaced_keys)]
    # Hydra's parser wants all overrides in one row.
    is_override = ("=" in word and not word.startswith("-") for word in words)
    first = next((position for position, it_is in enumerate(is_override) if it_is), len(words))
    return [*words[:first], *ours, *words[first:]]


def _run_main(
    verdict: Verdict, folders: list[Path], cfg: Any, main: Callable[..., Any], **more: Any
) -> None:
    """Catches every error, since hydra would swallow it or exit with a status of its own."""
    folders.append(Path.cwd())
    try:
        _confine(cfg, verdict)
        main(cfg, **more)
    except _Done:
        pass
    except Exception as error:  # noqa: BLE001 - reported by the command
        verdict.error = error


def _train(verdict: Verdict, cfg: Any, trainer: Any, task: Any, epoch_itr: Any) -> None:
    dry_run(trainer, epoch_itr, verdict)
    raise _Done


def _confine(cfg: Any, verdict: Verdict) -> None:
    ranks = cfg.distributed_training
    if cfg.common.tpu or cfg.common.model_parallel_size > 1 or ranks.pipeline_model_parallel:
        raise InputError("it needs a model that runs on one CPU or GPU, not split or on a TPU")
    if ranks.distributed_world_size > 1:
        count = ranks.distributed_world_size
        verdict.skipped(f"what happens between the {count} devices", "the check ran on one")
    with open_dict(cfg):
        for group, values in _OVERRIDES.items():
            for key, value in values.items():
                cfg[group][key] = value
        if ranks.ddp_backend == "fully_sharded":  # it needs a process group even for one rank
            ranks.ddp_backend = "legacy_ddp"


def _remove_if_new(folder: Path, since: float) -> None:
    """Hydra made the job's folder and went there, so that relative paths mean what they will."""
    with contextlib.suppress(OSError):  # at the first that is not empty
        for each in (folder, *folder.parents):
            if each == Path.cwd() or each.stat().st_mtime < since:
                break
            each.rmdir()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """fairseq prints its whole config and model, unless its own variable asks for that."""
    logging.disable(logging.NOTSET if "LOGLEVEL" in os.environ else logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
