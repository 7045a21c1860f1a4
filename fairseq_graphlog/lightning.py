"""Logs the graph of a Lightning run."""

from __future__ import annotations

import importlib as _importlib
import importlib.util as _util
import sys as _sys
import typing as _typing

from . import _session
from ._capture import containers as _containers
from ._capture import settings as _settings
from ._log import logger as _logger
from ._reports.events import writing as _writing
from ._trainers import guarded as _guarded

if _typing.TYPE_CHECKING:
    from typing import Any

    from ._session import Session

__all__ = ["GraphLogCallback"]


def _packages() -> list[Any]:
    """Lightning comes under two names, and a trainer takes only callbacks of its own."""
    names = ("lightning.pytorch", "pytorch_lightning")
    installed = [name for name in names if _util.find_spec(name.partition(".")[0])]
    if not installed:
        raise ImportError("GraphLogCallback needs Lightning: pip install lightning")
    return [_importlib.import_module(name) for name in installed]


_LIGHTNING = _packages()


class GraphLogCallback(*(package.Callback for package in _LIGHTNING)):  # type: ignore[misc]
    """Logs the first training step to the trainer's `TensorBoardLogger`, on rank 0."""

    def __init__(self) -> None:
        self._is_due = True
        self._session: Session | None = None
        self._step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._is_due = True

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        self._finish(trainer, None)
        if not self._is_due or not trainer.is_global_zero or batch is None:
            return
        self._is_due = False
        if not _tensorboard_loggers(trainer):
            _logger.warning("no graph is logged: the trainer has no TensorBoardLogger")
            return
        self._step = trainer.global_step
        settings = _settings.Settings(inputs=lambda: _containers.find_tensors({"batch": batch}))
        self._session = _guarded.start_session(pl_module, settings, _sys._getframe(1))

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        self._finish(trainer, None)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(trainer, None)  # a module may end the epoch instead of running the batch

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer, exception)

    def _finish(self, trainer: Any, error: BaseException | None) -> None:
        session, self._session = self._session, None
        graph = _guarded.stop_session(session, error)
        if session is None or graph is None:
            return
        if not any(node.module is not None and node.inputs for node in graph.nodes) and not error:
            self._is_due = True  # the batch was skipped
            return
        _session.log_findings(graph.findings)
        with _guarded.warning_instead("write the graph"):
            for each in _tensorboard_loggers(trainer):
                _writing.write_graph(
                    each.experiment, graph, self._step, as_run_graph=True, tag=None
                )
                _logger.info("wrote the model's graph to %s", each.log_dir)


def _tensorboard_loggers(trainer: Any) -> list[Any]:
    kinds = tuple(package.loggers.TensorBoardLogger for package in _LIGHTNING)
    return [each for each in trainer.loggers if isinstance(each, kinds)]
