"""Sets up the parts that record one step, and concludes their work."""

from __future__ import annotations

from types import FrameType
from typing import Any

from torch import Tensor, nn

from .._data.graph import Kind
from .._data.recording import Recording
from . import settings as _settings
from .dataflow.autograd import AutogradWatch
from .dataflow.origins import Origins
from .dataflow.producers import Producers
from .failures import FailureWatch
from .module_writer import ModuleWriter
from .op_writer import OpWriter
from .parts import Parts
from .probes import PROBES
from .probes.opaque import mark_unmeasured
from .probes.probe import Context, Probes
from .results import Results
from .scopes.inventory import Inventory
from .scopes.ownership import assign_modules
from .scopes.stack import CallStack
from .settings import Settings


class Recorder:
    """Its methods must be called with torch functions unobserved."""

    def __init__(
        self, model: nn.Module, settings: Settings, frame: FrameType, hooks: list[Any]
    ) -> None:
        """`hooks` gets the handle of each hook that is attached, for the caller to remove."""
        recording = Recording()
        stack = CallStack(recording, settings.ignored, not settings.is_real_step)
        inventory = Inventory(model, settings.companions)
        context = Context(
            recording,
            settings,
            model,
            lambda tensor: producers.edge_of(tensor),
            lambda tensor: producers.is_weight(tensor),
            inventory.managed,
            inventory.managed_nodes,
            hooks,
        )
        probes = self.probes = Probes(context, (*PROBES, *settings.extra_probes))
        autograd = self.autograd = AutogradWatch(probes)
        producers = self._producers = Producers(recording, autograd, inventory, probes)
        origins = Origins(producers, autograd, inventory, lambda: stack.top)
        parts = self._parts = Parts(
            recording, settings, stack, inventory, producers, origins, probes
        )
        self._failures = FailureWatch(recording, producers, autograd)
        self._results = Results(parts)
        self.ops = OpWriter(parts, self._failures, self._results)
        self.modules = ModuleWriter(parts, model, self.ops, self._results)
        stack.start(frame)
        if settings.inputs is not None:
            origins.add_inputs(settings.inputs(), stack.locate(frame))
            origins.batch_is_named = True

    def is_full(self) -> bool:
        """Tell whether the limit on ops is reached, and if so, cut the recording short."""
        if self._producers.op_count < _settings.MAX_OPS:
            return False
        self._parts.recording.cut_short_at = _settings.MAX_OPS
        return True

    def forget(self, tensor: Tensor) -> None:
        """Drop every weak reference to a tensor. Its next reader finds its origin anew."""
        for holder in (self._producers, self._parts.inventory, self._parts.origins.gradients):
            holder.forget(tensor)

    def release_frames(self) -> None:
        self._parts.stack.unwind(0)

    def finish(self, error: BaseException | None) -> Recording:
        recording, _, stack, inventory, _, _, probes = self._parts
        if isinstance(error, Exception) and recording.cut_short_at is None:
            recording.failure = self._failures.conclude(error, stack)
        self._results.add_outputs(is_complete=error is None and recording.cut_short_at is None)
        self.release_frames()
        named = inventory.named_modules()
        modules = {name: each.layers[-1] for name, each in named.items()}
        inventory.label(recording, named)
        for name, module in modules.items():
            recording.modules[name].output_shape = self.modules.output_shapes.get(id(module))
        assign_modules(recording, stack.module_calls, modules, inventory.companions.values())
        inputs = (node.device for node in recording.nodes if node.kind is Kind.INPUT)
        recording.home_device = inventory.home_device or next(inputs, "")
        probes.conclude(modules)
        mark_unmeasured(recording)
        return recording

    def close(self) -> None:
        """Let go of the model at once: the parts form cycles, which would await the collector."""
        self.release_frames()
        parts = self._parts
        for part in (parts.stack, parts.inventory, parts.producers, parts.probes):
            vars(part).clear()
