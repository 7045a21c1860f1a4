"""The TorchFunctionMode through which the ops of a step reach the recorder."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any, Callable, Mapping, Sequence, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from .._data.recording import Role
from .arguments import dropped_arguments
from .compat import private
from .compat.dispatch import DispatchMode, dispatch_mode_is_safe
from .dataflow.indexing import indexing_is_hidden
from .ops import Op
from .recorder import Guard
from .scopes.code import local_variable, running_frame
from .settings import Settings

_T = TypeVar("_T")

# Where torch.autograd.backward bypasses the mode, only its look at the loss gives it away.
_BACKWARD = inspect.unwrap(torch.autograd.backward).__code__
_BACKWARD_IS_HIDDEN = "handle_torch_function" not in _BACKWARD.co_names


class RecordingMode(TorchFunctionMode):
    """A TorchFunctionMode that hands each op to the recorder.

    Every op runs exactly once, with its own arguments, whatever goes wrong in the recorder.
    """

    def __init__(self, guard: Guard, settings: Settings) -> None:
        super().__init__()
        self._guard = guard
        self._writer = guard.recorder.ops
        self._settings = settings
        self.is_training = settings.is_training
        self._ops: dict[object, Op] = {}
        self._dispatched_in_a_row = 0
        self._indexing_is_hidden = indexing_is_hidden()
        # In a call of our own, this catches the ops that bypass a function mode.
        can_dispatch = not settings.is_training and dispatch_mode_is_safe()
        self.dispatch_mode = DispatchMode(self._on_dispatch) if can_dispatch else None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if private.is_compiling():
            return func(*args, **kwargs)
        op, guard, frame = self._op(func), self._guard, sys._getframe(1)
        if op is not None and op.defaults and not op.defaults.keys() <= kwargs.keys():
            kwargs.update(dropped_arguments(op, args, kwargs, frame))
        if op is None or op.is_query:
            if _BACKWARD_IS_HIDDEN and guard.is_listening():
                self._look_for_backward(frame)
            answer = func(*args, **kwargs)
            if op is not None and op.gets_gradient and guard.is_listening():
                guard.call(self._writer.gradient_taken, args[0], answer)
            return answer
        if not guard.is_listening():
            return func(*args, **kwargs)
        self._dispatched_in_a_row = 0
        if op.runs_branches and not self._settings.is_training:
            args = [self._recorded(each) if callable(each) else each for each in args]
        dispatch_mode = self.dispatch_mode
        if dispatch_mode is None or not dispatch_mode.pause():
            return self._run(op, func, args, kwargs, frame)
        try:
            return self._run(op, func, args, kwargs, frame)
        finally:
            dispatch_mode.resume()

    def _on_dispatch(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        frame: FrameType,
    ) -> Any:
        """Record an op that reached only the dispatcher, as those of TorchScript and C++ do."""
        op = self._op(func) if self._guard.is_listening() else None
        if op is None or op.is_query:
            return func(*args, **kwargs)
        if op.name not in ("detach", "alias"):
            self._dispatched_in_a_row += 1
            return self._run(op, func, args, kwargs, frame, self._dispatched_in_a_row)
        # torch makes these for itself, as when it saves a tensor for the backward pass.
        with private.disable_torch_function():
            copy = func(*args, **kwargs)
        self._guard.call(self._writer.alias, args[0], copy)
        return copy

    def _op(self, func: Callable[..., Any]) -> Op | None:
        try:
            op = self._ops.get(func)
            if op is None:
                op = self._ops[func] = Op(func)
        except Exception as fault:  # noqa: BLE001 - raised again when the step is over
            if self._guard.is_listening():
                self._guard.fail(fault)
            return None
        return op

    def _run(
        self,
        op: Op,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        frame: FrameType,
        variant: int = 0,
    ) -> Any:
        guard, writer = self._guard, self._writer
        guard.is_on = False
        try:
            if op.is_backward or op.is_autograd_grad:
                self._before_autograd(op.is_backward)
            if self._settings.before_write is not None and (kwargs or not op.is_pure):
                self._announce_writes(self._settings.before_write, op, args, kwargs)
            pending = guard.call(writer.before_op, op, args, kwargs, frame)
            if pending is None:
                return func(*args, **kwargs)
            try:
                result = func(*args, **kwargs)
            except Exception as error:
                guard.call(writer.op_raised, pending, error)
                raise
            guard.call(writer.after_op, pending, result, variant)
            return result
        finally:
            guard.is_on = True

    def _announce_writes(
        self, notify: Callable[..., None], op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Tell the sandbox which tensors an op may change, so that it can copy them first."""
        # On old torch, `weight.data[0] = x` shows only its `.data`.
        is_last_chance = self._indexing_is_hidden and op.role is Role.DETACH
        try:
            targets = args[:1] if is_last_chance else op.may_change(args, kwargs)
        except Exception as fault:  # or it would pass for the model's error
            self._guard.fail(fault)
            raise
        if targets:
            notify(targets)

    def _before_autograd(self, fills_gradients: bool) -> None:
        self._guard.recorder.autograd.stop_if_compiled()
        if fills_gradients and self._settings.before_backward is not None:
            self._settings.before_backward()

    def _recorded(self, branch: Callable[..., _T]) -> Callable[..., _T]:
        """Wrap a branch of torch.cond, which reads weights that the op itself is not given."""

        def recorded(*args: Any) -> _T:
            private.push_mode(self)
            self._guard.is_on = True
            try:
                return branch(*args)
            finally:
                self._guard.is_on = False
                private.remove_mode(self)

        return recorded

    def _look_for_backward(self, caller: FrameType) -> None:
        frame = running_frame(_BACKWARD, caller)
        if frame is not None and frame.f_back is not None:
            self._before_autograd(True)
            losses = local_variable(frame, "tensors")
            self._guard.call(self._writer.before_backward, losses, frame.f_back)
