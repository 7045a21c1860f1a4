"""A script's calls of its models, and which of them belong to one step.

Only a backward pass proves that a call was training, and by then it must have been recorded. So a
recording starts at any call, and starts anew when a later one shows that it began too early.
"""

from __future__ import annotations

import ast
import functools
import linecache
import traceback
import warnings
from types import FrameType
from typing import Any, NamedTuple, Sequence

import torch
from torch import nn

from ..._capture.compat import private
from ..._capture.scopes.code import Code, local_variable
from .models import has_weights

_code = functools.lru_cache(maxsize=4096)(Code)


class ModelCall(NamedTuple):
    """A call of a module, or of compiled code, that no model's `__call__` has made."""

    model: nn.Module | None  # the outermost module with weights whose method is running
    site: int  # a hash of the stack, the module and the two modes
    loops: frozenset[tuple[str, int]]  # the script's loops around it
    has_grad: bool
    is_training: bool

    @property
    def may_train(self) -> bool:
        return self.has_grad and self.is_training


def is_nested(frame: FrameType, own_calls: int) -> bool:
    """Tell whether a model's call is running, beyond that many of the innermost modules'."""
    current: FrameType | None = frame
    while current is not None:
        if current.f_code is private.CALL_IMPL:
            own_calls -= 1
            if own_calls < 0 and has_weights(local_variable(current, "self")):
                return True
        current = current.f_back
    return False


def is_in_closure(frame: FrameType) -> bool:
    """Tell whether an optimizer's `step` has called this code."""
    frames = (each for each, _ in traceback.walk_stack(frame) if each.f_code.co_name == "step")
    return any(isinstance(local_variable(each, "self"), torch.optim.Optimizer) for each in frames)


def describe_call(module: nn.Module | None, frame: FrameType) -> tuple[ModelCall, FrameType]:
    """Return the call that torch's frame belongs to, and the frame that runs the step."""
    frames = [frame]
    while (caller := frames[-1].f_back) is not None:
        frames.append(caller)
    model, outside = module, 1
    for index, each in enumerate(frames[:-1]):
        name = _code(each.f_code).receiver
        receiver: Any = name and local_variable(each, name)
        if issubclass(type(receiver), nn.Module):
            model, outside = receiver if has_weights(receiver) else model, index + 1
        elif issubclass(type(receiver), torch.optim.Optimizer):  # it calls a closure
            outside = index + 1
    own = [each for each in frames[outside:] if not _code(each.f_code).is_library]
    loops = frozenset(
        (each.f_code.co_filename, lines.start)
        for each in own
        for lines in _loops(each.f_code.co_filename)
        if each.f_lineno in lines and lines.start >= each.f_code.co_firstlineno
    )
    modes = torch.is_grad_enabled(), getattr(model, "training", True)
    stack = (_code(each.f_code).position(each)[0] for each in frames)
    return ModelCall(model, hash((*stack, id(module), modes)), loops, *modes), frames[outside]


@functools.lru_cache(maxsize=256)
def _loops(file: str) -> list[range]:
    """Return the lines of each loop in a file."""
    try:
        with warnings.catch_warnings():  # Python has given them when it compiled the file
            warnings.simplefilter("ignore")
            tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # it has been edited since
        return []
    loops = (each for each in ast.walk(tree) if isinstance(each, (ast.For, ast.While)))
    return [range(each.lineno, (each.end_lineno or 0) + 1) for each in loops]


def is_from_step(error: BaseException | None, calls: Sequence[ModelCall]) -> bool:
    """Tell an error of a loop or of a model from one of the code that follows a trial call."""
    if not isinstance(error, Exception):
        return False
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(each.loops for each in calls) or private.CALL_IMPL in codes


def repeats_evaluation(call: ModelCall, earlier: Sequence[ModelCall]) -> bool:
    """Tell whether this is the next round of a loop that evaluates or generates."""
    is_repeated = any(each.site == call.site for each in earlier)
    return is_repeated and not any(each.may_train for each in earlier)


def has_left_eval_mode(earlier: Sequence[ModelCall]) -> bool:
    """Tell whether none of the earlier calls could train, and `train()` has been called since."""
    switched = (x for x in earlier if x.model is not None and x.model.training > x.is_training)
    return any(switched) and not any(each.may_train for each in earlier)


def begins_step(call: ModelCall, earlier: Sequence[ModelCall]) -> bool:
    """Tell whether the earlier calls, which no backward pass has followed, were something else."""
    same = [each for each in earlier if each.model is call.model]
    if has_left_eval_mode(earlier):
        return True
    if (
        call.has_grad
        and not any(x.may_train for x in earlier)
        and any(not x.has_grad for x in same)
    ):
        return True
    last = earlier[-1].loops
    if call.loops <= last:
        return False
    # A loop begins. It is the step's own if it unrolls a decoder after an encoder.
    is_set_up = not any(each.has_grad and each.loops for each in earlier)
    return is_set_up or len(same) == len(earlier) or bool(same and last - call.loops)
