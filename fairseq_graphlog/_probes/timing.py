"""Forward and backward time, on the device that did the work."""

from __future__ import annotations

import functools
import time
from typing import Any, Mapping, Tuple

import torch
from torch import nn

from .._capture.compat import private
from .._capture.ops import PendingOp
from .._capture.probe import BackwardFunction, Context, Probe, Timing
from .._data.metrics import BACKWARD_MS, FORWARD_MS
from .._data.recording import RecordedNode

# The GPU spins this long before the first event, so that the op is launched when the clock starts.
_SPIN_CYCLES = 400_000
_ON_THE_HOST = ("cpu", "meta")
_Span = Tuple[Any, Any, Any]  # a clock, and what it gave at the start and at the stop
_NOTES = {
    Timing.OFF: "No times: those of a process's first step are mostly its warming up.",
    Timing.MAYBE_COLD: "The times may be cold: in a process's first step, what runs first is slow.",
}


class _HostClock:
    """For a device that is done when the call returns."""

    is_queued = False

    def start(self) -> Any:
        return time.perf_counter_ns()

    stop = start

    def milliseconds(self, begin: Any, end: Any) -> float:
        return float(end - begin) / 1e6


class _CudaClock:
    """Puts events into the stream, and waits for them only once the step is over."""

    is_queued = True

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)

    def start(self) -> Any:
        if private.is_capturing_cuda_graph():
            raise _UntimedError("a CUDA graph was being captured")
        with torch.cuda.device(self._device):
            private.spin_gpu(_SPIN_CYCLES)
        return self.stop()

    def stop(self) -> Any:
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self._device))
        return event

    def milliseconds(self, begin: Any, end: Any) -> float:
        end.synchronize()
        return float(begin.elapsed_time(end))


class _UntimedError(Exception):
    """The message says why there are no times."""


@functools.lru_cache(maxsize=None)
def _clock(device: str) -> _HostClock | _CudaClock:
    kind = torch.device(device).type
    if kind not in (*_ON_THE_HOST, "cuda"):
        raise _UntimedError(f"there is no clock for {kind}")
    return _CudaClock(device) if kind == "cuda" else _HostClock()


def _device_name(target: Any) -> str:
    """Name a device that was given in any form. A bare number is a GPU."""
    return f"cuda:{target}" if isinstance(target, int) else str(target)


class Times(Probe):
    """Times each op. A fault in any clock drops all times, since shares of a part would mislead."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._spans: list[tuple[RecordedNode, str, Any, Any, Any]] = []  # each ends in a span
        self._begun: dict[object, tuple[Any, Any]] = {}  # the op, or one of autograd's functions
        self._last_op: _Span | None = None
        self._problem = ""

    def is_wanted(self) -> bool:
        timing = self.context.step.timing
        if timing is Timing.OFF:
            self.context.recording.notes.append(_NOTES[timing])
        return timing not in (Timing.OFF, Timing.UNWANTED)

    def before_op(self, pending: PendingOp) -> None:
        for tensor in pending.tensors + pending.written:
            if not tensor.is_cpu:
                return self._start(None, str(tensor.device))
        target = pending.op.target(pending.args, pending.kwargs)
        return self._start(None, "cpu" if target is None else _device_name(target))

    def after_op(self) -> None:
        self._last_op = self._stop(None)

    def on_op(self, node: RecordedNode, *_: Any) -> None:
        # If nothing foretold the device, the host's clock has only seen it work off its queue.
        span = self._last_op
        if span is not None and (node.device in _ON_THE_HOST or span[0].is_queued):
            self._spans.append((node, FORWARD_MS.name, *span))

    def before_backward_function(self, function: BackwardFunction) -> None:
        nodes = self.context.recording.nodes
        node = nodes[function.node]
        device = node.device
        if device == "cpu":  # the gradient of a copy to the host is a copy to the device
            for source, _ in node.inputs:
                if nodes[source].requires_grad:
                    device = nodes[source].device
                    break
        self._start(function, device)

    def after_backward_function(self, function: BackwardFunction, *_: Any) -> None:
        if (span := self._stop(function)) is not None:
            node = self.context.recording.nodes[function.node]
            self._spans.append((node, BACKWARD_MS.name, *span))

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        try:
            times = [clock.milliseconds(begin, end) for _, _, clock, begin, end in self._spans]
        except Exception as fault:  # noqa: BLE001 - it costs only the times
            self._give_up(fault)
        if self._problem:
            recording.notes.append(f"No times: {self._problem}.")
            return
        names = set()
        for (node, name, _, _, _), milliseconds in zip(self._spans, times):
            node.metrics[name] = node.metrics.get(name, 0) + milliseconds
            names.add(name)
        self.metrics = (FORWARD_MS, BACKWARD_MS) if BACKWARD_MS.name in names else (FORWARD_MS,)
        if self.context.step.timing in _NOTES:
            recording.notes.append(_NOTES[self.context.step.timing])

    def _give_up(self, fault: Exception) -> None:
        is_ours = isinstance(fault, _UntimedError)  # another's text may quote the step's data
        self._problem = str(fault) if is_ours else f"the clock raised {type(fault).__name__}"

    def _start(self, key: object, device: str) -> None:
        if not self._problem:
            try:
                clock = _clock(device)
                self._begun[key] = clock, clock.start()
            except Exception as fault:  # noqa: BLE001 - this may be a backward pass
                self._give_up(fault)

    def _stop(self, key: object) -> _Span | None:
        begun = self._begun.pop(key, None)
        try:
            return None if begun is None else (*begun, begun[0].stop())
        except Exception as fault:  # noqa: BLE001 - this may be a backward pass
            self._give_up(fault)
            return None
