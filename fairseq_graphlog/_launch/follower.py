"""Follows whatever a process or a block trains. It imports torch only when the script does."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import sys
import weakref
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Iterator

from .._data.messages import InputError
from .._log import log_to_stderr, logger, warn_on_error
from .._patching import Undo, after_import, wrap
from .._training.fairseq import compat
from .job import CALLED, OTHER_RANK, TORCH, TRAINED, Notes

if TYPE_CHECKING:
    from torch import nn

    from .._training.beside import BesideWatcher
    from .._training.monitor import TrainingMonitor
    from .._training.script.loop import ScriptAdapter

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


class Follower:
    """Hands each training to its adapter. A subclass makes the monitors, for one of our commands.

    Closing `undo` takes back all that it has changed in the process.
    """

    attached: ClassVar[Follower | None] = None  # a process has one at most
    command: str
    shares_steps = False  # it records a step even if the script does so too
    log_level: int

    def __init__(self, notes: Notes) -> None:
        self.notes, self.undo = notes, Undo()
        self._monitors: list[TrainingMonitor] = []  # of trainers, until their runs have ended
        self.loop: ScriptAdapter | None = None
        self.beside: BesideWatcher | None = None
        self._is_in_trainer = self._trainer_has_trained = False
        self._process = os.getpid()
        self._awaits_end = self._has_ended = False

    def new_monitor(self) -> TrainingMonitor:
        """Return the monitor for one more training."""
        raise NotImplementedError

    def stored_updates(self) -> int:
        """Return how far earlier jobs have got in the folder that this one will write to."""
        return 0

    def cannot_follow(self, reason: str) -> None:
        raise NotImplementedError

    def attach(self) -> None:
        undo = self.undo
        undo.replace(Follower, "attached", self)
        after_import("torch", self._follow_torch, undo)
        after_import("lightning.pytorch.trainer.trainer", self._follow_lightning, undo)
        after_import("pytorch_lightning.trainer.trainer", self._follow_lightning, undo)
        after_import("transformers.trainer", self._follow_transformers, undo)
        after_import("fairseq", self._follow_fairseq, undo)
        undo.add(atexit.unregister, self._end_at_exit)
        atexit.register(self._end_at_exit)

    def model_called(self, model: nn.Module | None) -> None:
        """Called for the outermost calls while a step is awaited. None stands for compiled code."""
        self._await_end()
        self.notes.note(CALLED)

    def training_seen(self) -> None:
        """Called at each backward pass, and when a trainer begins."""
        self._await_end()
        self.notes.note(TRAINED if self.is_writer() else OTHER_RANK)

    def is_writer(self) -> bool:
        return os.getpid() == self._process and rank() == 0 and not _is_loader_worker()

    @property
    def has_trained(self) -> bool:
        return self._trainer_has_trained or bool(self.loop and self.loop.has_trained)

    def enter_process(self) -> None:
        """Start anew, if this is a fork that is about to train."""
        if self._process != os.getpid() and not _is_loader_worker():
            self._process, self._monitors = os.getpid(), []
            self._trainer_has_trained = self._awaits_end = self._has_ended = False
            if self.loop is not None:
                self.loop.restart(not self._is_in_trainer)

    def takes_over(self, is_first_rank: bool, script_logs_itself: bool) -> bool:
        """Called when a trainer begins. Tell whether we are to record its steps."""
        self.enter_process()
        self._trainer_has_trained = True
        self.training_seen()
        return is_first_rank and self.is_writer()

    def leave_to_trainer(self) -> None:
        self._is_in_trainer = True
        if self.loop is not None:
            self.loop.switch(False)

    def stop_hearing_calls(self) -> None:
        if self.beside is not None:
            self.beside.pause()

    @contextlib.contextmanager
    def _in_trainer(self) -> Iterator[None]:
        was_on = self.loop is not None and self.loop.is_on
        self._await_end()
        self.leave_to_trainer()
        try:
            yield
        finally:
            self._is_in_trainer = False
            if self.loop is not None:
                self.loop.switch(was_on)

    def finish(self, error: BaseException | None) -> None:
        """Called when the script has ended. `error` is what it raised, but no `SystemExit`."""
        logger.disabled = False
        if self.loop is not None:
            with warn_on_error("record the graph"):
                self.loop.finish(error)
        self._end_trainers(error)
        if self.beside is not None:
            self.beside.finish(is_cut_short=error is not None)

    def end(self, error: BaseException | None) -> None:
        """Call `finish`, once and only in the process that is followed."""
        if isinstance(error, SystemExit):  # as `mp.spawn` makes of a worker's error
            error = error.__context__ if error.code else None
        if os.getpid() == self._process and not self._has_ended:
            self._has_ended = True
            self.finish(error)

    def _trainer_monitor(self) -> TrainingMonitor:
        self._monitors.append(self.new_monitor())
        return self._monitors[-1]

    def _end_trainers(self, error: BaseException | None) -> None:
        """End their runs. fairseq tells of no end, and transformers of no error."""
        while self._monitors:
            with warn_on_error("record the graph"):
                self._monitors[0].end_run(error)
            del self._monitors[:1]

    def _start_logging(self) -> None:
        log_to_stderr(self.log_level)

    def _new_loop(self) -> ScriptAdapter:
        from .._training.script.loop import ScriptAdapter

        return ScriptAdapter(self)

    def _follow_torch(self, torch: Any) -> None:
        self._start_logging()
        self.notes.note(TORCH)
        from .._capture.compat import compiled
        from .._capture.compat.training import listen_to_training
        from .._capture.scopes.construction import listen_to_construction
        from .._training.beside import BesideWatcher

        listen_to_construction(self.undo)
        self.undo.add(self._unhook)
        loop = self.loop = self._new_loop()
        listen_to_training(loop, self.undo)
        # Its wrappers go on top, since they are the first to be removed.
        self.beside = BesideWatcher(self.is_writer)
        self.undo.add(self.beside.undo.close)
        self.beside.share()
        loop.switch(True)
        after_import("torch._dynamo", lambda _: compiled.look_for_dynamo(), self.undo)

    def _unhook(self) -> None:
        """Remove the hooks of a step that is still under way, as when `finish` was interrupted."""
        if self.loop is not None:
            self.loop.switch(False)
            for monitor in (self.loop.monitor, *self._monitors):
                monitor.end_update(KeyboardInterrupt())
        self.loop, self._monitors = None, []

    def _follow_lightning(self, module: Any) -> None:
        def callback(trainer: Any, _: contextlib.ExitStack) -> Any:
            from .._training.lightning import GraphLogCallback

            class Picklable(GraphLogCallback):
                """Becomes an idle callback in a spawned rank."""

                def __reduce__(self) -> Any:
                    return module.Callback, ()

            return self._callback(Picklable, trainer, lambda: trainer.is_global_zero), trainer

        wrap(module.Trainer, "fit", functools.partial(self._train_with, callback), self.undo)

    def _follow_transformers(self, module: Any) -> None:
        def callback(trainer: Any, changes: contextlib.ExitStack) -> Any:
            from .._training.transformers import GraphLogCallback

            holder = trainer.callback_handler
            ours = self._callback(GraphLogCallback, holder, trainer.is_world_process_zero)
            # After an error the trainer does not call this, which unwraps its methods.
            changes.callback(ours.on_train_end, trainer.args, trainer.state, trainer.control)
            return ours, holder

        wrap(module.Trainer, "train", functools.partial(self._train_with, callback), self.undo)

    def _callback(self, base: Any, holder: Any, is_first_rank: Callable[[], bool]) -> Any:
        """Return a `GraphLogCallback` that gets our monitor, whatever the trainer logs to."""

        def new_monitor(ours: Any, trainer: Any) -> TrainingMonitor | None:
            has_own = any(hasattr(x, "_new_monitor") and x is not ours for x in holder.callbacks)
            return self._trainer_monitor() if self.takes_over(is_first_rank(), has_own) else None

        return type("Callback", (base,), {"_new_monitor": new_monitor})()

    def _train_with(
        self, callback: Callable[..., Any], train: Any, trainer: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Train with one more callback. `callback` gives it, and the object that is to hold it."""
        with contextlib.ExitStack() as changes:
            with warn_on_error("follow the trainer"):
                if not self._is_in_trainer:
                    ours, owner = callback(trainer, changes)
                    changes.enter_context(self._in_trainer())
                    changes.callback(
                        lambda: ours in owner.callbacks and owner.callbacks.remove(ours)
                    )
                    changes.push(lambda kind, error, traceback: self._end_trainers(error))
                    owner.callbacks.insert(0, ours)  # before one that saves or evaluates
            return train(trainer, *args, **kwargs)

    def _follow_fairseq(self, module: Any) -> bool:
        """Return False if this fairseq lacks what we hook."""
        try:
            compat.require_support()
        except InputError:
            logger.info("this fairseq is followed as a plain training loop instead")
            return False
        from .._training.fairseq import install

        # fairseq's plugin chooses once for each trainer, and may have done so before a block.
        hooks, earlier = install._hooks, install._hooks.copy()
        ours: weakref.WeakSet[Any] = weakref.WeakSet()

        def choose(trainer: Any, has_flag: bool) -> Any:
            from .._training.fairseq.adapter import adapter_for

            self.leave_to_trainer()
            if not self.takes_over(True, has_flag):
                return earlier.get(trainer)
            ours.add(trainer)
            return adapter_for(trainer, self._trainer_monitor)

        def restore() -> None:
            install.hook_choosers[:] = [x for x in install.hook_choosers if x is not choose]
            for trainer in ours:
                hooks.pop(trainer, None)
            hooks.update(earlier)

        self.undo.add(restore)
        hooks.clear()
        install.hook_choosers.append(choose)
        return True

    def _await_end(self) -> None:
        """Arrange to hear of the script's error. Until it runs a model, it keeps Python's hook."""
        if self._awaits_end or os.getpid() != self._process:
            return
        self._awaits_end = True
        wrap(sys, "excepthook", self._print_error, self.undo)
        if (processes := sys.modules.get("multiprocessing")) and processes.parent_process():
            # Its workers catch their errors, and end without `atexit`.
            finalize = importlib.import_module("multiprocessing.util").Finalize
            finalize(None, lambda: self._end_at_exit(sys.exc_info()[1]), exitpriority=100)

    def _print_error(
        self, original: Any, kind: Any, error: BaseException, traceback: TracebackType | None
    ) -> None:
        original(kind, error, without_our_frames(error).__traceback__ if traceback else None)
        if error is getattr(sys, "last_value", None):  # a script may call the hook itself
            self.end(error)

    def _end_at_exit(self, error: BaseException | None = None) -> None:
        self.end(error or getattr(sys, "last_value", None))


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


def without_our_frames(error: BaseException) -> BaseException:
    """Make the error's traceback the one that it would have without us."""
    pending, seen = [error], set()
    for each in pending:
        seen.add(id(each))
        kept: list[TracebackType] = []
        entry = each.__traceback__
        while entry is not None:
            if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
                kept.append(entry)
            elif entry.tb_frame.f_code.co_name == "__torch_function__":
                # Our mode calls the function once more that has handed the op to it.
                while kept and kept[-1].tb_frame.f_globals.get("__name__") == "torch.overrides":
                    if kept.pop().tb_frame.f_code.co_name == "handle_torch_function":
                        kept.pop()
            entry = entry.tb_next
        for old in reversed(kept):
            entry = TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
        each.__traceback__ = entry
        pending += [x for x in (each.__cause__, each.__context__) if x and id(x) not in seen]
    return error
