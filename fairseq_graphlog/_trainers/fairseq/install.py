"""Adds the flags and hooks to fairseq. With the flags off, the hooks do nothing."""

from __future__ import annotations

import functools
import os
import weakref
from typing import TYPE_CHECKING, Any, Callable

from fairseq import utils

from ..guarded import warn_on_error, wrap
from . import autoinstall, compat
from .flags import add_flags, requested_updates

if TYPE_CHECKING:
    from .hook import TrainHook

_PACKAGE = __name__.partition(".")[0]
# By trainer, since hydra's --multirun runs all its jobs in one process.
_hooks: weakref.WeakKeyDictionary[Any, TrainHook | None] = weakref.WeakKeyDictionary()


def hook_fairseq() -> None:
    """Patch fairseq. Use `autoinstall.install`, which calls this once and only warns on errors."""
    # These two come first, so that an unsupported fairseq still accepts the command line.
    add_flags()
    wrap(utils, "import_user_module", _import_user_module)
    compat.require_support()
    from fairseq import distributed_utils
    from fairseq.trainer import Trainer

    wrap(distributed_utils, "call_main", _call_main)
    wrap(Trainer, "train_step", _train_step)
    # Each inference command begins by importing the user's code; not all use `call_main`.
    wrap(utils, "import_user_module", _hook_inference)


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
            from .inference import FirstBatch  # a run with the flag off never loads the recorder

            FirstBatch(cfg).install_hooks()


def _is_flag_on(cfg: Any) -> bool:
    """Tell if logging is on. Exit on a bad `--log-graph-at`, before any work is done."""
    try:
        return requested_updates(cfg) is not None
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None


def _call_main(original: Callable[..., Any], cfg: Any, main: Any, *args: Any, **kwargs: Any) -> Any:
    main = functools.partial(_main, main) if _is_flag_on(cfg) else main
    return original(cfg, main, *args, **kwargs)


def _main(main: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Install the plugin and run `main`, since a spawned rank is a new process."""
    autoinstall.install()
    return main(*args, **kwargs)


def _train_step(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer not in _hooks:
        _hooks[trainer] = _hook_for(trainer)
    hook = _hooks[trainer]
    if hook is None:
        return original(trainer, *args, **kwargs)
    samples = args[0] if args else kwargs.get("samples")
    with hook.around_step(trainer, len(samples) if isinstance(samples, list) else 1):
        return original(trainer, *args, **kwargs)


def _hook_for(trainer: Any) -> TrainHook | None:
    with warn_on_error("record the graph"):
        if (updates := requested_updates(compat.config_of(trainer))) is not None:
            from .hook import hook_for  # a run with the flag off never loads the recorder

            return hook_for(trainer, updates)
    return None
