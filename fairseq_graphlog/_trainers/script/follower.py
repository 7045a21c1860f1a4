"""Follows whatever a script trains. It imports torch only when the script does."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import multiprocessing.process
import os
import sys
from typing import TYPE_CHECKING, Any, Callable, Iterator

from ..._log import logger
from ..guarded import warn_on_error, wrap
from ..imports import around_import
from . import trainers

if TYPE_CHECKING:
    from ..step_logger import StepLogger
    from .loop import Loop

LAUNCHER = "torchrun --nproc-per-node N -m fairseq_graphlog run SCRIPT.py"
_ADAPTERS = {
    "lightning.pytorch.trainer.trainer": trainers.follow_lightning,
    "pytorch_lightning.trainer.trainer": trainers.follow_lightning,
    "transformers.trainer": trainers.follow_transformers,
    "fairseq": trainers.follow_fairseq,
}


def log_to_stderr(level: int) -> None:
    """Keep our lines out of the script's own logging, and so out of its files and stdout."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("graphlog %(levelname)s: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False


def after_import(name: str, use: Callable[[Any], None]) -> None:
    """Call `use` with a module as soon as the script has imported it."""

    @contextlib.contextmanager
    def block() -> Iterator[None]:
        yield
        with warn_on_error(f"follow {name}"):
            use(sys.modules[name])

    if name in sys.modules:
        with block():
            return
    around_import(name, block)


class Follower:
    """Attaches to torch and to the trainers. A subclass says where the graphs go."""

    shares_steps = False  # it records a step even if the script does so too

    def __init__(self) -> None:
        self.loop: Loop | None = None
        self.is_in_trainer = False
        self._trainer_has_trained = False
        self._process = os.getpid()

    def steps(self, device: Any) -> StepLogger:
        """Return the step logger for one more training."""
        raise NotImplementedError

    def cannot_follow(self, reason: str, advice: str = "") -> None:
        raise NotImplementedError

    def is_writer(self) -> bool:
        return os.getpid() == self._process

    @property
    def has_trained(self) -> bool:
        return self._trainer_has_trained or bool(self.loop and self.loop.attempts.has_trained)

    def attach(self) -> None:
        after_import("torch", self._follow_torch)
        for name, follow in _ADAPTERS.items():
            after_import(name, functools.partial(follow, self))
        wrap(multiprocessing.process.BaseProcess, "start", self._start_process)

    def takes_over(self, is_first_rank: bool, script_logs_itself: bool) -> bool:
        """Called when a trainer begins. Tell whether we are to record its steps."""
        self._trainer_has_trained = True
        return is_first_rank and self.is_writer()

    def leave_to_trainer(self) -> None:
        self.is_in_trainer = True
        if self.loop is not None:
            self.loop.switch(False)

    @contextlib.contextmanager
    def in_trainer(self) -> Iterator[None]:
        was_on = self.loop is not None and self.loop.is_on
        self.leave_to_trainer()
        try:
            yield
        finally:
            self.is_in_trainer = False
            if self.loop is not None:
                self.loop.switch(was_on)

    def finish(self, error: BaseException | None) -> None:
        """Call this when the script has ended. `error` is what it raised."""
        logger.disabled = False
        if self.loop is not None and os.getpid() == self._process:
            with warn_on_error("record the graph"):
                self.loop.finish(None if isinstance(error, SystemExit) else error)

    def _follow_torch(self, torch: Any) -> None:
        from ..._capture.compat import compiled
        from ..._capture.compat.training import listen_to_training
        from .loop import Loop

        loop = self.loop = Loop(self.steps(torch.device("cpu")), self)
        listen_to_training(loop)
        loop.switch(True)
        after_import("torch._dynamo", lambda _: compiled.look_for_dynamo())

    def _start_process(self, original: Callable[[Any], None], process: Any) -> None:
        # The workers of a DataLoader or a pool are daemons, or run Python's own code.
        code = getattr(process, "_target", None) or type(process)
        package = str(getattr(code, "__module__", "")).partition(".")[0]
        is_helper = process.daemon or package in ("multiprocessing", "concurrent")
        if not (is_helper or self.has_trained) and self.is_writer():
            self.cannot_follow(
                "the script starts its own workers, as `mp.spawn` does",
                f". If they train, launch it with: {LAUNCHER}",
            )
        original(process)


def rank() -> int:
    """Return this process's rank: its process group's, or else the one that its launcher gave."""
    if "torch" in sys.modules:
        ranks = importlib.import_module("torch.distributed")
        if ranks.is_available() and ranks.is_initialized():
            return int(ranks.get_rank())
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else 0
