"""Hands a run over to the adapter of its trainer, if we have one."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING, Any, Callable

from ..._data.messages import InputError
from ..._log import logger
from ..guarded import warn_on_error, wrap

if TYPE_CHECKING:
    from .follower import Follower


def follow_lightning(follower: Follower, module: Any) -> None:
    def callback(trainer: Any) -> Any:
        from ...lightning import GraphLogCallback
        from ..lightning import TrainHook, strategy_of

        class Callback(GraphLogCallback):
            """Records into the follower's logger, whatever loggers the trainer has."""

            def on_train_start(self, trainer: Any, pl_module: Any) -> None:
                if follower.takes_over(trainer.is_global_zero, _has(trainer.callbacks, self)):
                    with warn_on_error("follow the trainer"):
                        steps = follower.steps(strategy_of(trainer).root_device)
                        self._hook = TrainHook(trainer, steps)

            def __reduce__(self) -> Any:
                return module.Callback, ()  # for a spawned rank

        return Callback()

    wrap(module.Trainer, "fit", functools.partial(_with, follower, callback, lambda x: x))


def follow_transformers(follower: Follower, module: Any) -> None:
    def callback(trainer: Any) -> Any:
        from ...transformers import GraphLogCallback
        from ..transformers import TrainHook

        class Callback(GraphLogCallback):
            """Records into the follower's logger, whatever the trainer reports to."""

            def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                self.on_train_end(args, state, control)
                has_own = _has(trainer.callback_handler.callbacks, self)
                if follower.takes_over(state.is_world_process_zero, has_own):
                    self._hook = TrainHook(trainer, follower.steps(args.device))

        return Callback()

    holder = lambda trainer: trainer.callback_handler  # noqa: E731
    wrap(module.Trainer, "train", functools.partial(_with, follower, callback, holder))


def _has(callbacks: list[Any], ours: Any) -> bool:
    """Tell whether the script has added a `GraphLogCallback` of its own."""
    return any(isinstance(x, type(ours).__bases__) and x is not ours for x in callbacks)


def _with(
    follower: Follower,
    make_callback: Callable[[Any], Any],
    holder: Callable[[Any], Any],
    original: Callable[..., Any],
    trainer: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Train with our callback in the `callbacks` of the trainer's `holder`."""
    with contextlib.ExitStack() as changes:
        with warn_on_error("follow the trainer"):
            if not follower.is_in_trainer:
                ours, owner = make_callback(trainer), holder(trainer)
                changes.enter_context(follower.in_trainer())
                changes.callback(lambda: ours in owner.callbacks and owner.callbacks.remove(ours))
                owner.callbacks.insert(0, ours)  # before one that saves or evaluates
        return original(trainer, *args, **kwargs)


def follow_fairseq(follower: Follower, module: Any) -> None:
    from ..fairseq import compat

    try:
        compat.require_support()
    except InputError:
        logger.info("this fairseq is followed as a plain training loop instead")
        return
    from ..fairseq import install

    def choose(trainer: Any, has_flag: bool) -> Any:
        from ..fairseq.hook import hook_for

        follower.leave_to_trainer()
        is_ours = follower.takes_over(True, has_flag)
        return hook_for(trainer, follower.steps) if is_ours else None

    install.hook_choosers.append(choose)
