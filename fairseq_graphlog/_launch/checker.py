"""What `fairseq-graphlog check` does in a process that uses torch: it gives the verdict.

Then it waits to be killed. An exception would not do: a script can catch one, and a launcher that
sees its worker end starts it again.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import time
import traceback
from typing import TYPE_CHECKING, Any, NoReturn

from .._data.findings import WARNING, not_checked
from .._data.messages import InputError
from .._patching import Undo, after_import, wrap
from .._training.fairseq import compat
from .follower import Follower, rank, without_our_frames
from .job import FAILURE, VERDICT, Job
from .verdict import Verdict

if TYPE_CHECKING:
    from torch import nn

    from .._passes.training_call import Outcome
    from .._training.monitor import TrainingMonitor


class Checker(Follower):
    """Records the first updates of whatever trains, and stops the script after them."""

    command = "check"
    shares_steps = True
    log_level = logging.WARNING

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job, self._verdict = job, Verdict()
        self._is_stopping = self._has_compiled = False

    def attach(self) -> None:
        super().attach()
        _divert_savers()

    def _follow_torch(self, torch: Any) -> None:
        from .._capture.compat.compiled import run_eagerly
        from .._training.script.leaks import LeakSearch
        from .dry_run import DryRun, Stall
        from .ranks import RankReporter

        self._ranks, self._leaks = RankReporter(self.job, Undo()), LeakSearch()
        self._dry_run = DryRun(self._verdict, lambda: self._ranks.is_undecided)
        self._stall = Stall(lambda what: self._stop(f"the script was stopped after {what},"))
        super()._follow_torch(torch)
        after_import("torch._dynamo", lambda _: run_eagerly(Undo()))
        if hasattr(torch, "compile"):
            wrap(torch, "compile", self._compile)

    def _compile(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._has_compiled |= not kwargs.get("disable")
        return original(*args, **kwargs)

    def new_monitor(self) -> TrainingMonitor:
        return self._dry_run.new_monitor(
            lambda: self._stop(f"the script took {self._dry_run.tried} steps"), [self._leaks.probe]
        )

    def model_called(self, model: nn.Module | None) -> None:
        super().model_called(model)
        self._stall.count_call(None if self.has_trained else model)

    def training_seen(self) -> None:
        super().training_seen()
        self._stall.count_pass()
        self._ranks.before_backward()

    def cannot_follow(self, reason: str) -> None:
        self._stop("", InputError(f"{reason}, and cannot be followed there"))

    def finish(self, error: BaseException | None) -> None:
        if self.loop and self.is_writer() and (self.has_trained or error is not None):
            self._conclude("the script ended", error, has_ended=True)
            if self.has_trained or self._verdict.findings:
                self._deliver(self._verdict)
        if error is not None:  # the command may go on, and train in another process
            failure = Verdict(error=without_our_frames(error), fairseq=compat.imported_fairseq())
            self.job.send(FAILURE, failure.portable())

    def _stop(self, why: str, error: InputError | None = None) -> None:
        """Give the verdict, and run no more of the script."""
        if self.is_writer() and not self._is_stopping:
            self._conclude(why, error)
            self._deliver(self._verdict)

    def _conclude(self, why: str, error: BaseException | None, has_ended: bool = False) -> None:
        verdict, self._is_stopping = self._verdict, True
        try:
            raised = None if isinstance(error, InputError) else error
            if self.beside is not None:
                self.beside.seen.is_cut_short |= not has_ended
            super().finish(raised)
            if self._dry_run.monitor is not None:
                self._dry_run.monitor.end_update(raised)
            if isinstance(error, FloatingPointError) and self._dry_run.unchecked:
                verdict.stop_at_nan(error)
            elif error is not None:
                verdict.error = without_our_frames(error)
            else:
                self._dry_run.conclude(why, self._ask)
        except Exception as fault:  # noqa: BLE001 - it is reported
            verdict.error = fault
            _show(fault)

    def _ask(self) -> Outcome:
        of_ranks, covered = self._ranks.conclude()
        # Rank 0 may have found by itself why they drift.
        known = {each.kind for each in self._verdict.findings if each.level == WARNING}
        of_ranks = [x for x in of_ranks if x.finding.kind not in known or not x.finding.affected]
        findings, coverage = self._leaks.run()
        findings, coverage = [*findings, *of_ranks], [*coverage, *covered]
        left = ("validation", "saving", "decoding") if compat.imported_fairseq() else ()
        why = "the job does not go through fairseq's `call_main` and `load_checkpoint`"
        return findings, [*coverage, *(not_checked(what, why) for what in left)]

    def _deliver(self, verdict: Verdict) -> NoReturn:
        try:
            verdict.fairseq = compat.imported_fairseq()
            if self._has_compiled and verdict.coverage:
                why = "it ran eagerly, so that its ops could be seen"
                verdict.not_checked("what `torch.compile` makes of the code", why, by_design=True)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):  # it may be closed, or the script's own
                    stream.flush()
            self.job.send(VERDICT, verdict.portable())
            self._wait_for_end()
        finally:
            os._exit(2)

    def _wait_for_end(self) -> None:
        while os.path.isdir(self.job.folder):
            time.sleep(1)

    def _follow_fairseq(self, module: Any) -> bool:
        """Make a dry run of a job on fairseq, whichever script or launcher has started it."""
        if not super()._follow_fairseq(module):
            return False
        from .fairseq_check import Launcher, replace_training

        def keep_first_rank() -> None:
            if rank():
                self._wait_for_end()

        def take_over() -> None:
            self.leave_to_trainer()
            self._is_stopping = True
            self._ranks.conclude()

        def deliver(verdict: Verdict) -> NoReturn:
            _show(verdict.error)
            self._deliver(verdict)

        replace_training(
            Launcher(self._verdict, keep_first_rank, lambda: self.has_trained, take_over, deliver)
        )
        return True


def _show(error: BaseException | None) -> None:
    if error is not None and not isinstance(error, InputError):
        traceback.print_exception(type(error), error, error.__traceback__)


# By module: a function, the position and the name of its path, and the mode in which it opens that.
_SAVERS = {
    "torch": [
        ("save", 1, "f", "w"),
        ("serialization.save", 1, "f", "w"),
        ("load", 0, "f", "r"),
        ("jit.RecursiveScriptModule.save", 1, "f", "w"),
        ("jit.ScriptModule.save", 1, "f", "w"),
        ("jit.save", 1, "f", "w"),
        ("jit.load", 0, "f", "r"),
    ],
    "safetensors": [("serialize_file", 1, "filename", "w"), ("safe_open", 0, "filename", "r")],
    "tokenizers": [("Tokenizer.save", 1, "path", "w")],
    "h5py": [("File.__init__", 1, "name", "")],  # its next argument is the mode
    "sqlite3": [("connect", 0, "database", "a"), ("dbapi2.connect", 0, "database", "a")],
}


def _divert_savers() -> None:
    """Extend the diversion of writes to the libraries that open files in compiled code."""
    if files := getattr(sys.modules.get("graphlog_diversion"), "active", None):
        for module, functions in _SAVERS.items():
            after_import(module, functools.partial(_divert_all, files, functions))


def _divert_all(files: Any, functions: list[tuple[str, int, str, str]], module: Any) -> None:
    for path, position, keyword, mode in functions:
        *parents, name = path.split(".")
        owner = functools.reduce(lambda each, part: getattr(each, part, None), parents, module)
        if hasattr(owner, name):  # new torch has no TorchScript
            _divert(files, owner, name, position, keyword, mode)


def _divert(
    files: Any, owner: Any, name: str, position: int, keyword: str, usual_mode: str
) -> None:
    def moved(path: Any, mode: str) -> Any:
        if not isinstance(path, (str, os.PathLike)) or str(path).startswith((":", "file:")):
            return path  # a file object, or SQLite's ":memory:" or URI
        if mode != "r":
            with contextlib.suppress(PermissionError):  # SQLite then only reads
                return files.for_writing(path, keep=mode != "w")
        return files.for_reading(path)

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        mode = usual_mode or kwargs.get("mode", [*args[position + 1 :], "r"][0])
        if keyword in kwargs:
            kwargs[keyword] = moved(kwargs[keyword], mode)
        args = tuple(moved(x, mode) if i == position else x for i, x in enumerate(args))
        return original(*args, **kwargs)

    if isinstance(kind := getattr(owner, name), type):  # it must still do for an annotation
        setattr(owner, name, type(name, (), {"__new__": lambda _, *x, **y: call(kind, *x, **y)}))
    else:
        wrap(owner, name, call)
