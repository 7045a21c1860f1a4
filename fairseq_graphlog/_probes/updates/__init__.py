"""The update: how far the weights moved, what each optimizer was given, and what none holds."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from typing import Any, Collection, Iterable, Mapping

from torch import Tensor, nn

from ..._capture.compat import private
from ..._capture.compat.optimizers import hook_steps
from ..._capture.probe import Context, Probe
from ..._capture.tensors import shape_of, short_name
from ..._data.findings import OPTIMIZER
from ..._data.graph import Edge, Kind
from ..._data.metrics import UPDATE_RATIO
from ..._data.recording import Condition, Recording
from ..._data.updates import OptimizerStep, Rounding
from ..._data.usage import modules_holding
from ..privacy import MIN_ELEMENTS
from ..summaries import TensorStats
from .optimizers import Weight
from .tracker import Change, Step, Update, UpdateTracker
from .unoptimized import ReadWeights


class Updates(Probe):
    """Tells an `UpdateTracker` of the weights that are read, and of the backward passes.

    A trainer brings its own tracker, which lasts beyond the recorded micro-batch.
    """

    needs_real_step = True
    subjects = (OPTIMIZER,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tracker: UpdateTracker = context.step.update_tracker or UpdateTracker()
        self._tracker.models = [context.model, *context.inventory.extra_modules.values()]
        self._read = ReadWeights(context.recording, context.model, self._tracker.table)
        if context.inventory.managed:
            self._tracker.list_weights()  # now, since a forward pass swaps the shards out
        if context.step.update_tracker is None:
            hook_steps(self._tracker.after_step, context.undo)
            self._tracker.reductions.listen(context.undo)

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if (
            node.requires_grad and node.kind is Kind.CONSTANT
        ):  # as parameters are, until they get names
            self._read.add(edge[0], tensor)

    def before_backward(self, fills_gradients: bool) -> None:
        self._tracker.before_backward(fills_gradients)

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        self._tracker.on_gradient(weight, gradient)

    def after_backward(self) -> None:
        self._tracker.after_backward()

    def on_module_call(self, *_: Any) -> None:
        self._tracker.end_update_if_stepped()

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording, tracker = self.context.recording, self._tracker
        tracker.end_recording(modules)
        if recording.is_whole_step and tracker.is_on:
            self._read.note_waiting()
            managed = self.context.inventory.managed_nodes
            shards = {index for weight, index in managed.items() if weight.is_sharded}
            tracker.on_end.append(functools.partial(self._read.note_unoptimized, modules, shards))
        if self.context.step.update_tracker is None:
            tracker.end_update()
            describe_updates(tracker, recording)
            self.metrics = (UPDATE_RATIO,) if UPDATE_RATIO.name in recording.metrics else ()


def describe_updates(tracker: UpdateTracker, recording: Recording) -> None:
    """Fetch the numbers of the updates that have ended."""
    with private.disable_torch_function():
        while tracker.on_end:
            tracker.on_end.pop()()
    if not tracker.is_on:
        recording.unchecked[OPTIMIZER] = "the update could not be watched"
        return recording.note_gap("The update could not be watched.")
    seen = recording.observations.updates
    counted = max(tracker.most_steps, len(tracker.updates)) - 1
    if seen.earlier is None and counted > 0:
        seen.earlier = counted
    if not tracker.updates:
        return None
    with private.disable_torch_function(), private.disable_torch_dispatch():
        tracker.summariser.fetch()
        nodes = _nodes(tracker, recording)
        updates = list(filter(_was_made, tracker.updates))
        seen.ratios = [_ratios(each.changes, nodes) for each in updates]
        for *earlier_steps, last in tracker.steps.values():
            if any(last.update is each for each in updates):
                step = _described(last, nodes)
                step.rounding = _rounding(last)
                for previous in earlier_steps:
                    step.previous = _described(previous, nodes)
                    step.state_has_moved = last.state != previous.state
                seen.steps.append(step)
        seen.ran_a_copy = _ran_a_copy(tracker)
        if updates:
            _add_metric(recording, _latest_changes(updates), nodes)
    return None


def _nodes(tracker: UpdateTracker, recording: Recording) -> dict[Weight, int]:
    named = {(n.module, n.name): index for index, n in enumerate(recording.nodes) if n.parameter}
    keys = ((w, (tracker.module_names.get(id(w.module)), w.name)) for w in tracker.table.weights)
    return {weight: named[key] for weight, key in keys if key in named}


def _was_made(update: Update) -> bool:
    """Without an optimizer, only a change after a single backward pass is surely one update."""
    moved = (each.added.norm != 0 for each in update.changes.values() if _is_finite(each.before))
    return bool(update.trained) or (update.passes == 1 and any(moved))


def _latest_changes(updates: Iterable[Update]) -> dict[Weight, Change]:
    """Take each weight's last update, and not another optimizer's that came after it."""
    latest: dict[Weight, Change] = {}
    for update in updates:
        for weight, change in update.changes.items():
            if weight not in latest or weight in update.trained or change.added.norm:
                latest[weight] = change
    return latest


def _ratio(changes: Collection[Change]) -> float | None:
    """Return the RMS of these weights' change over their own, or None if they were all zero."""
    before = math.hypot(*(each.before.rms * math.sqrt(each.total) for each in changes))
    added = math.hypot(*(each.added.rms * math.sqrt(each.total) for each in changes))
    return added / before if 0 < before < math.inf else None


def _ratios(changes: Mapping[Weight, Change], nodes: Mapping[Weight, int]) -> dict[int, float]:
    ratios = ((nodes[w], _ratio([change])) for w, change in changes.items() if w in nodes)
    return {index: ratio for index, ratio in ratios if ratio is not None}


def _add_metric(
    recording: Recording, changes: Mapping[Weight, Change], nodes: Mapping[Weight, int]
) -> None:
    recording.metrics[UPDATE_RATIO.name] = UPDATE_RATIO
    by_node = {nodes[weight]: change for weight, change in changes.items() if weight in nodes}
    empty = {index for weight, index in nodes.items() if weight.is_empty}
    by_module: dict[str, list[Change | None]] = collections.defaultdict(list)
    for index, modules in modules_holding(recording).items():
        change = by_node.get(index)
        _set_ratio(recording.nodes[index].metrics, [change])
        for module in () if index in empty else modules:
            by_module[module].append(change)
    for module, parts in by_module.items():
        _set_ratio(recording.modules[module].metrics, parts)


def _set_ratio(metrics: dict[str, float], changes: list[Change | None]) -> None:
    known = [each for each in changes if each is not None]
    is_shown = len(known) == len(changes) and sum(each.total for each in known) >= MIN_ELEMENTS
    if is_shown and (ratio := _ratio(known)) is not None:
        metrics[UPDATE_RATIO.name] = ratio


def _described(step: Step, nodes: Mapping[Weight, int]) -> OptimizerStep:
    seen, changes = dataclasses.replace(step.seen), step.update.changes
    trained = [each for each in step.weights if each.parameter.requires_grad and not each.is_empty]
    seen.weights = [nodes[each] for each in trained if each in nodes]
    own = [changes[each] for each in trained if each in changes]
    seen.ratio = _ratio(own) if len(own) == len(trained) else None
    size = math.hypot(*(x.before.norm for x in own)) / math.sqrt(
        sum(x.before.count for x in own) or 1
    )
    if step.gradient is not None and size:
        seen.gradient_ratio = step.gradient.rms / size
    seen.got_gradient = _has_values(step.produced)
    seen.overflowed = step.overflow is not None and step.overflow.condition is not Condition.ZERO
    seen.overflowed |= not all(map(_is_finite, filter(None, (step.gradient, step.produced))))
    stale = (weight for weight, kept in step.kept.items() if kept and all(map(_has_values, kept)))
    seen.stale = [nodes[weight] for weight in stale if weight in nodes]
    return seen


def _is_finite(summary: TensorStats) -> bool:
    return summary.condition <= Condition.FINITE


def _has_values(summary: TensorStats | None) -> bool:
    return summary is not None and summary.condition is Condition.FINITE


def _rounding(step: Step) -> Rounding | None:
    gradients, before, after = step.samples
    pushed = changed = squares = 0.0
    dtype = ""
    for weight, old in before.items():
        if gradients[weight].layout == old.layout:
            has_gradient = gradients[weight].values.cpu() != 0
            values, new = old.values.cpu()[has_gradient], after[weight].values.cpu()[has_gradient]
            moved, total = values[new != values], values.square().sum().item()
            elements = len(values) * old.total / len(old.values)
            pushed += elements
            changed += elements * len(moved) / max(len(values), 1)
            squares += elements * moved.square().sum().item() / total if total else 0
            dtype = short_name(weight.parameter.dtype)
    return Rounding(dtype, changed / pushed, squares / pushed) if pushed else None


def _ran_a_copy(tracker: UpdateTracker) -> bool:
    """Tell whether the gradients that no optimizer took fit most of the model's weights."""
    own = {id(each.parameter): each.parameter for each in tracker.table.weights}
    others = [each.shape for key, each in tracker.arrivals.items() if key not in own]
    trainable = [shape_of(x) or () for x in own.values() if x.requires_grad] if others else []
    alike = collections.Counter(others) & collections.Counter(trainable)
    return 2 * sum(map(math.prod, alike.elements())) > sum(map(math.prod, trainable))
