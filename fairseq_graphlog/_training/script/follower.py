"""Follows whatever a script trains. It imports torch only when the script does."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import sys
from types import TracebackType
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ..._log import logger
from ..guarded import warn_on_error, wrap
from ..imports import around_import, standard_library_first
from . import trainers
from .tracebacks import without_our_frames

if TYPE_CHECKING:
    from torch import nn

    from ..step_logger import StepLogger
    from .loop import Loop

_ADAPTERS = {
    "lightning.pytorch.trainer.trainer": trainers.follow_lightning,
    "pytorch_lightning.trainer.trainer": trainers.follow_lightning,
    "transformers.trainer": trainers.follow_transformers,
    "fairseq": trainers.follow_fairseq,
}


def after_import(name: str, use: Callable[[Any], None]) -> None:
    """Call `use` with a module as soon as the script has imported it."""

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        yield
        with warn_on_error(f"follow {name}"), standard_library_first():
            use(sys.modules[name])

    if name in sys.modules:
        with block():
            return
    around_import(name, block)


class Follower:
    """Attaches to torch and to the trainers in one process. A subclass says where the graphs go."""

    shares_steps = False  # it records a step even if the script does so too

    def __init__(self) -> None:
        self.loop: Loop | None = None
        self.is_in_trainer = False
        self._trainer_has_trained = False
        self._process = os.getpid()
        self._awaits_end = self._has_ended = False

    def steps(self, device: Any) -> StepLogger:
        """Return the step logger for one more training."""
        raise NotImplementedError

    def cannot_follow(self, reason: str) -> None:
        raise NotImplementedError

    def torch_imported(self) -> None:
        """Called once, before any other event."""

    def model_called(self, model: nn.Module | None) -> None:
        """Called for the outermost calls while a step is awaited. None stands for compiled code."""
        self._await_end()

    def training_seen(self) -> None:
        """Called at each backward pass, and when a trainer begins."""
        self._await_end()

    def is_writer(self) -> bool:
        return os.getpid() == self._process and rank() == 0 and not _is_loader_worker()

    @property
    def has_trained(self) -> bool:
        return self._trainer_has_trained or bool(self.loop and self.loop.attempts.has_trained)

    def attach(self) -> None:
        after_import("torch", self._follow_torch)
        for name, follow in _ADAPTERS.items():
            after_import(name, functools.partial(follow, self))
        atexit.register(self._end)

    def enter_process(self) -> bool:
        """Start anew in a fork that is about to train. Return False if this is no new process."""
        if self._process == os.getpid() or _is_loader_worker():
            return False
        self._process = os.getpid()
        self._trainer_has_trained = self._awaits_end = self._has_ended = False
        if self.loop is not None:
            self.loop.restart(not self.is_in_trainer)
        return True

    def takes_over(self, is_first_rank: bool, script_logs_itself: bool) -> bool:
        """Called when a trainer begins. Tell whether we are to record its steps."""
        self.enter_process()
        self._trainer_has_trained = True
        self.training_seen()
        return is_first_rank and self.is_writer()

    def leave_to_trainer(self) -> None:
        self.is_in_trainer = True
        if self.loop is not None:
            self.loop.switch(False)

    @contextlib.contextmanager
    def in_trainer(self) -> Iterator[None]:
        was_on = self.loop is not None and self.loop.is_on
        self._await_end()
        self.leave_to_trainer()
        try:
            yield
        finally:
            self.is_in_trainer = False
            if self.loop is not None:
                self.loop.switch(was_on)

    def finish(self, error: BaseException | None) -> None:
        """Called when the script has ended. `error` is what it raised, but no `SystemExit`."""
        logger.disabled = False
        if self.loop is not None:
            with warn_on_error("record the graph"):
                self.loop.finish(error)

    def _follow_torch(self, torch: Any) -> None:
        self.torch_imported()
        from ..._capture.compat import compiled
        from ..._capture.compat.training import listen_to_training
        from .loop import Loop

        loop = self.loop = Loop(self)
        listen_to_training(loop)
        loop.switch(True)
        after_import("torch._dynamo", lambda _: compiled.look_for_dynamo())

    def _await_end(self) -> None:
        """Arrange to hear of the script's error. Until it runs a model, it keeps Python's hook."""
        if self._awaits_end or os.getpid() != self._process:
            return
        self._awaits_end = True
        wrap(sys, "excepthook", self._print_error)
        if (processes := sys.modules.get("multiprocessing")) and processes.parent_process():
            # Its workers catch their errors, and end without `atexit`.
            finalize = importlib.import_module("multiprocessing.util").Finalize
            finalize(None, lambda: self._end(sys.exc_info()[1]), exitpriority=100)

    def _print_error(
        self, original: Any, kind: Any, error: BaseException, traceback: TracebackType | None
    ) -> None:
        original(kind, error, without_our_frames(error).__traceback__ if traceback else None)
        if error is getattr(sys, "last_value", None):  # a script may call the hook itself
            self._end(error)

    def _end(self, error: BaseException | None = None) -> None:
        error = error or getattr(sys, "last_value", None)
        if isinstance(error, SystemExit):  # as `mp.spawn` makes of a worker's error
            error = error.__context__ if error.code else None
        if os.getpid() == self._process and not self._has_ended:
            self._has_ended = True
            self.finish(error)


def rank() -> int:
    """Return this process's rank: its process group's, or else the one that its launcher gave."""
    ranks = sys.modules.get("torch.distributed")
    if ranks is not None and ranks.is_available() and ranks.is_initialized():
        return int(ranks.get_rank())
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else 0


def _is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
