"""Says which checkpoint a dry run loaded. fairseq starts afresh if that file is missing."""

from __future__ import annotations

import functools
import os
from typing import Any, ContextManager

from fairseq import checkpoint_utils
from fairseq.file_io import PathManager

from ..._data.findings import Finding
from ..._launch.verdict import Verdict
from ..guarded import intercepted
from . import compat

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
            verdict.add([_missing(option, wanted, settings)])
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
