"""The recorder of one step, and the guard that keeps its faults away from that step."""

from __future__ import annotations

import os
import threading
from types import FrameType
from typing import Any, Callable, Iterable, TypeVar

from torch import Tensor, nn

from .._data.graph import Kind
from .._data.recording import Recording
from .._log import logger
from .._patching import Undo
from . import settings as _settings
from .compat import private
from .dataflow.autograd import AutogradWatch
from .dataflow.origins import Origins
from .dataflow.producers import Producers
from .dataflow.table import TensorTable
from .failures import FailureWatch
from .module_writer import ModuleWriter, Results
from .op_writer import OpWriter, Parts
from .probe import Context, ProbeKind, Probes
from .scopes.inventory import Inventory
from .scopes.ownership import assign_modules
from .scopes.stack import CallStack
from .settings import Settings

_T = TypeVar("_T")
FORKS: list[None] = []  # grows in a forked child. Asking for the process's id takes longer
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: FORKS.append(None))


class Recorder:
    """Builds the recording of one step. Call its methods with torch functions disabled.

    No part refers back to one that holds it, so the model is freed without the garbage collector.
    """

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        frame: FrameType,
        *,
        probe_kinds: Iterable[ProbeKind],
        undo: Undo,
    ) -> None:
        """`undo` gets the removal of each hook that the recorder or a probe attaches."""
        hooks_undo = Undo()
        undo.add(hooks_undo.close)
        self.max_ops = _settings.MAX_OPS
        recording = Recording(unused_breaks_ddp=settings.unused_breaks_ddp)
        stack = CallStack(recording, settings.ignored, is_our_call=not settings.is_training)
        inventory = Inventory(model, settings.extra_modules, recording)
        tensors = TensorTable(recording.nodes, inventory)
        context = Context(recording, settings, model, inventory, tensors, hooks_undo)
        probes = self.probes = Probes(context, probe_kinds)
        autograd = self.autograd = AutogradWatch(probes)
        producers = self.producers = Producers(recording, tensors, autograd, probes)
        origins = Origins(producers, autograd, inventory, stack)
        parts = self._parts = Parts(
            recording, settings, stack, inventory, producers, origins, probes
        )
        self._failures = FailureWatch(recording, producers, autograd)
        self._results = Results(parts)
        self.ops = OpWriter(parts, self._failures)
        self.modules = ModuleWriter(parts, model, self.ops, self._results)
        stack.start(frame)
        if settings.inputs is not None:
            origins.add_inputs(settings.inputs(), stack.locate(frame))
            origins.inputs_are_named = True

    def cut_short(self) -> None:
        self._parts.recording.cut_short_at = self.max_ops

    def forget(self, tensor: Tensor) -> None:
        """Drop every weak reference to a tensor. Its next reader finds its origin anew."""
        parts = self._parts
        for holder in (self.producers.tensors, parts.inventory, parts.origins.gradients):
            holder.forget(tensor)

    def release_frames(self) -> None:
        self._parts.stack.unwind(0)

    def finish(self, error: BaseException | None) -> Recording:
        """Add the outputs, the names and the probes' results. `error` is what ended the step."""
        recording, _, stack, inventory, _, _, probes = self._parts
        if isinstance(error, Exception) and recording.cut_short_at is None:
            recording.failure = self._failures.conclude(error, stack)
        recording.losses = recording.losses or self.ops.differentiated
        self._results.add_outputs(is_complete=error is None and recording.cut_short_at is None)
        self.release_frames()
        modules = inventory.describe_modules()
        for name, module in modules.items():
            info, key = recording.modules[name], id(module)
            info.output_shape = self.modules.output_shapes.get(key)
            info.outputs = self.modules.outputs.get(key, info.outputs)
        assign_modules(recording, stack.module_calls, modules, inventory.extra_modules.values())
        recording.observations.returned = {
            index: call.module
            for index, call in self.modules.returned.items()
            if call.module is not None
        }
        inputs = (node.device for node in recording.nodes if node.kind is Kind.INPUT)
        recording.home_device = inventory.home_device or next(inputs, "")
        probes.conclude(modules)
        return recording


class Guard:
    """Every call into the recorder goes through `call`. After a fault, nothing more is recorded."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.is_on = False  # also False inside an op or the recorder, whose own calls are no ops
        self.has_stopped = False  # at a fault, at the limit on ops, or at the end
        self.fault: Exception | None = None
        self.thread = threading.get_ident()
        self.forks = len(FORKS)

    def is_listening(self) -> bool:
        """Tell whether what runs just now is part of the step."""
        # Backward threads and forked data loaders inherit the mode.
        return (
            self.is_on
            and threading.get_ident() == self.thread
            and len(FORKS) == self.forks
            and not private.is_jit_tracing()
        )

    def call(self, method: Callable[..., _T], *args: Any) -> _T | None:
        """Run a method of the recorder. Return None if it raised, or if recording has stopped."""
        if self.has_stopped:
            return None
        was_on, self.is_on = self.is_on, False
        try:
            if self.recorder.producers.op_count < self.recorder.max_ops:
                with private.disable_torch_function():
                    return method(*args)
            self.recorder.cut_short()
        except Exception as fault:  # noqa: BLE001 - raised again when the step is over
            self.fail(fault)
        finally:
            self.is_on = was_on
        self.has_stopped = True
        self.recorder.release_frames()
        return None

    def fail(self, fault: Exception) -> None:
        """Stop recording, and keep the first fault without its frames, which hold tensors."""
        logger.debug("recording failed", exc_info=fault)
        fault.__context__ = None
        self.fault, self.has_stopped = self.fault or fault.with_traceback(None), True
