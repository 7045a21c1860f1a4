"""What torch has no public way to tell of optimizers and loss scalers."""

from __future__ import annotations

import gc
import sys
import threading
import traceback
from types import FrameType
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..._data.observations import UserLine
from ..._patching import SharedPatch, Undo
from ..scopes.code import code_cache, local_variable
from . import private
from .compiled import never_compiled

_T = TypeVar("_T")

# An empty method that torch calls after every `step`, for its profiler to see.
_MARKER = "_optimizer_step_code"
_original: Any = getattr(Optimizer, _MARKER, None)
_patch = SharedPatch(lambda undo: undo.replace(Optimizer, _MARKER, _after_step))
_eval_frame = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
_set_compiler: Callable[[Any], Any] = getattr(_eval_frame, "set_eval_frame", lambda _: None)


class _Hook(NamedTuple):
    """A listener to the steps of one thread."""

    listener: Callable[[Optimizer], None]
    thread: int
    is_last: bool


def hook_steps(listener: Callable[[Optimizer], None], undo: Undo, is_last: bool = False) -> None:
    """Call a listener after each optimizer step of this thread, until `undo` closes.

    torch's global optimizer hooks won't do: adding or removing one makes a step raise that is
    walking them in another thread. And torch 1.13 has none.
    """
    if _original is not None:
        _patch.use(_Hook(listener, threading.get_ident(), is_last), undo)


@never_compiled
def _after_step(self: Optimizer) -> None:
    if not private.is_compiling():
        compiler = _set_compiler(None)  # inside a compiled step, it would compile the listeners
        try:
            for hook in sorted(_patch.users, key=lambda each: each.is_last):
                if hook.thread == threading.get_ident():
                    hook.listener(self)
        finally:
            _set_compiler(compiler)
    _original(self)


class StepCallers:
    """Finds the line outside torch that called an optimizer's `step`, or a trainer's proxy's.

    Without an optimizer, it finds the line that made the running call into torch.
    """

    def __init__(self) -> None:
        self._code = code_cache(None)

    def source_of(self, optimizer: Optimizer | None = None) -> tuple[str, str]:
        """Return `file:line`, bare and with the file's path inside its package, or nothing."""
        caller = own = None
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            code = self._code(frame.f_code)
            is_step = optimizer and code.name == "step" and code.receiver
            receiver = local_variable(frame, "self") if is_step else None
            groups = receiver.param_groups if isinstance(receiver, Optimizer) else None
            if optimizer and groups is optimizer.param_groups:
                caller = own = None
            elif own is None and not code.is_library:
                caller = caller or code.position(frame)[1:]
                own = code.position(frame)[2] if code.is_own else None
        if caller is None or own in (None, caller[1]):
            return caller or ("", "")
        return UserLine(own or "").beside(caller[1])


def call_site() -> int:
    """Return a hash of the lines that are running."""
    frames = traceback.walk_stack(sys._getframe(1))
    return hash(tuple((id(frame.f_code), line) for frame, line in frames))


def held_by(optimizers: Iterable[Any]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for group in getattr(optimizer, "param_groups", ()):
            yield from group["params"]


def live_instances(base: type[_T]) -> list[_T]:
    """Search the heap, which takes some milliseconds. What `gc.freeze` has hidden is not found."""
    kinds = [base]
    for kind in kinds:
        kinds += [each for each in kind.__subclasses__() if each not in kinds]
    return [each for each in gc.get_referrers(*kinds) if issubclass(type(each), base)]


def scheduler_count(optimizer: Any) -> float:
    """Return how far torch's schedulers of an optimizer have counted, or 0 if it has none."""
    schedulers: list[Any] = live_instances(torch.optim.lr_scheduler.LambdaLR.__mro__[1])
    return max(
        (
            getattr(each, "last_epoch", 0)
            for each in schedulers  # it may hold a wrapper of the optimizer
            if getattr(vars(each).get("optimizer"), "param_groups", None) is optimizer.param_groups
        ),
        default=0,
    )


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


GRAD_SCALER: Any = (
    getattr(getattr(torch, "amp", None), "GradScaler", None) or torch.cuda.amp.GradScaler
)


def scale_of(scaler: object) -> Tensor | None:
    """Return a `GradScaler`'s factor, if it is in use. `get_scale` would wait for the device."""
    scale = getattr(scaler, "_scale", None)
    return scale if isinstance(scale, Tensor) else None


def loss_scale(frame: FrameType, factors: Sequence[Any]) -> Tensor | float | None:
    """Return the scale, if these are the factors of a scaler's product in this frame."""
    function = frame.f_code.co_name
    if function in ("scale", "apply_scale") and isinstance(factors[-1], Tensor):
        return factors[-1] if isinstance(local_variable(frame, "self"), GRAD_SCALER) else None
    is_deepspeeds = str(frame.f_globals.get("__name__")).startswith("deepspeed.runtime.")
    if is_deepspeeds and function in ("scale_loss", "scale_if_loss", "backward"):
        loss, scale = factors
        # In full precision it multiplies by 1, and skips no update.
        if isinstance(scale, (int, float)) and scale != 1 and loss.requires_grad and not loss.dim():
            return float(scale)
    return None
