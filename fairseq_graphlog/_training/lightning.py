"""The adapter for Lightning: hands its batches to the step logger."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
from types import FrameType
from typing import Any, Callable, Iterable, Iterator, Sequence

from torch import Tensor

from .._capture.containers import find_tensors
from .._capture.settings import Settings
from .._log import logger
from .batches import masked_positions
from .clock import Phase
from .destinations import Destination, TensorBoardRun, WandbRun
from .guarded import MethodWrapper, warn_on_error
from .ignores import Ignore
from .imports import around_import
from .optimizers import checkable_optimizers
from .step_logger import StepLogger

# Lightning's two packages, each with a top-level package and a part that show it to be installed.
_PACKAGES = {
    "lightning.pytorch": ("lightning", "pytorch"),
    "pytorch_lightning": ("pytorch_lightning", "trainer"),
}
_MAX_MANUAL_BATCHES = 64  # a module that never steps its optimizer still gets its graph
# What Lightning tells its profiler. The time between two callbacks would also include validation,
# saving and the other callbacks.
_PHASES = {
    "train_dataloader_next": Phase.DATA,
    "get_train_batch": Phase.DATA,  # in Lightning 1.5
    "run_training_batch": Phase.FORWARD,
}


def derive_from_callback(kind: type) -> None:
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


def _is_instance(value: Any, module: str, *names: str) -> bool:
    """Test `value` against those of the named classes that an imported package has."""
    modules = [getattr(_package(package), module, None) for package in _PACKAGES]
    return any(isinstance(value, getattr(each, name, ())) for each in modules for name in names)


def strategy_of(trainer: Any) -> Any:
    """Return the trainer's strategy, which Lightning 1.5 calls its training type plugin."""
    return trainer.strategy if hasattr(type(trainer), "strategy") else trainer.training_type_plugin


def _loggers(trainer: Any) -> Iterable[Any]:
    """Return the trainer's loggers. Lightning 1.5 has one, which may be a collection."""
    if hasattr(trainer, "loggers"):
        return list(trainer.loggers)
    is_collection = _is_instance(trainer.logger, "loggers", "LoggerCollection")
    return list(trainer.logger) if is_collection else [trainer.logger]


def hook_for(trainer: Any, at: frozenset[int], ignores: Sequence[Ignore]) -> TrainHook | None:
    """Return a hook for this run, or None if this rank has nothing to write."""
    if trainer.is_global_zero:
        with warn_on_error("record the graph"):
            if destinations := list(filter(None, map(_destination, _loggers(trainer)))):
                device = strategy_of(trainer).root_device
                steps = StepLogger(destinations, at, device=device, ignores=ignores)
                return TrainHook(trainer, steps)
            logger.warning("no graph is logged: the trainer has no TensorBoardLogger")
    return None


class TrainHook:
    """Follows one call of `Trainer.fit`."""

    def __init__(self, trainer: Any, steps: StepLogger) -> None:
        self._trainer, self._steps = trainer, steps
        self._global_step: int | None = None
        self._batches = 0  # of the present update
        self._has_loss = False  # of the present batch
        self._has_stepped = False  # in that batch. Lightning 1.5 counts the step only afterwards
        self._wrappers: list[MethodWrapper] = []
        self._is_scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        self._phases: list[Phase | None] = [None]  # a `training_step` may fetch its own batches
        steps.spikes.has_loss_scaler = self._is_scaled or str(trainer.precision).startswith("16")

    def begin_batch(self, batch: Any, frame: FrameType) -> None:
        trainer, steps = self._trainer, self._steps
        module = trainer.lightning_module
        steps.stop(None)
        if trainer.global_step != self._global_step:  # the same while gradients accumulate
            self._global_step, self._batches = trainer.global_step, 0
            steps.begin_update(trainer.global_step, lambda: {"": module})
            steps.spikes.read_rates(trainer.optimizers)
        steps.updates.resume()
        steps.spikes.add_batch(batch)
        self._has_loss = self._has_stepped = False
        if batch is not None and (request := steps.schedule.due()):
            steps.measure_padding(batch, masked_positions)
            steps.start(module, lambda: _settings(trainer, batch), request, frame)

    def before_backward(self, loss: Tensor) -> None:
        if not self._is_scaled:  # or else this is the scaled loss
            self._add_loss(loss)
        self._steps.clock.enter(Phase.BACKWARD)

    def after_backward(self) -> None:
        self._steps.clock.enter(Phase.FORWARD)

    def before_optimizer_step(self) -> None:
        self._has_stepped = True
        if not self._trainer.lightning_module.automatic_optimization:
            self._steps.spikes.before_gradients_are_cleared()
            self._steps.clock.enter(Phase.UPDATE)

    def end_batch(self, outputs: Any) -> None:
        trainer, steps = self._trainer, self._steps
        steps.stop(None)
        steps.updates.pause()
        if not self._has_loss and isinstance(outputs, dict) and "loss" in outputs:
            self._add_loss(outputs["loss"])
        self._batches += 1
        is_overdue = self._batches >= max(trainer.accumulate_grad_batches, _MAX_MANUAL_BATCHES)
        has_stepped = self._has_stepped or steps.updates.has_stepped
        if trainer.global_step != self._global_step or has_stepped or is_overdue:
            self.end_update()

    def end_update(self) -> None:
        self._steps.stop(None)
        self._steps.end_update()
        self._listen_to_profiler(self._steps.clock.is_running)

    def end_run(self, error: BaseException | None = None) -> None:
        self._listen_to_profiler(False)
        self._steps.stop(error)
        self._steps.end_update(error)
        if error is None:
            self._steps.spikes.finish()
        else:
            self._steps.explain_out_of_memory(error)

    def _add_loss(self, loss: Any) -> None:
        self._has_loss = True
        self._steps.spikes.add_loss(loss, self._trainer.accumulate_grad_batches)

    def _listen_to_profiler(self, is_wanted: bool) -> None:
        if is_wanted and not self._wrappers:
            for name, around in (("start", self._start), ("stop", self._stop)):
                self._wrappers.append(MethodWrapper(self._trainer.profiler, name, around))
        while self._wrappers and not is_wanted:
            self._wrappers.pop().remove()

    def _start(self, original: Callable[..., None], action_name: str) -> None:
        original(action_name)
        if phase := _PHASES.get(action_name.rpartition(".")[2]):
            self._phases.append(phase)
            self._steps.clock.enter(phase)

    def _stop(self, original: Callable[..., None], action_name: str) -> None:
        if action_name.rpartition(".")[2] in _PHASES and self._phases[1:]:
            self._phases.pop()
            self._steps.clock.enter(self._phases[-1])
        original(action_name)


def _destination(source: Any) -> Destination | None:
    if _is_instance(source, "loggers", "TensorBoardLogger"):
        folder = source.log_dir
        return TensorBoardRun(folder, folder, lambda: contextlib.nullcontext(source.experiment))
    is_wandb = _is_instance(source, "loggers", "WandbLogger")
    return WandbRun(lambda: source.experiment) if is_wandb else None


def _settings(trainer: Any, batch: Any) -> Settings:
    strategy, kinds = strategy_of(trainer), ("SingleDevice", "DDP", "DDPSpawn")
    unsharded = _is_instance(strategy, "strategies", *(f"{each}Strategy" for each in kinds))
    if not hasattr(type(trainer), "strategy"):
        unsharded = _is_instance(strategy, "plugins", *(f"{each}Plugin" for each in kinds))
    optimizers = trainer.optimizers if unsharded else ()
    return Settings(
        inputs=lambda: find_tensors({"batch": batch}),
        optimizers=checkable_optimizers(optimizers, trainer.lightning_module),
    )
