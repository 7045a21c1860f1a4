"""The update: how far the weights moved, what each optimizer was given, and what none holds."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from typing import Any, Collection, Iterable, Iterator, Mapping, Sequence

from torch import Tensor, nn

from ..._capture.compat import private
from ..._capture.ops import PendingOp
from ..._capture.probe import Context, Probe
from ..._capture.tensors import shape_of, short_name
from ..._data.findings import OPTIMIZER
from ..._data.graph import Edge, Kind
from ..._data.metrics import UPDATE_RATIO
from ..._data.recording import Condition, RecordedNode, Recording
from ..._data.updates import IdleOptimizer, OptimizerStep, Rounding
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
        self._tracker.begin_recording([context.model, *context.inventory.extra_modules.values()])
        self._read = ReadWeights(context.recording, context.model, self._tracker.table)
        self._tensors: dict[int, int] = {}
        self._losses = 0  # that the tracker has been told of
        if context.inventory.managed:
            self._tracker.list_weights()  # now, since a forward pass swaps the shards out
        if context.step.update_tracker is None:
            self._tracker.listen(context.undo)

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if node.requires_grad and node.kind is not Kind.OP:
            self._tensors[id(tensor)] = edge[0]
        if node.requires_grad and node.kind is Kind.CONSTANT:  # as parameters are, at first
            self._read.add(edge[0], tensor)
        elif node.requires_grad and node.kind is Kind.INPUT:
            self._read.inputs.add(id(tensor))

    def before_backward(self, fills_gradients: bool) -> None:
        recording = self.context.recording
        self._tracker.on_losses((recording, i) for i, _ in recording.losses[self._losses :])
        self._losses = len(recording.losses)
        self._tracker.before_backward(fills_gradients)

    def on_weight_gradient(self, index: int, weight: Tensor, gradient: Tensor) -> None:
        self._tracker.on_gradient(weight, gradient)

    def after_backward(self) -> None:
        self._tracker.after_backward()

    def on_gradient_read(self) -> None:
        self._tracker.on_gradient_read()

    def on_module_call(self, *_: Any) -> None:
        self._tracker.end_update_if_stepped()

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        if self._read.inputs and node.requires_grad:  # an optimizer may hold one, as a temperature
            operands = set(map(id, pending.tensors))
            self._tracker.table.read.update(operands & self._read.inputs)

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording, tracker = self.context.recording, self._tracker
        recorded = tracker.recorded(recording)
        recorded.tensors = self._tensors
        recorded.module_names = {id(x): name for name, x in reversed([*modules.items()])}
        for weight, index in weight_nodes(tracker, recording).items():
            recording.observations.updates.identities[index] = id(weight.parameter)
            if (gradient := recording.nodes[index].gradient) is not None:
                best = tracker.best_gradients.get(weight, gradient)
                tracker.best_gradients[weight] = max(best, gradient)
        if recording.is_whole_step and tracker.is_on:
            self._read.note_waiting()
            managed = self.context.inventory.managed_nodes
            shards = {index for weight, index in managed.items() if weight.is_sharded}
            recorded.on_end.append(functools.partial(self._read.note_unoptimized, modules, shards))
        if self.context.step.update_tracker is None:
            tracker.end_update()
            describe_updates(tracker, recording)
            self.metrics = (UPDATE_RATIO,) if UPDATE_RATIO.name in recording.metrics else ()


def describe_updates(tracker: UpdateTracker, recording: Recording) -> None:
    """Fetch the numbers of the updates that have ended, for one of their recordings."""
    seen, nodes = recording.observations.updates, weight_nodes(tracker, recording)
    with private.disable_torch_function(), private.disable_torch_dispatch():
        if tracker.is_on and tracker.updates:
            tracker.summariser.fetch()
            _describe(tracker, recording, nodes)
        on_end = tracker.recorded(recording).on_end
        while on_end:
            on_end.pop()()
    recording.observations.updated.update(*(x.weights for x in seen.steps if x.is_by_hand))
    counted = max(tracker.most_steps, len(tracker.updates)) - 1
    if seen.earlier is None and counted > 0:
        seen.earlier = counted
    if not tracker.is_on:
        recording.unchecked[OPTIMIZER] = "the update could not be watched"
        recording.note_gap("The update could not be watched.")


def _describe(tracker: UpdateTracker, recording: Recording, nodes: Mapping[Weight, int]) -> None:
    def has_gradient(tensor: Tensor) -> bool:
        index = tracker.recorded(recording).tensors.get(id(tensor))
        readers = () if index is None else recording.readers[index]
        return any(recording.nodes[each].gradient for each in readers)

    seen, updates = recording.observations.updates, list(filter(_was_made, tracker.updates))
    seen.ratios = [_ratios(each.stepped, nodes) for each in updates]
    seen.steps = list(_last_steps(tracker, recording, updates, nodes))
    seen.were_all_finite = max(tracker.best_gradients.values(), default=0) <= Condition.FINITE
    seen.ran_a_copy = _ran_a_copy(tracker)
    seen.idle_clips = tracker.clips.idle if seen.steps else []
    for built, holding in tracker.table.idle():
        held = [nodes[each] for each in holding.weights if each in nodes]
        others = [] if held else [id(x) for x in holding.tensors if has_gradient(x)]
        seen.idle_optimizers.append(IdleOptimizer(built, held, others))
    changes = _latest_changes(tracker.updates)
    for weight, index in nodes.items():
        if weight in changes and not changes[weight].added.norm:
            seen.unmoved.add(index)
        own, best = recording.nodes[index].gradient, tracker.best_gradients.get(weight)
        if own != best or _has_values(tracker.final_gradients.get(weight)):
            seen.trained_elsewhere.add(index)
    if updates:
        _add_metric(recording, _latest_changes(updates), nodes)


def weight_nodes(tracker: UpdateTracker, recording: Recording) -> dict[Weight, int]:
    named = {(n.module, n.name): index for index, n in enumerate(recording.nodes) if n.parameter}
    names = tracker.recorded(recording).module_names
    keys = ((w, (names.get(id(w.module)), w.name)) for w in tracker.table.weights)
    return {weight: named[key] for weight, key in keys if key in named}


def _was_made(update: Update) -> bool:
    has_moved = any(each.has_moved for each in update.changes.values())
    return bool(update.trained) or (update.is_single and has_moved)


def _last_steps(
    tracker: UpdateTracker,
    recording: Recording,
    updates: Sequence[Update],
    nodes: Mapping[Weight, int],
) -> Iterator[OptimizerStep]:
    """Describe each optimizer's last step, if that is part of these updates."""
    made = set(map(id, updates))
    for *earlier_steps, last in tracker.steps.values():
        if id(last.update) in made:
            step = _described(last, nodes, tracker.best_gradients)
            step.rounding = _rounding(last)
            step.losses = [index for each, index in last.losses if each is recording]
            for previous in earlier_steps:
                step.previous = _described(previous, nodes, tracker.best_gradients)
                step.state_has_moved = last.state != previous.state
            if step.weights or not step.is_by_hand:
                yield step


def _latest_changes(updates: Iterable[Update]) -> dict[Weight, Change]:
    """Take each weight's last update, and not another optimizer's that came after it."""
    latest: dict[Weight, Change] = {}
    movers: dict[Weight, set[int]] = {}
    for update in updates:
        for weight, change in update.changes.items():
            is_own = weight in update.trained and movers.get(weight, set()) <= update.optimizers
            if weight not in latest or is_own or change.added.norm:
                latest[weight] = change
                movers[weight] = update.optimizers if change.added.norm else set()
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


def _described(
    step: Step, nodes: Mapping[Weight, int], learning: Collection[Weight]
) -> OptimizerStep:
    seen, changes = dataclasses.replace(step.seen), step.update.changes
    trained = [each for each in step.weights if not each.is_empty]
    if seen.is_by_hand:  # nothing else says which weights it is meant for
        trained = [x for x in trained if x in learning and x in changes and changes[x].has_moved]
    seen.weights = [nodes[each] for each in trained if each in nodes]
    own = [changes[each] for each in trained if each in changes]
    seen.ratio = _ratio(own) if len(own) == len(trained) else None
    stepped = step.update.stepped
    seen.was_undone = seen.ratio == 0 and any(stepped[each].has_moved for each in trained)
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
    if seen.is_by_hand:
        seen.stale = sorted({*seen.stale}.intersection(seen.weights))
    seen.lost = collections.defaultdict(list)
    passes = {id(each.left): each.left for each in step.unread.values()}  # its weights share one
    wasted = {key for key, left in passes.items() if _are_zero(left)}
    for weight in trained:
        if weight in nodes and (unread := step.unread.get(id(weight.parameter))) is not None:
            # A loss may be meant for other weights, as a generator's is not for the critic's.
            is_wasted, is_repeated = id(unread.left) in wasted, unread.site == step.site
            if is_wasted or (is_repeated and unread.is_gone):
                seen.lost[unread.line, is_wasted and is_repeated].append(nodes[weight])
    return seen


def _is_finite(summary: TensorStats) -> bool:
    return summary.condition <= Condition.FINITE


def _has_values(summary: TensorStats | None) -> bool:
    return summary is not None and summary.condition is Condition.FINITE


def _are_zero(summaries: Iterable[TensorStats | None]) -> bool:
    return all(each is not None and each.condition is Condition.ZERO for each in summaries)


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
