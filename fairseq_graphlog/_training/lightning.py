"""The callback for Lightning, which is also its adapter."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
import time
from typing import Any, Callable, Iterable, Iterator

import torch

from .._capture.compat.optimizers import hook_steps, scale_of
from .._capture.compat.training import LOADER_ITERATOR
from .._capture.containers import find_tensors
from .._capture.settings import Settings
from .._log import logger, warn_on_error
from .._patching import Undo, around_import
from .batches import MicroBatch
from .destinations import Destination, TensorBoardRun, WandbRun
from .ignores import parse_ignores
from .monitor import TrainingMonitor
from .schedule import Schedule, parse_steps
from .standstill import MIN_PASSES

# Lightning's two packages, each with a top-level package and a part that show it to be installed.
_PACKAGES = {
    "lightning.pytorch": ("lightning", "pytorch"),
    "pytorch_lightning": ("pytorch_lightning", "trainer"),
}
_MAX_MANUAL_BATCHES = 64  # a module that never steps its optimizer still gets its graph


class _Base:
    """Lets Lightning's classes become bases later, which Python refuses a child of `object`."""


class GraphLogCallback(_Base):
    """Logs the graph and the findings of training steps, on rank 0.

    They go to each `TensorBoardLogger` and `WandbLogger` of the trainer.

    Args:
        at: The steps to record, by `trainer.global_step`: a number, several, or text such as
            "0,10000". By default, this process's 1st, 10th, 100th, 1,000th step and so on, and the
            step after a spike of the loss. A spike is logged in either case.
        ignore: The findings to accept, as `KIND` or `KIND:MODULE`: one text, which may list several
            with commas, or several texts. They become info, in the log and in the graph.

    Example:
        >>> from lightning import Trainer
        >>> from fairseq_graphlog.lightning import GraphLogCallback
        >>> trainer = Trainer(callbacks=[GraphLogCallback(at=[0, 10000])])
    """

    def __init__(
        self, at: int | str | Iterable[int] | None = None, ignore: str | Iterable[str] | None = None
    ) -> None:
        self._at = parse_steps(at, "at")
        self._ignores = parse_ignores(ignore)
        self._monitor: TrainingMonitor | None = None  # during `fit`, on rank 0
        self._loader = _LoaderTimer()
        self._steps = Undo()  # the hook on the optimizers of a module that steps them itself
        self._number = 0  # of the latest update
        self._global_step: int | None = None  # at the present batch, if an update is under way
        self._batches = self._rounds = 0  # of that update. A round ends with a step
        self._has_loss = False  # of the present batch
        self._has_stepped = False  # in that batch. Lightning 1.5 counts the step only afterwards

    def __getstate__(self) -> dict[str, Any]:
        # They hold the trainer.
        return {**vars(self), "_monitor": None, "_loader": _LoaderTimer(), "_steps": Undo()}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._monitor = self._global_step = None
        self._number = self._rounds = 0
        with warn_on_error("record the graph"):
            self._monitor = self._new_monitor(trainer)
            if self._monitor is not None and not pl_module.automatic_optimization:
                hook_steps(lambda _: setattr(self, "_has_stepped", True), self._steps)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *_: Any) -> None:
        if (monitor := self._monitor) is None:
            return
        monitor.stop()
        if self._global_step is None:
            # `global_step` stays as it is if the module steps a raw optimizer.
            self._number = max(trainer.global_step, self._number + bool(self._rounds))
            self._batches = self._rounds = 0
            monitor.begin_update(
                self._number,
                lambda: {"": pl_module},
                trainer.optimizers,
                step=getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", None),
                is_last=_is_last(trainer),
            )
        self._global_step = trainer.global_step
        has_scaler = _has_scaler(trainer) or str(trainer.precision).startswith("16")
        monitor.observe(wait=self._loader.stop(), has_loss_scaler=has_scaler)
        self._has_loss = self._has_stepped = False
        if batch is not None:
            settings = functools.partial(Settings, inputs=lambda: find_tensors({"batch": batch}))
            monitor.start(MicroBatch(pl_module, batch, settings), sys._getframe(1))

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._monitor is not None and not _has_scaler(trainer):  # or else it has been scaled
            self._has_loss = True
            self._monitor.observe(loss=loss, loss_parts=trainer.accumulate_grad_batches)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor is not None:
            self._monitor.after_backward(
                scale_of(getattr(trainer.precision_plugin, "scaler", None))
            )

    def on_before_optimizer_step(
        self, trainer: Any, pl_module: Any, optimizer: Any, *_: Any, **__: Any
    ) -> None:
        self._has_stepped = True
        if self._monitor is not None and not pl_module.automatic_optimization:
            self._monitor.observe(optimizer=optimizer)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if (monitor := self._monitor) is None:
            return
        monitor.stop()
        if not self._has_loss and isinstance(outputs, dict):
            monitor.observe(loss=outputs.get("loss"), loss_parts=trainer.accumulate_grad_batches)
        self._batches += 1
        is_overdue = self._batches >= max(trainer.accumulate_grad_batches, _MAX_MANUAL_BATCHES)
        has_stepped = self._has_stepped or trainer.global_step != self._global_step
        self._rounds += has_stepped
        # A recorded update waits for the others, as for a generator after its critic's steps.
        may_wait = monitor.has_recorded and not pl_module.automatic_optimization
        waits = may_wait and self._rounds < MIN_PASSES and monitor.lacks_a_step
        if is_overdue or (self._rounds and not waits):
            self._end_update(monitor)
        if monitor.is_due_in(2):  # so the next batch may belong to a timed update
            self._loader.start()

    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        if self._monitor is not None:
            self._end_update(self._monitor)  # a module may end the epoch instead of a batch

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_run(exception)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_run(None)

    def _end_update(self, monitor: TrainingMonitor) -> None:
        count, self._global_step = max(self._rounds, 1), None
        monitor.observe(kind=count)
        monitor.end_update(count=count if monitor.lacks_a_step else 1)

    def _end_run(self, error: BaseException | None) -> None:
        self._loader.stop()
        self._steps.close()
        monitor, self._monitor = self._monitor, None
        if monitor is not None:
            monitor.end_run(error)

    def _new_monitor(self, trainer: Any) -> TrainingMonitor | None:
        """Return None if this rank has nothing to write."""
        if not trainer.is_global_zero:
            return None
        if destinations := list(filter(None, map(_destination, _loggers(trainer)))):
            return TrainingMonitor(destinations, Schedule(self._at), ignores=self._ignores)
        logger.warning("no graph is logged: the trainer has no TensorBoardLogger")
        return None


class _LoaderTimer:
    """Times the DataLoaders between two batches, where validation and other callbacks run too."""

    def __init__(self) -> None:
        self._seconds: list[float] = []
        self._undo = Undo()

    def start(self) -> None:
        self.stop()
        original: Callable[[Any], Any] = LOADER_ITERATOR.__next__
        seconds = self._seconds

        def timed_next(iterator: Any) -> Any:
            begin = time.perf_counter()
            batch = original(iterator)
            if torch.is_grad_enabled():  # Lightning validates without
                seconds.append(time.perf_counter() - begin)
            return batch

        self._undo.replace(LOADER_ITERATOR, "__next__", timed_next)

    def stop(self) -> float | None:
        """Return the seconds, or None if no DataLoader gave a batch."""
        self._undo.close()
        seconds, self._seconds = self._seconds, []
        return sum(seconds) if seconds else None


def _derive_from_callback(kind: type) -> None:
    """Make a class a `Callback` of each of Lightning's packages, now or when that is imported.

    Each accepts only its own callbacks. Importing one here would change the user's logging, since
    the later import takes over the logger that the two share.
    """

    @contextlib.contextmanager
    def derive_after(name: str) -> Iterator[None]:
        yield
        with warn_on_error(f"follow {name}"):
            # Not `issubclass`: in 1.5 the base is abstract, and would remember the answer.
            if (base := sys.modules[name].Callback) not in kind.__mro__:
                kind.__bases__ += (base,)

    imported = [name for name in _PACKAGES if _package(name)]
    if not (imported or any(_has_submodule(*each) for each in _PACKAGES.values())):
        raise ImportError(
            "GraphLogCallback needs Lightning: pip install lightning. If you have it, "
            "a lightning.py of your own may be hiding it"
        )
    for name in _PACKAGES:
        if name in imported:
            with derive_after(name):
                continue
        around_import(name, functools.partial(derive_after, name))


def _package(name: str) -> Any:
    """Return one of Lightning's packages, if it has been imported."""
    package = sys.modules.get(name)
    return package if hasattr(package, "Callback") else None


def _has_submodule(package: str, part: str) -> bool:
    """Check without importing, since the user may have a file of the package's name."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # a module without a __spec__
        return False
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return importlib.machinery.PathFinder.find_spec(part, folders) is not None


def _is_logger(value: Any, name: str) -> bool:
    """Test `value` against the class of this name in each package that has been imported."""
    modules = [getattr(_package(package), "loggers", None) for package in _PACKAGES]
    return any(isinstance(value, getattr(each, name, ())) for each in modules)


def _is_last(trainer: Any) -> bool:
    """Tell whether the update that begins is known to be the last."""
    is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return bool(
        trainer.global_step + 1 == trainer.max_steps or (is_last_epoch and trainer.is_last_batch)
    )


def _has_scaler(trainer: Any) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


def _loggers(trainer: Any) -> Iterable[Any]:
    """Return the trainer's loggers. Lightning 1.5 has one, which may be a collection."""
    if hasattr(trainer, "loggers"):
        return list(trainer.loggers)
    is_collection = _is_logger(trainer.logger, "LoggerCollection")
    return list(trainer.logger) if is_collection else [trainer.logger]


def _destination(source: Any) -> Destination | None:
    if _is_logger(source, "TensorBoardLogger"):
        folder = source.log_dir
        return TensorBoardRun(folder, folder, lambda: contextlib.nullcontext(source.experiment))
    is_wandb = _is_logger(source, "WandbLogger")
    return WandbRun(lambda: source.experiment) if is_wandb else None


_derive_from_callback(GraphLogCallback)
