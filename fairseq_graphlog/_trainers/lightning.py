"""The adapter for Lightning: finds a trainer's loggers, inputs and optimizers."""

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
from .guarded import warn_on_error
from .optimizers import checkable_optimizers
from .step_logger import StepLogger


def _packages() -> list[Any]:
    """Import both of Lightning's packages, if installed: each accepts only its own callbacks."""
    names = {
        "lightning.pytorch": _has_submodule("lightning", "pytorch"),
        "pytorch_lightning": _has_submodule("pytorch_lightning", "trainer"),
    }
    if not any(names.values()):
        raise ImportError(
            "GraphLogCallback needs Lightning: pip install lightning. If you have it, "
            "a lightning.py of your own may be hiding it"
        )
    return [importlib.import_module(name) for name, is_installed in names.items() if is_installed]


def _has_submodule(package: str, part: str) -> bool:
    """Check without importing, since the user may have a file of the package's name."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a module without a __spec__
        return False
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return importlib.machinery.PathFinder.find_spec(part, folders) is not None


PACKAGES = _packages()


def _is_instance(value: Any, module: str, *names: str) -> bool:
    """Test `value` against the named classes of both packages."""
    modules = [getattr(package, module) for package in PACKAGES]
    return isinstance(value, tuple(getattr(each, name) for each in modules for name in names))


def step_logger(trainer: Any, at: frozenset[int]) -> StepLogger | None:
    """Return a logger for this run, or None if this rank has nothing to write."""
    if trainer.is_global_zero:
        with warn_on_error("record the graph"):
            if destinations := list(filter(None, map(_destination, trainer.loggers))):
                return StepLogger(destinations, at)
            logger.warning("no graph is logged: the trainer has no TensorBoardLogger")
    return None


def _destination(source: Any) -> Destination | None:
    if _is_instance(source, "loggers", "TensorBoardLogger"):
        folder = source.log_dir
        return TensorBoardRun(folder, folder, lambda: contextlib.nullcontext(source.experiment))
    is_wandb = _is_instance(source, "loggers", "WandbLogger")
    return WandbRun(lambda: source.experiment) if is_wandb else None


def settings(trainer: Any, batch: Any) -> Settings:
    unsharded = _is_instance(trainer.strategy, "strategies", "SingleDeviceStrategy", "DDPStrategy")
    optimizers = trainer.optimizers if unsharded else ()
    return Settings(
        inputs=lambda: find_tensors({"batch": batch}),
        optimizers=checkable_optimizers(optimizers, trainer.lightning_module),
    )
