"""Attaches a recorder to a running step, and detaches it again."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
from types import FrameType
from typing import Any, Iterable, NamedTuple

from torch import nn

from .._data.recording import Recording
from .._patching import Undo
from . import settings as settings_module
from .compat import compiled, private
from .compat.hooks import (
    forget_before_a_swap,
    hook_modules,
    keep_fused_paths,
    silence_compile_warning,
)
from .mode import RecordingMode
from .module_writer import CompiledCall
from .probe import ProbeKind
from .recorder import Guard, Recorder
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
        if self._suspended is not None or not is_ours or os.getpid() != guard.process:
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
