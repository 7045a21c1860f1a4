"""The interface of a measurement: what it may know of the step, and the events that it gets."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from enum import Enum
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

from torch import Tensor, nn

from .._data.graph import Edge
from .._data.metrics import Metric
from .._data.recording import RecordedNode, Recording
from .._log import logger
from .._patching import Undo
from .dataflow.table import TensorTable
from .ops import PendingOp
from .scopes.inventory import Inventory


class Timing(Enum):
    """Whether a step is timed, and what is known of how warm it is."""

    UNWANTED = "unwanted"  # nobody will look for times
    OFF = "off"  # it is too cold
    MAYBE_COLD = "maybe cold"
    WARM = "warm"


class TokenBatch(NamedTuple):
    """A batch's targets, and the dictionary that they may be words of."""

    target: Any
    vocabulary: int
    pad: int
    eos: int
    unk: int


class TextInfo(NamedTuple):
    """What a trainer knows of a step on text: its batches, and the base classes of decoders."""

    batches: Sequence[TokenBatch]
    decoder: type
    incremental_decoder: type


@dataclass(frozen=True)
class StepInfo:
    """The part of a recording's settings that probes see."""

    # The step is the user's own: it keeps its bits, and its gradients and values are watched.
    # Otherwise it is a call of ours, in which fused and compiled parts are opened.
    is_training: bool = True
    update_tracker: Any = None  # a trainer's, if the update goes on after this micro-batch
    timing: Timing = Timing.MAYBE_COLD
    text: Callable[[], TextInfo] | None = None
    loss_scale: float | None = None  # of a trainer's own scaler; torch's GradScaler is seen
    sample_sizes: Sequence[object] = ()  # the trainer divides the gradients by their final sum
    overflow_is_fatal: bool = False  # the trainer has given up on this batch


class Context(NamedTuple):
    """What a probe may know of the recording in progress."""

    recording: Recording
    step: StepInfo
    model: nn.Module
    inventory: Inventory
    tensors: TensorTable
    undo: Undo  # for hooks. It closes when the step ends, or compiled autograd is switched on


class BackwardFunction(NamedTuple):
    """One of autograd's functions, and the node that it differentiates."""

    node: int
    name: str  # as in `AddmmBackward0`


class Probe:
    """Measures one thing as a step passes. It must change nothing, and keep no tensor alive."""

    metrics: tuple[Metric, ...] = ()
    needs_real_step = False  # if so, it is left out of a call that is made only to be drawn
    subjects: tuple[str, ...] = ()  # what cannot be checked without it

    def __init__(self, context: Context) -> None:
        self.context = context

    def is_wanted(self) -> bool:
        return True

    def before_op(self, pending: PendingOp) -> None:
        """Called just before an op runs."""

    def after_op(self) -> None:
        """Called as soon as it has returned."""

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        """Called once that op has its node, if it gets one."""

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        """Called for each output of each node, the inputs and weights too."""

    def on_saved(self, index: int, saved: Sequence[Any]) -> None:
        """Called for each of a node's backward functions, with what it saved, packed or not."""

    def before_backward(self, fills_gradients: bool) -> None:
        """Called before a backward pass, or with False before `torch.autograd.grad`."""

    def before_backward_function(self, function: BackwardFunction) -> None:
        """Called in the backward pass, just before one of those functions runs."""

    def after_backward_function(
        self,
        function: BackwardFunction,
        produced: Sequence[Tensor | None],
        received: Sequence[Tensor | None],
    ) -> None:
        """Called as soon as it has returned, with the gradients that it gave and got."""

    def on_gradients(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        """Called in the backward pass with the gradients of this node's outputs."""

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        """Called in the backward pass, before the gradient is added to `weight.grad`."""

    def after_backward(self) -> None:
        """Called when a backward pass has returned."""

    def on_gradient_read(self) -> None:
        """Called when the code reads a weight's gradient, or takes that of another tensor."""

    def on_module_call(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Called before a module runs."""

    def on_call_elsewhere(self, module: nn.Module) -> None:
        """Called in another thread, before any module runs there."""

    def on_module_result(self, module: nn.Module, main_output: Tensor) -> None:
        """Called after a module's first call that returns a tensor."""

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        """Put what is left into the recording. Nodes and modules have their names by now."""


ProbeKind = Callable[[Context], Probe]
_EVENTS = [name for name in vars(Probe) if name.startswith(("before_", "after_", "on_", "finish"))]


class Probes(Probe):
    """Passes each event on to the probes that listen for it. A fault costs only that probe."""

    def __init__(self, context: Context, kinds: Iterable[ProbeKind]) -> None:
        super().__init__(context)
        self._running: list[Probe] = []
        self._failed: list[Probe] = []
        for kind in kinds:
            try:
                if (probe := kind(context)).is_wanted():
                    self._running.append(probe)
            except Exception as fault:  # noqa: BLE001 - it costs only this probe
                self._report(getattr(kind, "func", kind), fault)
        self._subscribe()

    def conclude(self, modules: Mapping[str, nn.Module]) -> None:
        """Finish the probes, and take out the numbers of those that failed."""
        self.finish(modules)
        recording = self.context.recording
        recording.metrics = {each.name: each for probe in self._running for each in probe.metrics}
        for probe in self._failed:
            for holder in (*recording.nodes, *recording.modules.values()):
                for metric in probe.metrics:
                    holder.metrics.pop(metric.name, None)  # type: ignore[attr-defined]

    def _subscribe(self) -> None:
        for event in _EVENTS:
            listeners = [
                getattr(probe, event)
                for probe in self._running
                if getattr(type(probe), event) is not getattr(Probe, event)
            ]
            setattr(self, event, self._broadcast(listeners))

    def _broadcast(self, listeners: list[Callable[..., None]]) -> Callable[..., None]:
        probes = weakref.proxy(self)  # which holds `send`

        def send(*args: Any) -> None:
            for listener in listeners:
                try:
                    listener(*args)
                except Exception as fault:  # noqa: BLE001 - this may be a backward pass
                    probes.drop(listener.__self__, fault)  # type: ignore[attr-defined]

        return send

    def drop(self, probe: Probe, fault: Exception) -> None:
        """Stop calling a probe that has raised."""
        if probe in self._running:
            self._running.remove(probe)
            self._failed.append(probe)
            self._subscribe()
            self._report(type(probe), fault)

    def _report(self, kind: Any, fault: Exception) -> None:
        name, recording = kind.__name__, self.context.recording
        logger.warning("the probe %s failed (%r); training is not affected", name, fault)
        logger.debug("the fault's traceback", exc_info=True)
        recording.note_gap(f"The probe {name} failed, and is left out.")
        for subject in getattr(kind, "subjects", ()):
            recording.unchecked[subject] = f"the probe {name} failed"
