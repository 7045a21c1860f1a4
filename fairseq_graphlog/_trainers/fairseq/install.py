"""Puts the flags and the train hook into fairseq. With the flags off, they do nothing."""

from __future__ import annotations

import functools
import os
import weakref
from typing import TYPE_CHECKING, Any, Callable

from fairseq import utils

from ..._log import logger
from . import arrival, compat, inference
from .flags import add_flags, read_request

if TYPE_CHECKING:
    from .hook import TrainHook

_PACKAGE = __name__.partition(".")[0]
# By trainer, since hydra's --multirun runs all its jobs in one process.
_hooks: weakref.WeakKeyDictionary[Any, TrainHook | None] = weakref.WeakKeyDictionary()


def hook_fairseq() -> None:
    """Call this through `arrival.install`, which does it once and turns an error into a warning."""
    # These two come first, so that the same command line also starts a job that we can't watch.
    add_flags()
    _wrap(utils, "import_user_module", _import_user_module)
    compat.require_support()
    from fairseq import distributed_utils
    from fairseq.trainer import Trainer

    _wrap(distributed_utils, "call_main", _call_main)
    _wrap(Trainer, "train_step", _train_step)
    inference.install()


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def _import_user_module(original: Callable[[Any], None], args: Any) -> None:
    # fairseq would find this package imported under another path, and call that a clash.
    user_dir = getattr(args, "user_dir", None)
    if user_dir is None or os.path.basename(os.path.normpath(user_dir)) != _PACKAGE:
        original(args)


def _call_main(original: Callable[..., Any], cfg: Any, main: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        request = read_request(cfg)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    main = main if request is None else functools.partial(_main, main)
    return original(cfg, main, *args, **kwargs)


def _main(main: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Bring the hook along to a spawned rank, which is a new process."""
    arrival.install()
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
    try:
        request = read_request(compat.config_of(trainer))
        if request is None:
            return None
        from .hook import hook_for  # a run with the flag off never loads the recorder

        return hook_for(trainer, request)
    except Exception as fault:  # noqa: BLE001 - training goes on whatever it was
        logger.warning("no graph is logged (%s: %s)", type(fault).__name__, fault)
        return None
