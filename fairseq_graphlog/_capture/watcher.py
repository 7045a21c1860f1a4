"""Attaches a recorder to a running step, and keeps its faults away from that step."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
from types import FrameType, FunctionType
from typing import Any, Callable, Mapping, NamedTuple, Sequence, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .._data.recording import Recording, Role
from .._log import logger
from .._undo import Undo
from . import settings
from .arguments import dropped_arguments
from .compat import compiled, private
from .compat.dispatch import DispatchMode, dispatch_mode_is_safe
from .compat.fused import keep_fused_paths
from .compat.hooks import hook_modules, silence_compile_warning
from .compat.swapping import forget_before_a_swap
from .dataflow.indexing import indexing_is_hidden
from .module_writer import CompiledCall
from .ops import Op
from .probes.probe import remove_hooks
from .recorder import Recorder
from .scopes.code import local_variables

_T = TypeVar("_T")

# Where torch.autograd.backward bypasses the mode, only its look at the loss gives it away.
_BACKWARD = inspect.unwrap(torch.autograd.backward).__code__
_BACKWARD_IS_HIDDEN = "handle_torch_function" not in _BACKWARD.co_names


class _Aside(NamedTuple):
    """What to put back when the compiled code that is running has ended."""

    frame: FrameType
    call: CompiledCall | None
    modes_above: int | None  # None if our mode was off the stack anyway
    gaps_were_on: bool


class Watcher(TorchFunctionMode):
    """Every op runs exactly once, with its own arguments, whatever goes wrong in here."""

    def __init__(self, model: nn.Module, options: settings.Settings) -> None:
        super().__init__()
        self._model = model
        self._options = options
        self._ops: dict[object, Op] = {}
        self._attached = Undo()
        self._hooks = Undo()  # the part of it that compiled code must not see
        self._aside: _Aside | None = None
        self._recorder: Recorder
        self._has_stopped = False  # at a fault, at the limit on ops, or at the end
        watches_gaps = not options.is_real_step and dispatch_mode_is_safe()
        self._gaps = DispatchMode(self._run_unseen) if watches_gaps else None
        self._fault: Exception | None = None
        self._listening = False
        self._thread = threading.get_ident()
        self._process = os.getpid()
        self._unseen_in_a_row = 0
        self._indexing_is_hidden = indexing_is_hidden()

    def start(self, frame: FrameType) -> None:
        """Begin to watch; `frame` is the code that runs the step. If this raises, call `detach`."""
        undo = self._attached
        handles: list[Any] = []
        undo.add(remove_hooks, handles)
        with private.disable_torch_function():
            self._recorder = Recorder(self._model, self._options, frame, handles)
        silence_compile_warning(undo)
        forget_before_a_swap(self._forget, undo)
        compiled.listen(self, undo)
        undo.add(self._hooks.close)
        self._attach_hooks()
        if not self._options.is_real_step:
            compiled.run_eagerly(undo)
        if self._gaps is not None:
            self._gaps.listen(undo)
        undo.add(private.remove_mode, self)
        private.push_mode(self)
        self._listening = True

    def detach(self) -> None:
        """Remove all that was attached. May be called at any time, and more than once."""
        self._listening = False
        self._attached.close()

    def _attach_hooks(self) -> None:
        hook_modules(self._before_module, self._after_module, self._hooks)
        if self._options.is_real_step:
            keep_fused_paths(self, self._hooks)

    def compiled_code_starts(self, frame: FrameType) -> None:
        """Take away all that dynamo could notice."""
        # A checkpoint calls compiled code again in the backward pass, on a GPU from another thread.
        is_ours = threading.get_ident() == self._thread or private.is_in_backward()
        if self._aside is not None or not is_ours or os.getpid() != self._process:
            return
        self._avoid_compiled_autograd()
        call = (
            self._record(self._recorder.modules.before_compiled, frame)
            if self._is_listening()
            else None
        )
        gaps_were_on = self._gaps is not None and self._gaps.pause()
        self._aside = _Aside(frame, call, private.remove_mode(self), gaps_were_on)
        self._hooks.close()

    def compiled_code_ends(self, frame: FrameType) -> None:
        aside = self._aside
        if aside is None or aside.frame is not frame:
            return
        self._aside = None
        self._attach_hooks()
        if aside.modes_above is not None:
            private.push_mode(self, under=aside.modes_above)
        if aside.gaps_were_on and self._gaps is not None:
            self._gaps.resume()
        if aside.call is not None:
            conclude = functools.partial(
                self._record, self._recorder.modules.after_compiled, aside.call
            )
            compiled.on_return(frame, conclude)

    def stop(self, error: BaseException | None) -> Recording:
        """Remove all that was attached. Raises what went wrong in the recorder, if anything."""
        self.detach()
        self._has_stopped = True
        fault, self._fault = self._fault, None
        try:
            if fault is not None:
                raise RuntimeError(f"recording failed: {fault!r}") from fault
            with private.disable_torch_function():
                return self._recorder.finish(error)
        finally:
            self._recorder.close()
            self._gaps = self._aside = None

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
        if type(func) is FunctionType:
            with contextlib.suppress(Exception):
                kwargs.update(dropped_arguments(func, args, kwargs, sys._getframe(1)))
        if not self._is_listening():
            return func(*args, **kwargs)
        op = self._op(func)
        if op is None or op.is_query:
            if _BACKWARD_IS_HIDDEN:
                self._look_for_backward(sys._getframe(1))
            answer = func(*args, **kwargs)
            if op is not None and op.gets_gradient:
                self._record(self._recorder.ops.gradient_taken, args[0], answer)
            return answer
        self._unseen_in_a_row = 0
        if op.runs_branches and not self._options.is_real_step:
            args = [self._in_view(each) if callable(each) else each for each in args]
        gaps, frame = self._gaps, sys._getframe(1)
        if gaps is None:
            return self._run(op, func, args, kwargs, frame)
        paused = gaps.pause()
        try:
            return self._run(op, func, args, kwargs, frame)
        finally:
            if paused:
                gaps.resume()

    def _in_view(self, branch: Callable[..., _T]) -> Callable[..., _T]:
        """Uncompiled, the branches of torch.cond read weights that the op itself is not given."""

        def watched(*args: Any) -> _T:
            private.push_mode(self)
            self._listening = True
            try:
                return branch(*args)
            finally:
                self._listening = False
                private.remove_mode(self)

        return watched

    def _is_listening(self) -> bool:
        # Backward threads and forked data loaders inherit the mode.
        return (
            self._listening
            and threading.get_ident() == self._thread
            and os.getpid() == self._process
            and not private.is_jit_tracing()
        )

    def _op(self, func: Callable[..., Any]) -> Op | None:
        try:
            op = self._ops.get(func)
            if op is None:
                op = self._ops[func] = Op(func)
        except Exception as fault:  # noqa: BLE001 - raised again by stop()
            self._fault, self._has_stopped = self._fault or fault, True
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
        self._listening = False  # what the op itself calls is part of the op
        try:
            self._announce(op, args, kwargs)
            pending = self._record(self._recorder.ops.before_op, op, args, kwargs, frame)
            if pending is None:
                return func(*args, **kwargs)
            try:
                result = func(*args, **kwargs)
            except Exception as error:
                self._record(self._recorder.ops.op_raised, pending, args, kwargs, error)
                raise
            self._record(self._recorder.ops.after_op, pending, args, kwargs, result, variant)
            return result
        finally:
            self._listening = True

    def _announce(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        options = self._options
        if op.is_backward or op.is_autograd_grad:
            self._avoid_compiled_autograd()
        if options.before_backward is not None and op.is_backward:
            options.before_backward()
        if options.before_write is not None:
            # On old torch, `weight.data[0] = x` shows only its `.data`.
            is_last_chance = self._indexing_is_hidden and op.role is Role.DETACH
            try:
                targets = args[:1] if is_last_chance else op.may_change(args, kwargs)
            except Exception as fault:  # or it would pass for the model's error
                self._fault, self._has_stopped = self._fault or fault, True
                raise
            if targets:
                options.before_write(targets)

    def _avoid_compiled_autograd(self) -> None:
        if compiled.compiles_backward():
            self._recorder.autograd.stop_watching()

    def _record(self, method: Callable[..., _T], *args: Any) -> _T | None:
        if self._has_stopped:
            return None
        was_listening, self._listening = self._listening, False
        try:
            if not self._recorder.is_full():
                with private.disable_torch_function():
                    return method(*args)
        except Exception as fault:  # noqa: BLE001 - raised again by stop()
            self._fault = _without_variables(fault)
        finally:
            self._listening = was_listening
        self._has_stopped = True
        self._recorder.release_frames()
        return None

    def _forget(self, tensor: torch.Tensor) -> None:
        self._recorder.forget(tensor)

    def _before_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if private.is_compiling():
            return
        if self._is_listening():
            compiled.look_for_dynamo()
            self._record(self._recorder.modules.before_module, module, args, sys._getframe(1))
        elif threading.get_ident() != self._thread and not private.is_in_backward():
            self._recorder.probes.on_call_elsewhere(module)

    def _after_module(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not private.is_compiling() and self._is_listening():
            self._record(
                self._recorder.modules.after_module, module, args, output, sys._getframe(1)
            )

    def _look_for_backward(self, frame: FrameType | None) -> None:
        for _ in range(3):
            if frame is None or frame.f_code is _BACKWARD:
                break
            frame = frame.f_back
        if frame is not None and frame.f_code is _BACKWARD and frame.f_back is not None:
            self._avoid_compiled_autograd()
            if self._options.before_backward is not None:
                self._options.before_backward()
            losses = local_variables(frame).get("tensors")
            self._record(self._recorder.ops.before_backward, losses, frame.f_back)

    def _run_unseen(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        frame: FrameType,
    ) -> Any:
        op = self._op(func) if self._is_listening() else None
        if op is None or op.is_query:
            return func(*args, **kwargs)
        if op.name not in ("detach", "alias"):
            self._unseen_in_a_row += 1
            return self._run(op, func, args, kwargs, frame, self._unseen_in_a_row)
        # torch makes these for itself, as when it saves a tensor for the backward pass.
        with private.disable_torch_function():
            copy = func(*args, **kwargs)
        self._record(self._recorder.ops.alias, args[0], copy)
        return copy


def _without_variables(fault: Exception) -> Exception:
    """Keep the fault's traceback as text only, since its frames hold the step's tensors."""
    logger.debug("recording failed", exc_info=fault)
    fault.__context__ = None
    return fault.with_traceback(None)
