"""Attaches a recorder to a running step, through a TorchFunctionMode and hooks, and detaches it."""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
import threading
from types import FrameType
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .._data.recording import Recording, Role
from .._patching import Undo
from . import settings as settings_module
from .arguments import dropped_arguments
from .compat import compiled, private
from .compat.dispatch import DispatchMode, dispatch_mode_is_safe
from .compat.hooks import (
    forget_before_a_swap,
    hook_modules,
    keep_fused_paths,
    silence_compile_warning,
)
from .dataflow.indexing import indexing_is_hidden
from .module_writer import CompiledCall
from .ops import Op
from .probe import ProbeKind
from .recorder import FORKS, Guard, Recorder
from .scopes.code import local_variable, running_frame
from .settings import Settings


class RunningCall(NamedTuple):
    """A call that has begun, but has run no op yet."""

    module: nn.Module | None  # None for compiled code
    args: tuple[Any, ...]
    frame: FrameType  # torch's, which runs the hooks


class _Suspended(NamedTuple):
    """What to put back when the compiled code that is running has ended."""

    frame: FrameType
    call: CompiledCall | None
    modes_above: int | None  # None if our mode was off the stack anyway
    was_dispatching: bool


class Watcher:
    """Installs the mode and the module hooks, and takes both away while compiled code runs."""

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        frame: FrameType,
        *,
        probe_kinds: Iterable[ProbeKind],
        undo: Undo,
    ) -> None:
        """Record until `undo` closes. `frame` is the code that runs the step."""
        self._is_real_step = settings.is_training
        self._hooks = Undo()  # those that compiled code must not see
        self._suspended: _Suspended | None = None
        with private.disable_torch_function():
            recorder = self._recorder = Recorder(
                model, settings, frame, probe_kinds=probe_kinds, undo=undo
            )
        guard = self._guard = Guard(recorder)
        mode = self._mode = RecordingMode(guard, settings)
        silence_compile_warning(undo)
        forget_before_a_swap(recorder.forget, undo)
        compiled.listen(self, undo)
        undo.add(self._hooks.close)
        self._attach_hooks()
        if not settings.is_training:
            compiled.run_eagerly(undo)
        if mode.dispatch_mode is not None:
            mode.dispatch_mode.listen(undo)
        undo.add(private.remove_mode, mode)
        private.push_mode(mode)
        undo.add(setattr, guard, "is_on", False)
        guard.is_on = True

    def finish(self, error: BaseException | None) -> Recording:
        """Return the recording once `undo` has closed, or raise what went wrong in the recorder."""
        guard = self._guard
        fault, guard.fault, guard.has_stopped = guard.fault, None, True
        try:
            if fault is not None:
                raise RuntimeError(f"recording failed: {fault!r}") from fault
            with private.disable_torch_function():
                return self._recorder.finish(error)
        finally:
            self._recorder.release_frames()
            self._mode.dispatch_mode = self._suspended = None  # they refer back to their holders

    def join(self, module: nn.Module | None, args: tuple[Any, ...], frame: FrameType) -> None:
        """Catch up with the call of a module, or of compiled code, whose hooks are running."""
        # The caller's `with` blocks end before we do, and each pops whichever mode is on top.
        private.remove_mode(self._mode)
        above = itertools.takewhile(_ends_by_popping, reversed(private.active_modes()))
        private.push_mode(self._mode, under=len(list(above)))
        if module is None:
            self.compiled_code_starts(frame)
        else:
            self._guard.call(self._recorder.modules.before_module, module, args, frame)

    def limit_ops(self, more: int | None) -> bool:
        """Cut the recording short after that many more ops. Return False if it has been already."""
        recorder = self._recorder
        count = settings_module.MAX_OPS if more is None else recorder.producers.op_count + more
        is_whole = not self._guard.has_stopped or recorder.max_ops == settings_module.MAX_OPS
        if is_whole:
            recorder.max_ops = min(count, settings_module.MAX_OPS)
        return is_whole or self._guard.fault is not None

    def compiled_code_starts(self, frame: FrameType) -> None:
        """Take away all that dynamo could notice."""
        guard, dispatch_mode = self._guard, self._mode.dispatch_mode
        # A checkpoint calls compiled code again in the backward pass, on a GPU from another thread.
        is_ours = threading.get_ident() == guard.thread or private.is_in_backward()
        if self._suspended is not None or not is_ours or len(FORKS) != guard.forks:
            return
        self._recorder.autograd.stop_if_compiled()
        call = None
        if guard.is_listening():
            call = guard.call(self._recorder.modules.before_compiled, frame)
        was_dispatching = dispatch_mode is not None and dispatch_mode.pause()
        self._suspended = _Suspended(frame, call, private.remove_mode(self._mode), was_dispatching)
        self._hooks.close()

    def compiled_code_ends(self, frame: FrameType) -> None:
        suspended = self._suspended
        if suspended is None or suspended.frame is not frame:
            return
        self._suspended = None
        self._attach_hooks()
        if suspended.modes_above is not None:
            private.push_mode(self._mode, under=suspended.modes_above)
        if suspended.was_dispatching and self._mode.dispatch_mode is not None:
            self._mode.dispatch_mode.resume()
        if suspended.call is not None:
            after = self._recorder.modules.after_compiled
            compiled.on_return(frame, functools.partial(self._guard.call, after, suspended.call))

    def _attach_hooks(self) -> None:
        hook_modules(self._before_module, self._after_module, self._hooks)
        if self._is_real_step:
            keep_fused_paths(self._mode, self._hooks)

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if private.is_compiling():
            return
        if self._guard.is_listening():
            compiled.look_for_dynamo()
            self._guard.call(self._recorder.modules.before_module, module, args, sys._getframe(1))
        elif threading.get_ident() != self._guard.thread and not private.is_in_backward():
            self._recorder.probes.on_call_elsewhere(module)

    def _after_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not private.is_compiling() and self._guard.is_listening():
            after = self._recorder.modules.after_module
            self._guard.call(after, module, args, output, sys._getframe(1))


def _ends_by_popping(mode: object) -> bool:
    return not (isinstance(mode, RecordingMode) or private.is_default_device_mode(mode))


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
        if private.is_op_hidden():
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
