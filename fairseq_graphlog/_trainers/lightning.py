"""What Lightning's trainer knows of a step, and where it logs."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
from typing import Any

from .._capture.containers import find_tensors
from .._capture.settings import Settings
from .._log import logger
from .destinations import Destination, TensorBoardRun, WandbRun
from .guarded import warning_instead
from .optimizers import trusted_optimizers
from .step_logger import StepLogger


def _packages() -> list[Any]:
    """Lightning comes under two names, and a trainer takes only callbacks of its own."""
    names = {
        "lightning.pytorch": _has_part("lightning", "pytorch"),
        "pytorch_lightning": _has_part("pytorch_lightning", "trainer"),
    }
    if not any(names.values()):
        raise ImportError(
            "GraphLogCallback needs Lightning: pip install lightning. If you have it, "
            "a lightning.py of your own may be hiding it"
        )
    return [importlib.import_module(name) for name, is_there in names.items() if is_there]


def _has_part(package: str, part: str) -> bool:
    """Look without importing, since a project's own file may go by the same name."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a module that was made by hand
        return False
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return importlib.machinery.PathFinder.find_spec(part, folders) is not None


PACKAGES = _packages()


def _is_a(value: Any, module: str, *names: str) -> bool:
    homes = [getattr(package, module) for package in PACKAGES]
    return isinstance(value, tuple(getattr(home, name) for home in homes for name in names))


def step_logger(trainer: Any, at: frozenset[int]) -> StepLogger | None:
    if trainer.is_global_zero:
        with warning_instead("record the graph"):
            if destinations := list(filter(None, map(_destination, trainer.loggers))):
                return StepLogger(destinations, at)
            logger.warning("no graph is logged: the trainer has no TensorBoardLogger")
    return None


def _destination(theirs: Any) -> Destination | None:
    if _is_a(theirs, "loggers", "TensorBoardLogger"):
        folder = theirs.log_dir
        return TensorBoardRun(folder, folder, lambda: contextlib.nullcontext(theirs.experiment))
    return WandbRun(lambda: theirs.experiment) if _is_a(theirs, "loggers", "WandbLogger") else None


def settings(trainer: Any, batch: Any) -> Settings:
    is_whole = _is_a(trainer.strategy, "strategies", "SingleDeviceStrategy", "DDPStrategy")
    optimizers = trainer.optimizers if is_whole else ()  # the other strategies shard the weights
    return Settings(
        inputs=lambda: find_tensors({"batch": batch}),
        optimizers=trusted_optimizers(optimizers, trainer.lightning_module),
    )
