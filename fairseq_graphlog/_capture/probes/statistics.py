"""The size of each output, weight and gradient, and whether it is zero, infinite or NaN."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from ..._data import metrics
from ..._data.graph import Edge, Kind, lineage
from ..._data.recording import BackwardOp, Condition, RecordedNode, Role
from ..compat import private
from ..compat.shards import Slot
from ..ops import Started
from ..scopes.code import local_variables
from .probe import Context, Probe
from .summaries import Summariser, Summary, is_immediate

_MIN_ELEMENTS = 16  # a statistic of fewer would give their values away
_ONLY_RESHAPE = frozenset({"ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0"})
_OF_OUTPUTS = (metrics.OUTPUT_RMS, metrics.OUTPUT_MAX, metrics.OUTPUT_ZEROS)


class _Absent(Summary):
    """The gradient of a weight that got none, which counts as zeros beside those of others."""


class Statistics(Probe):
    """Looks at each tensor as it appears, before a later op can write to it."""

    metrics = (*_OF_OUTPUTS, metrics.WEIGHT_RMS, metrics.GRADIENT_RMS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._summariser = Summariser()
        self._values: dict[Edge, Summary] = {}
        self._results: dict[int, Summary | None] = {}  # of each module, by its id
        self._received: list[tuple[int, Summary]] = []
        self._produced: list[tuple[int, Summary]] = []
        self._latest: dict[int, tuple[int, int, Summary]] = {}  # produced at each address
        self._gradients: dict[int, Summary] = {}  # of each weight, by its node
        self._scale: Summary | None = None  # of torch's GradScaler
        self._sharded = [slot for slot in context.slots if slot.is_sharded and self.is_wanted()]
        self._weight_parts = self._look_at_parts(lambda shard: shard)
        self._gradient_parts: dict[Slot, Summary] = {}

    def is_wanted(self) -> bool:
        return self.context.settings.is_real_step

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        nodes = self.context.recording.nodes
        node = nodes[edge[0]]
        if is_view and node.inputs and not node.writes and self._is_clean(node.inputs[0]):
            node.values = Condition.FINITE
        elif summary := self._summariser.look(tensor, peak=node.kind is Kind.OP):
            self._values[edge] = summary

    def on_op(self, node: RecordedNode, started: Started, *_: Any) -> None:
        place = started.place
        may_scale = place.code.name in ("scale", "apply_scale") and len(started.tensors) == 2
        if may_scale and private.is_grad_scaler(local_variables(place.frame).get("self")):
            self._scale = self._summariser.look(started.tensors[1])

    def on_module_result(self, module: nn.Module, main_output: Tensor) -> None:
        edge = self.context.edge_of(main_output)
        summary = self._values.get(edge) if edge else None
        if summary is None or summary.peak is None or summary.count != main_output.numel():
            summary = self._summariser.look(main_output, peak=True)
        if summary is not None and summary.nonzero is None:  # else its child returned it too
            self._summariser.count_nonzero(summary, main_output)
        self._results[id(module)] = summary

    def on_autograd_function(self, index: int, function: Any) -> None:
        if type(function).__name__ not in _ONLY_RESHAPE:
            hook = functools.partial(self._after_function, index)
            self.context.hooks.append(function.register_hook(hook))

    def on_gradients(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        node = self.context.recording.nodes[index]
        for gradient in gradients:
            if gradient is not None and node.gradient is not Condition.FINITE:
                is_settled = node.kind is Kind.OP and _starts_with_nonzero(gradient)
                summary = None if is_settled else self._look(gradient)
                node.gradient = Condition.FINITE if summary is None else Condition.ZERO
                self._received += [(index, summary)] if summary else []

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        # After a second backward pass, it is their sum. Adding distributed ones could communicate.
        earlier = weight.grad if index in self._gradients and type(gradient) is Tensor else None
        if earlier is not None and (earlier.shape, earlier.layout) == (
            gradient.shape,
            gradient.layout,
        ):
            gradient = earlier.data + gradient.data
        self.context.recording.nodes[index].gradient = Condition.FINITE
        if summary := self._as_produced(index, gradient) or self._look(gradient):
            self._gradients[index] = summary

    def after_backward(self) -> None:
        self._latest.clear()
        vars(self).pop("_readers", None)
        self._gradient_parts.update(self._look_at_parts(lambda shard: shard.grad))

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording, settings = self.context.recording, self.context.settings
        self._look_at_unused_weights(modules)
        self._summariser.settle()
        nodes = recording.nodes
        scale = self._scale.norm if self._scale else settings.loss_scale
        recording.overflow_is_fatal = settings.overflow_is_fatal
        recording.overflow_is_absorbed = scale is not None and not settings.overflow_is_fatal
        for slot, summary in self._weight_parts.items():
            if slot in self.context.slot_nodes:
                nodes[self.context.slot_nodes[slot]].values = summary.condition
        for (index, port), summary in self._values.items():
            node = nodes[index]
            node.values = max(node.values or Condition.ZERO, summary.condition)
            if port == 0 and node.kind is Kind.OP and node.role is not Role.UNINITIALISED:
                node.metrics.update(_of_output(summary))
        for node in nodes:
            if node.role is Role.IDENTITY:
                node.values = nodes[node.inputs[0][0]].values
        for index, summary in self._received:
            nodes[index].gradient = max(nodes[index].gradient or Condition.ZERO, summary.condition)
        for index, summary in self._gradients.items():
            nodes[index].gradient = summary.condition
        recording.backward_ops = [
            BackwardOp(index, summary.condition, summary.rms / (scale or 1))
            for index, summary in self._produced
        ]
        for name, module in modules.items():
            if result := self._results.get(id(module)):
                recording.modules[name].metrics.update(_of_output(result))
        weights = {i: each for (i, _), each in self._values.items() if nodes[i].parameter}
        self._take_parts(weights, self._weight_parts)
        self._take_parts(self._gradients, self._gradient_parts)
        self._pool(metrics.WEIGHT_RMS.name, weights, 1)
        gradients = {index: _Absent(each.count) for index, each in weights.items()}
        self._pool(metrics.GRADIENT_RMS.name, {**gradients, **self._gradients}, scale or 1)

    def _look_at_parts(self, pick: Callable[[Tensor], Tensor | None]) -> dict[Slot, Summary]:
        wholes = ((slot, pick(slot.shard)) for slot in self._sharded)
        parts = ((s, self._look(s.select(whole))) for s, whole in wholes if whole is not None)
        return {slot: summary for slot, summary in parts if summary and summary.count}

    def _take_parts(self, summaries: dict[int, Summary], parts: Mapping[Slot, Summary]) -> None:
        """Put this rank's part of each sharded weight in the place of what was gathered."""
        for slot in self._sharded:
            index = self.context.slot_nodes.get(slot, -1)
            summaries.pop(index, None)
            if slot in parts and index >= 0:
                summaries[index] = parts[slot]

    def _look(self, tensor: Tensor) -> Summary | None:
        with private.unobserved():
            return self._summariser.look(tensor)

    def _as_produced(self, index: int, gradient: Tensor) -> Summary | None:
        """Most weights have one reader, and get the very tensor that its backward pass made."""
        latest = self._latest.pop(private.first_byte(gradient), None)
        if latest is None or index in self._gradients or type(gradient) is not Tensor:
            return None
        reader, version, summary = latest
        is_same = (version, summary.count) == (private.version_of(gradient), gradient.numel())
        reads_it = (index, 0) in self.context.recording.nodes[reader].inputs
        return summary if is_same and reads_it and self._readers[index] == 1 else None

    @functools.cached_property
    def _readers(self) -> Mapping[int, int]:
        nodes = self.context.recording.nodes
        return collections.Counter(source for node in nodes for source, _ in node.inputs)

    def _is_clean(self, edge: Edge) -> bool:
        """Tell whether this is known to be finite by now, so that its views need no look."""
        summary = self._values.get(edge)
        if summary is None:
            return self.context.recording.nodes[edge[0]].values is Condition.FINITE
        return summary.condition is Condition.FINITE

    def _after_function(
        self, index: int, produced: Sequence[Tensor | None], received: Sequence[Tensor | None]
    ) -> None:
        with contextlib.suppress(Exception), private.unobserved():  # this is the backward pass
            passed_on = {private.first_byte(each) for each in received if each is not None}
            for gradient in produced:
                if gradient is None or private.first_byte(gradient) in passed_on:
                    continue
                if summary := self._summariser.look(gradient):
                    self._produced.append((index, summary))
                    version = private.version_of(gradient)
                    self._latest[private.first_byte(gradient)] = (index, version, summary)

    def _look_at_unused_weights(self, modules: Mapping[str, nn.Module]) -> None:
        for index, node in enumerate(self.context.recording.nodes):
            if node.parameter and (index, 0) not in self._values and node.module is not None:
                weight = private.parameters_of(modules[node.module]).get(node.name)
                if weight is not None and (summary := self._summariser.look(weight)):
                    self._values[index, 0] = summary

    def _pool(self, metric: str, parts: Mapping[int, Summary], scale: float) -> None:
        """Give each parameter its root mean square, and each module that of all its parameters."""
        recording = self.context.recording
        holders: dict[str, set[str]] = collections.defaultdict(set)
        for name, info in recording.modules.items():
            for weight in info.tied_to:
                holders[weight].update(lineage(name))
        pools = collections.defaultdict(list)
        for index, summary in parts.items():
            node = recording.nodes[index]
            if node.parameter is None:  # it is no part of the model
                continue
            if summary.count >= _MIN_ELEMENTS and _is_known(summary) and type(summary) is Summary:
                node.metrics[metric] = summary.rms / scale
            owners = lineage(node.module or "")
            if len(owners) > 1 and recording.modules[owners[-2]].is_companion:
                owners = owners[:-1]
            for module in holders[node.parameter].union(owners):
                pools[module].append(summary)
        for module, pool in pools.items():
            count = sum(each.count for each in pool)
            is_measured = any(type(each) is Summary for each in pool)
            if is_measured and count >= _MIN_ELEMENTS and all(map(_is_known, pool)):
                norm = math.hypot(*(each.norm for each in pool))
                recording.modules[module].metrics[metric] = norm / math.sqrt(count) / scale


def _of_output(summary: Summary) -> dict[str, float]:
    if summary.count < _MIN_ELEMENTS:
        return {}
    rms = summary.rms if _is_known(summary) else None
    zeros = None if summary.nonzero is None else 1 - summary.nonzero / summary.count
    values = zip(_OF_OUTPUTS, (rms, summary.peak, zeros))
    return {metric.name: value for metric, value in values if value is not None}


def _is_known(summary: Summary) -> bool:
    """On an accelerator, the squares of finite values may lie outside float32's range."""
    is_lost = summary.norm in (0, math.inf) and summary.condition is Condition.FINITE
    return not is_lost


def _starts_with_nonzero(tensor: Tensor) -> bool:
    """On a CPU there is nothing to wait for, and the first value nearly always settles it."""
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not (is_plain and is_immediate(tensor) and private.has_storage(tensor) and tensor.numel()):
        return False
    with private.unobserved(), private.undispatched():
        return not private.is_transformed(tensor) and tensor.data.as_strided((), ()).item() != 0
