"""The size of each output, weight and gradient, and whether it is zero, infinite or NaN."""

from __future__ import annotations

import collections
import contextlib
import math
from typing import Any, Callable, Mapping, Sequence

from torch import Tensor, nn

from .._capture.compat import optimizers, private
from .._capture.compat.shards import ManagedWeight
from .._capture.ops import PendingOp
from .._capture.probe import BackwardFunction, Context, Probe
from .._data import metrics
from .._data.families import DOMAINS
from .._data.findings import SUBJECTS
from .._data.graph import Edge, Kind
from .._data.metrics import Metric
from .._data.recording import BackwardOp, Condition, RecordedNode, Role
from .._data.usage import modules_holding
from .._data.walk import Readers, readers_of
from . import privacy
from .privacy import MIN_ELEMENTS
from .summaries import Reading, Summariser, TensorStats, read_range, starts_with_nonzero
from .values import Values

_ONLY_RESHAPE = frozenset({"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0"})
_OF_OUTPUTS = (metrics.OUTPUT_RMS, metrics.OUTPUT_MAX, metrics.OUTPUT_ZEROS)


class _Absent(TensorStats):
    """The gradient of a weight that got none, which counts as zeros beside those of others."""


class Statistics(Probe):
    """Summarises each tensor as it appears, before a later op can write to it."""

    metrics = (*_OF_OUTPUTS, metrics.WEIGHT_RMS, metrics.GRADIENT_RMS)
    needs_real_step = True
    subjects = SUBJECTS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._summariser = Summariser()
        self._values = Values(context.recording.nodes, self._summariser)
        self._gradients: dict[int, TensorStats | None] = {}  # of each weight, by its node
        # What the recorded passes gave it. No op is to blame for what `.grad` held before them.
        self._arrived: dict[int, list[TensorStats | None]] = {}
        self._filled: set[int] = set()  # the weights whose `.grad` a backward pass has added to
        self._fills_gradients = False  # a backward pass is running, and not `autograd.grad`
        self._results: dict[int, tuple[Edge | None, TensorStats]] = {}  # of each module, by its id
        self._received: list[tuple[int, TensorStats]] = []
        self._produced: list[tuple[int, TensorStats]] = []
        self._latest: dict[int, tuple[int, int, TensorStats]] = {}  # produced at each address
        self._functions_run: collections.Counter[int] = collections.Counter()  # for each node
        self._readers: Readers | None = None  # as of the present backward pass
        self._scale: TensorStats | float | None = context.step.loss_scale
        self._sharded = [managed for managed in context.inventory.managed if managed.is_sharded]
        self._weight_parts = self._summarise_shards(lambda shard: shard)
        self._gradient_parts: dict[ManagedWeight, TensorStats] = {}
        self._private_gradients: set[int] = set()
        self._written: dict[int, list[float]] = {}  # Python numbers, by the op's node
        self._ranges: dict[int, tuple[Reading, Reading]] = {}  # of the input, by the op's node

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        self._values.add(edge, tensor, is_view)

    def on_op(self, node: RecordedNode, pending: PendingOp, *_: Any) -> None:
        self._values.were_read(pending)
        if numbers := privacy.numbers_written(node, pending):
            self._written[len(self.context.recording.nodes) - 1] = numbers
        has_domain = node.op in DOMAINS and len(pending.tensors) == 1 and not pending.written
        is_whole_power = node.op == "pow" and int in map(type, pending.args[1:])  # of any input
        if has_domain and not is_whole_power and (bounds := read_range(pending.tensors[0])):
            self._ranges[len(self.context.recording.nodes) - 1] = bounds
        if node.op in ("mul", "rmul") and len(pending.args) == 2:
            scale = optimizers.loss_scale(pending.place.frame, pending.args)
            if scale is not None:
                self._scale = (
                    self._summariser.summarise(scale) if isinstance(scale, Tensor) else scale
                )

    def on_module_result(self, module: nn.Module, main_output: Tensor) -> None:
        edge = self.context.tensors.edge_of(main_output)
        # A kernel may have filled new memory since, and what that held must decide nothing.
        is_known = edge and self.context.recording.nodes[edge[0]].role is not Role.UNINITIALISED
        summary = self._values.summaries.get(edge) if edge and is_known else None
        if summary is None or summary.count != main_output.numel() or not _has_peak(summary):
            summary = self._summariser.summarise(main_output, peak=True)
        if summary is not None:
            if summary.nonzero is None:  # else its child returned it too
                self._summariser.count_nonzero(summary, main_output)
            self._results[id(module)] = edge, summary

    def after_backward_function(
        self,
        function: BackwardFunction,
        produced: Sequence[Tensor | None],
        received: Sequence[Tensor | None],
    ) -> None:
        if function.name in _ONLY_RESHAPE:
            return
        self._functions_run[function.node] += 1
        with contextlib.suppress(Exception), private.disable_torch_function():
            passed_on = [private.data_address(each) for each in received if each is not None]
            for gradient in produced:
                if gradient is None or (address := private.data_address(gradient)) in passed_on:
                    continue
                if summary := self._summariser.summarise(gradient):
                    self._produced.append((function.node, summary))
                    self._latest[address] = (function.node, private.version_of(gradient), summary)

    def on_gradients(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        node = self.context.recording.nodes[index]
        for gradient in gradients:
            if gradient is not None and node.gradient is not Condition.FINITE:
                is_nonzero = node.kind is Kind.OP and starts_with_nonzero(gradient)
                summary = None if is_nonzero else self._summarise(gradient)
                node.gradient = Condition.FINITE if summary is None else Condition.ZERO
                self._received += [(index, summary)] if summary else []

    def before_backward(self, fills_gradients: bool) -> None:
        self._fills_gradients = fills_gradients

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        """Measure what `.grad` is about to hold. By the pass's end, a hook may have cleared it.

        What `autograd.grad` returns counts only for a weight that no backward pass has reached.
        """
        self.context.recording.nodes[index].gradient = Condition.FINITE
        if self._fills_gradients:
            self._filled.add(index)
        elif index in self._filled:
            return
        own = self._as_produced(index, gradient) or self._summarise(gradient)
        self._gradients[index] = own
        self._arrived.setdefault(index, []).append(own)
        if self._fills_gradients and weight.grad is not None:
            self._gradients[index] = self._summariser.summarise_sum(weight.grad, gradient)

    def after_backward(self) -> None:
        self._fills_gradients = False
        self._latest.clear()
        self._functions_run.clear()
        self._readers = None
        self._gradient_parts.update(self._summarise_shards(lambda shard: shard.grad))

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording, settings = self.context.recording, self.context.step
        self._summarise_unused_weights(modules)
        self._summariser.fetch()
        scale = self._scale.norm if isinstance(self._scale, TensorStats) else self._scale
        recording.overflow_is_fatal = settings.overflow_is_fatal
        recording.overflow_is_absorbed = scale is not None and not settings.overflow_is_fatal
        self._conclude_outputs(modules)
        size = sum(Reading(each).value() or 0 for each in settings.sample_sizes)
        self._conclude_backward((scale or 1) * (size or 1))
        self._conclude_weights((scale or 1) * (size or 1))

    def _conclude_outputs(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        nodes = recording.nodes
        for managed, summary in self._weight_parts.items():
            if managed in self.context.inventory.managed_nodes:
                nodes[self.context.inventory.managed_nodes[managed]].values = summary.condition
        self._values.conclude()
        few = privacy.made_of_few_values(nodes)
        dominated = privacy.dominated_by_few_inputs(nodes, few, self._values.summaries)
        for index in dominated:
            nodes[index].is_dominated = True
        withheld = dominated.union(few)
        raw = privacy.holding_raw_values(nodes, self._values.summaries, self._written)
        self._private_gradients = privacy.scaled_by_one_value(nodes, few, raw)
        for (index, number), summary in self._values.summaries.items():
            node = nodes[index]
            is_shown = node.role is not Role.UNINITIALISED and index not in withheld
            if number == 0 and node.kind is Kind.OP and is_shown:
                node.metrics.update(_of_output(summary, index in raw))
        for index, bounds in self._ranges.items():
            source, (low, high) = nodes[index].inputs[0][0], (each.value() for each in bounds)
            if not (low is None or high is None or source in withheld or source in raw):
                recording.observations.input_ranges[index] = low, high
        for name, module in modules.items():
            if id(module) in self._results:
                edge, summary = self._results[id(module)]
                if edge is None or edge[0] not in withheld:
                    is_raw = edge is None or edge[0] in raw
                    recording.modules[name].metrics.update(_of_output(summary, is_raw))

    def _conclude_backward(self, scale: float) -> None:
        recording = self.context.recording
        nodes = recording.nodes
        for index, summary in self._received:
            nodes[index].gradient = max(nodes[index].gradient or Condition.ZERO, summary.condition)
        for index, parts in self._arrived.items():
            nodes[index].gradient = max(x.condition if x else Condition.FINITE for x in parts)
        recording.backward_ops = [
            BackwardOp(index, summary.condition, summary.rms / scale)
            for index, summary in self._produced
        ]

    def _conclude_weights(self, scale: float) -> None:
        weights: dict[int, TensorStats | None] = {}
        gradients: dict[int, TensorStats | None] = {}
        # Of a sharded weight this rank's part counts, not what was gathered.
        sharded = {
            self.context.inventory.managed_nodes.get(managed): managed for managed in self._sharded
        }
        for index, node in enumerate(self.context.recording.nodes):
            if node.parameter is None or node.shapes[0] is None:  # no part of the model, or lazy
                continue
            if (managed := sharded.get(index)) is None:
                size, whole = math.prod(node.shapes[0]), self._values.summaries.get((index, 0))
                weights[index] = whole if whole and whole.count == size else None
                gradients[index] = self._gradients.get(index, _Absent(size))
            elif part := self._weight_parts.get(managed):
                weights[index] = part
                gradients[index] = self._gradient_parts.get(managed, _Absent(part.count))
        holders = modules_holding(self.context.recording)
        self._pool(metrics.WEIGHT_RMS, weights, 1, holders)
        shown = {i: None if i in self._private_gradients else x for i, x in gradients.items()}
        self._pool(metrics.GRADIENT_RMS, shown, scale, holders)
        if unknown := sum(each is None for each in gradients.values()):
            note = f"Weights whose gradient could not be measured: {unknown}."
            self.context.recording.notes.append(note)

    def _summarise_shards(
        self, pick: Callable[[Tensor], Tensor | None]
    ) -> dict[ManagedWeight, TensorStats]:
        wholes = ((managed, pick(managed.shard)) for managed in self._sharded)
        parts = ((s, self._summarise(s.select(whole))) for s, whole in wholes if whole is not None)
        return {managed: summary for managed, summary in parts if summary and summary.count}

    def _summarise(self, tensor: Tensor) -> TensorStats | None:
        with private.disable_torch_function():
            return self._summariser.summarise(tensor)

    def _as_produced(self, index: int, gradient: Tensor) -> TensorStats | None:
        """Reuse the summary of the very tensor that a weight's one reader made as its gradient."""
        latest = self._latest.pop(private.data_address(gradient), None)
        if latest is None or type(gradient) is not Tensor:
            return None
        reader, version, summary = latest
        if self._functions_run[reader] > 1:  # an RNN's sum over time may lie where a freed term did
            return None
        is_same = (version, summary.count) == (private.version_of(gradient), gradient.numel())
        reads_it = (index, 0) in self.context.recording.nodes[reader].inputs
        return summary if is_same and reads_it and self._has_one_reader(index) else None

    def _has_one_reader(self, index: int) -> bool:
        if self._readers is None:
            self._readers = readers_of(self.context.recording.nodes)
        return len(self._readers[index]) == 1

    def _summarise_unused_weights(self, modules: Mapping[str, nn.Module]) -> None:
        summaries = self._values.summaries
        for index, node in enumerate(self.context.recording.nodes):
            if node.parameter and (index, 0) not in summaries and node.module is not None:
                weight = private.parameters_of(modules[node.module]).get(node.name)
                if weight is not None and (summary := self._summariser.summarise(weight)):
                    summaries[index, 0] = summary

    def _pool(
        self,
        metric: Metric,
        parts: Mapping[int, TensorStats | None],
        scale: float,
        holders: Mapping[int, Sequence[str]],
    ) -> None:
        """Give each parameter its root mean square, and each module that of all its parameters.

        A part that is None could not be measured, and leaves its modules without the number.
        """
        recording = self.context.recording
        norms: dict[str, list[float]] = collections.defaultdict(list)
        counts: dict[str, int] = collections.defaultdict(int)
        unknown: set[str] = set()
        measured: set[str] = set()
        for index, summary in parts.items():
            node, modules = recording.nodes[index], holders[index]
            if summary is None or not summary.has_rms:
                unknown.update(modules)
                continue
            if type(summary) is TensorStats:
                measured.update(modules)
                if summary.count >= MIN_ELEMENTS:
                    node.metrics[metric.name] = summary.rms / scale
            for module in modules:
                norms[module].append(summary.norm)
                counts[module] += summary.count
        for module in measured - unknown:
            if counts[module] >= MIN_ELEMENTS:
                rms = math.hypot(*norms[module]) / math.sqrt(counts[module])
                recording.modules[module].metrics[metric.name] = rms / scale


def _has_peak(summary: TensorStats) -> bool:
    return summary.is_pending or summary.peak is not None


def _of_output(summary: TensorStats, is_raw: bool) -> dict[str, float]:
    if summary.count < MIN_ELEMENTS:
        return {}
    rms, peak = summary.rms if summary.has_rms else None, summary.peak
    if is_raw and summary.condition is Condition.FINITE:
        rms, peak = None if privacy.shows_one_value(summary) else rms, None
    values = zip(_OF_OUTPUTS, (rms, peak, summary.zeros))
    return {metric.name: value for metric, value in values if value is not None}
