"""Where a fairseq job's graphs go: through fairseq's own writers, where it has them."""

from __future__ import annotations

import contextlib
import glob
import os
from typing import Any, Iterator

from fairseq.logging import progress_bar

from ..destinations import Destination, TensorBoardRun, WandbRun
from . import compat

_RUN = "train"


def logdir_of(cfg: Any, expand_home: bool = False) -> str:
    """Return the TensorBoard folder. For training, leave `~` unexpanded, as fairseq does."""
    save_dir = compat.setting(cfg, "checkpoint.save_dir")
    default = os.path.join("checkpoints" if save_dir is None else save_dir, "tensorboard")
    logdir = compat.setting(cfg, "common.tensorboard_logdir") or default
    logdir = os.path.expanduser(logdir) if expand_home else logdir
    # Hydra changes the working folder.
    return str(logdir if "://" in logdir else os.path.abspath(logdir))


def training_destinations(cfg: Any) -> list[Destination]:
    logdir = logdir_of(cfg)
    folder = os.path.join(logdir, _RUN)
    has_scalars = compat.setting(cfg, "common.tensorboard_logdir")
    writer = _SharedWriter(logdir, folder).opened if has_scalars else None
    destinations: list[Destination] = [TensorBoardRun(folder, logdir, writer)]
    # fairseq warns if wandb is not installed.
    if compat.setting(cfg, "common.wandb_project") and progress_bar.wandb is not None:
        destinations.append(WandbRun(lambda: progress_bar.wandb.run))
    return destinations


class _SharedWriter:
    """Borrows the writer of the job's scalars, so that the graph is in the same file."""

    def __init__(self, logdir: str, folder: str) -> None:
        self._logdir, self._folder = logdir, folder
        self._belongs_to_job = True

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        cache = progress_bar._tensorboard_writers
        if _RUN in cache and not self._writes_here(cache[_RUN]):
            self._belongs_to_job = False  # under --multirun it is still the first job's
        if not self._belongs_to_job:
            yield None
            return
        try:
            yield progress_bar.TensorboardProgressBarWrapper(None, self._logdir)._writer(_RUN)
        except Exception:
            # Its thread may be dead, or its file may end in half a record: have fairseq
            # open a new one for the scalars.
            cache.pop(_RUN, None)
            raise

    def _writes_here(self, writer: Any) -> bool:
        folder = writer._get_file_writer().get_logdir()
        if os.path.isabs(folder) or "://" in folder:
            return bool(os.path.normpath(folder) == os.path.normpath(self._folder))
        # A relative path may have been meant for an earlier job's working folder.
        files = glob.glob(os.path.join(glob.escape(self._folder), "*tfevents*"))
        return os.path.abspath(folder) == self._folder and bool(files)
