"""Adds the flags and hooks to fairseq. With the flags off, the hooks do nothing."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import logging
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any, Callable, Iterator

from fairseq import utils

from ..._log import logger, warn_on_error
from ..._patching import Undo, wrap
from ..ignores import parse_ignores
from ..schedule import parse_steps
from . import autoinstall, compat
from .batches import timing_batches

if TYPE_CHECKING:
    from .adapter import FairseqAdapter

_PACKAGE = __name__.partition(".")[0]
_HELP = (
    "log the graph of the 1st, 10th, 100th, 1,000th step and so on to TensorBoard, "
    "and that of the step after a spike of the loss or the gradient norm"
)
_HELP_AT = (
    "log the graph of the steps that begin after this many updates, such as 0,10000; "
    "without --log-graph, of these only"
)
_HELP_IGNORE = "accept such findings, as in no-gradient:encoder.pooler; may be repeated"
_OWN_TRAINER = (
    "this job trains with a Trainer of its own, which --log-graph does not hook. Start it without "
    "the flag, as `fairseq-graphlog run train.py ...`"
)
# By trainer, since hydra's --multirun runs all its jobs in one process.
_hooks: weakref.WeakKeyDictionary[Any, FairseqAdapter | None] = weakref.WeakKeyDictionary()
_unended: list[tuple[int, FairseqAdapter]] = []  # each with its process
# Under `run`: given a trainer, and whether its flag is on, each may return its own hook.
hook_choosers: list[Callable[[Any, bool], FairseqAdapter | None]] = []


def hook_fairseq() -> None:
    """Patch fairseq. Use `autoinstall.install`, which calls this once and only warns on errors."""
    # These two come first, so that an unsupported fairseq still accepts the command line.
    _add_flags()
    wrap(utils, "import_user_module", _import_user_module)
    compat.require_support()
    from fairseq import distributed_utils
    from fairseq.trainer import Trainer

    wrap(distributed_utils, "call_main", _call_main)
    wrap(Trainer, "train_step", _train_step)
    # Each inference command begins by importing the user's code; not all use `call_main`.
    wrap(utils, "import_user_module", _hook_inference)


def _add_flags() -> None:
    switch = dataclasses.field(default=False, init=False, metadata={"help": _HELP})
    steps = dataclasses.field(default=None, init=False, metadata={"help": _HELP_AT})
    # The steps are not a list: fairseq would pass the text to eval().
    flags = [("log_graph", bool, switch), ("log_graph_at", Any, steps)]
    ignore = dataclasses.field(default=None, init=False, metadata={"help": _HELP_IGNORE})
    flags.append(("log_graph_ignore", Any, ignore))
    compat.add_common_options(dataclasses.fields(dataclasses.make_dataclass("Flags", flags)))
    compat.allow_repeats("--log-graph-ignore")


def _import_user_module(original: Callable[[Any], None], args: Any) -> None:
    # fairseq would find this package imported under another path, and report a name clash.
    user_dir = getattr(args, "user_dir", None)
    if user_dir is None or os.path.basename(os.path.normpath(user_dir)) != _PACKAGE:
        original(args)


def _hook_inference(original: Callable[[Any], None], args: Any) -> None:
    original(args)
    cfg = compat.whole_config(args)
    if _is_flag_on(cfg) and compat.setting(cfg, "common_eval.path"):
        with warn_on_error("record the graph"):
            from .inference import FirstBatch

            FirstBatch(cfg).install_hooks()


def _requested_updates(cfg: Any) -> frozenset[int] | None:
    """Return None if the flags are off, else the named updates: none for plain `--log-graph`."""
    at = compat.setting(cfg, "common.log_graph_at")
    updates = parse_steps(at, "--log-graph-at (common.log_graph_at)")
    return updates if updates or compat.setting(cfg, "common.log_graph") else None


def _is_flag_on(cfg: Any) -> bool:
    """Tell if logging is on. Exit on a bad option of ours, before any work is done."""
    try:
        parse_ignores(compat.setting(cfg, "common.log_graph_ignore"))
        return _requested_updates(cfg) is not None
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None


def _call_main(original: Callable[..., Any], cfg: Any, main: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_flag_on(cfg):
        main = functools.partial(_main, main, not compat.setting(cfg, "common_eval.path"))
    return original(cfg, main, *args, **kwargs)


def _main(main: Callable[..., Any], is_training: bool, cfg: Any, *args: Any, **kwargs: Any) -> Any:
    """Install the plugin and run `main`, since a spawned rank is a new process."""
    autoinstall.install()
    with contextlib.ExitStack() as stack:
        stack.enter_context(timing_batches())
        if is_training:
            stack.enter_context(_warning_if_unhooked(cfg))
        stack.push(lambda kind, error, traceback: _end_runs(error))
        if is_training:
            from ..beside import watching_job

            stack.enter_context(watching_job())
        return main(cfg, *args, **kwargs)


def _end_runs(error: BaseException | None) -> None:
    while _unended:
        process, hook = _unended.pop()
        if process == os.getpid():
            hook.end_run(error)


def _end_at_exit() -> None:
    """For a script that trains without `call_main`. fairseq closes its writers only afterwards."""
    _end_runs(getattr(sys, "last_value", None))


@contextlib.contextmanager
def _warning_if_unhooked(cfg: Any) -> Iterator[None]:
    """Say so if the block trains without the `Trainer.train_step` that we hook, or not at all."""
    from ..._capture.compat.optimizers import hook_steps

    earlier = weakref.WeakSet(_hooks)
    pending = Undo()

    def settle(level: int, why: str) -> None:
        pending.close()
        is_master = not compat.setting(cfg, "distributed_training.distributed_rank")
        if is_master and not hook_choosers and all(each in earlier for each in _hooks):
            logger.log(level, "no graph is logged: %s", why)

    hook_steps(lambda _: settle(logging.WARNING, _OWN_TRAINER), pending)
    try:
        yield
    finally:
        if not pending.is_empty:
            settle(logging.INFO, "the job ended before fairseq's Trainer had begun a step")


def _train_step(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer not in _hooks:
        _hooks[trainer] = _hook_for(trainer)
    hook = _hooks[trainer]
    if hook is None:
        return original(trainer, *args, **kwargs)
    samples = args[0] if args else kwargs.get("samples")
    return hook.train_step(trainer, samples, functools.partial(original, trainer, *args, **kwargs))


def _hook_for(trainer: Any) -> FairseqAdapter | None:
    with warn_on_error("record the graph"):
        cfg = compat.config_of(trainer)
        updates = _requested_updates(cfg)
        for choose in hook_choosers:
            if (hook := choose(trainer, updates is not None)) is not None:
                return hook
        if updates is not None:
            # A run with the flag off never loads the recorder.
            from .adapter import adapter_for, monitor_under_flag

            hook = adapter_for(trainer, functools.partial(monitor_under_flag, cfg, updates))
            if hook is not None:
                _unended.append((os.getpid(), hook))
                atexit.unregister(_end_at_exit)
                atexit.register(_end_at_exit)
            return hook
    return None
