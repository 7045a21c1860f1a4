"""Which weights a step trained, which it left frozen and which it never used.

An *activation* is a tensor that is computed from the batch, or from random noise. An op *uses* a
weight if it leads to an activation or an output. A logged norm or a moving average does neither.
"""

from __future__ import annotations

import collections
import functools
import math
from typing import Sequence

from .graph import Kind, Status, lineage
from .recording import Call, RecordedNode, Recording, Role, calls_under
from .walk import parameters_of, reachable, upstream_of


def nodes_of_kind(recording: Recording, kind: Kind) -> list[int]:
    return [index for index, node in enumerate(recording.nodes) if node.kind is kind]


def parameter_usage(recording: Recording) -> dict[int, Status]:
    """Map each parameter's node to `OK`, `FROZEN` or `NOT_RUN`."""
    nodes, readers, uses = recording.nodes, recording.readers, WeightUses(recording)
    usage = dict.fromkeys(nodes_of_kind(recording, Kind.PARAMETER), Status.OK)
    used_under_no_grad, is_whole_step = {}, recording.is_whole_step
    for index in usage:
        node = nodes[index]
        if not node.requires_grad:
            usage[index] = Status.FROZEN
        # Settle the common case quickly: it got a gradient, or would have in a backward pass.
        is_trained = readers[index] and (
            node.gradient is not None
            or (not is_whole_step and nodes[readers[index][0]].requires_grad)
        )
        if is_trained or node.is_unseen:
            continue
        if not (users := uses.users_of(index)):
            usage[index] = Status.NOT_RUN if recording.cut_short_at is None else Status.OK
        elif all(is_under_no_grad(nodes[each]) for each in users):
            used_under_no_grad[index] = users
        elif uses.is_updated_by_hand(index):
            usage[index] = Status.FROZEN  # as a teacher that averages its student
    # A module under no_grad is frozen, unless it cuts off trainable layers before it.
    if used_under_no_grad and any(node.requires_grad and node.kind is Kind.OP for node in nodes):
        cutting = no_grad_entries(recording).keys()
        for index, users in used_under_no_grad.items():
            if cutting.isdisjoint(users):
                usage[index] = Status.FROZEN
    return usage


def modules_that_ran(recording: Recording, usage: dict[int, Status]) -> set[str]:
    """Return the modules that ran, but not those entered only to read weights, as `state_dict`."""
    nodes, not_run = recording.nodes, Status.NOT_RUN
    only_read = [i for i, status in usage.items() if status is not_run and recording.readers[i]]
    if not only_read:
        return set(recording.modules_run)
    used = {nodes[i].module for i, status in usage.items() if status is not not_run}
    busy = {m for name in used | WeightUses(recording).called_modules for m in lineage(name or "")}
    idle = {module for i in only_read for module in lineage(nodes[i].module or "")} - busy
    return recording.modules_run - idle


def no_grad_entries(recording: Recording) -> dict[int, int]:
    """Map each op under no_grad that reads trainable layers' output to the first op that did."""
    nodes = recording.nodes
    entries: dict[int, int] = {}
    trainable: set[int] = set()  # a gradient could flow from these back to a parameter
    for index, node in enumerate(nodes):
        sources = [source for source, _ in node.inputs]
        if node.kind is Kind.PARAMETER and node.requires_grad:
            trainable.add(index)
        elif passes_gradient(node):
            if not trainable.isdisjoint(sources):
                trainable.add(index)
        elif is_under_no_grad(node):
            if earlier := [entries[each] for each in sources if each in entries]:
                entries[index] = earlier[0]
            elif any(each in trainable and nodes[each].kind is Kind.OP for each in sources):
                entries[index] = index
    return entries


def is_under_no_grad(node: RecordedNode) -> bool:
    """Tell whether the user's code, and not a custom Function, switched autograd off for an op."""
    return not (node.requires_grad or (node.block or node).grad_enabled) and node.kind is Kind.OP


def passes_gradient(node: RecordedNode) -> bool:
    """Tell whether a gradient can flow back through a node, also as part of a custom Function."""
    if node.requires_grad or node.block is None or not node.block.differentiable:
        return node.requires_grad
    is_float = any(dtype.startswith(("float", "bfloat", "complex")) for dtype in node.dtypes)
    return is_float and not detaches(node)


def detaches(node: RecordedNode) -> bool:
    """Tell whether an op leaves autograd on purpose, as `detach`, `item` and `numpy` do."""
    return node.role in (Role.DETACH, Role.EXIT)


def modules_holding(recording: Recording) -> dict[int, tuple[str, ...]]:
    """Map each parameter's node to the modules whose statistics include it, through ties too."""
    sharers: dict[str, set[str]] = collections.defaultdict(set)
    for name, info in recording.modules.items():
        for weight in info.tied_to:
            sharers[weight].update(lineage(name))
    holders = {}
    for index, node in enumerate(recording.nodes):
        if node.parameter is not None:
            modules = lineage(node.module or "")
            if len(modules) > 1 and recording.modules[modules[-2]].is_companion:
                modules = modules[:-1]
            shared = sharers.get(node.parameter)
            holders[index] = tuple(shared.union(modules)) if shared else modules
    return holders


class WeightUses:
    """Answers for one recording. It walks the graph only for a weight that lacks a gradient."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._nodes, self._readers = recording.nodes, recording.readers

    def users_of(self, weight: int) -> Sequence[int]:
        """Return the ops that use a weight."""
        readers = self._readers[weight]
        if not (readers and self._lacks_gradient(weight)):
            return readers
        if direct := [each for each in readers if each in self._direct_uses]:
            return direct
        # Being averaged into a teacher's weights is not a use of a layer that was skipped.
        was_called = self._nodes[weight].module in self.called_modules
        return [each for each in readers if was_called and each in self._all_uses]

    def is_updated_by_hand(self, weight: int) -> bool:
        """Tell whether a weight was written to, as through `.data`, and used only under no_grad."""
        return (
            self._lacks_gradient(weight)
            and self._direct_uses.isdisjoint(self._readers[weight])
            and weight not in self._used_with_grad
        )

    @functools.cached_property
    def called_modules(self) -> set[str | None]:
        """The modules whose `forward` ran."""
        return {call.module for call in self._forward_calls}

    def _lacks_gradient(self, weight: int) -> bool:
        node = self._nodes[weight]
        return node.requires_grad and node.gradient is None and self._recording.is_whole_step

    @functools.cached_property
    def _all_uses(self) -> set[int]:
        return upstream_of(self._nodes, self._outputs | self._activations)

    @functools.cached_property
    def _direct_uses(self) -> set[int]:
        """The uses, without those whose result is first written into another weight or buffer."""
        nodes, writes = self._nodes, _state_writes(self._nodes) - self._activations
        uses = upstream_of(nodes, self._outputs | self._activations, lambda i: i not in writes)
        # What `forward` computes from weights alone counts too, unless it is only a statistic.
        tracked = (index for index in self._forward_ops - writes if nodes[index].requires_grad)
        ends = (i for i in tracked if not self._readers[i] or _applies_weight(nodes, i))
        seeds = (index for index in ends if not _reduces_to_scalar(nodes, index))
        return uses | upstream_of(nodes, seeds, lambda i: not _reduces_to_scalar(nodes, i))

    @functools.cached_property
    def _used_with_grad(self) -> set[int]:
        """The nodes that, without being activations, go into one while autograd is on."""
        activations = self._activations
        ops = (self._nodes[each] for each in activations)
        operands = {i for op in ops if op.grad_enabled or op.block for i, _ in op.inputs}
        return upstream_of(self._nodes, operands - activations, lambda i: i not in activations)

    @functools.cached_property
    def _outputs(self) -> set[int]:
        return set(nodes_of_kind(self._recording, Kind.OUTPUT))

    @functools.cached_property
    def _activations(self) -> set[int]:
        nodes = self._nodes
        # Any tensor from outside is an input, a moving average too. Take those that the model read.
        read = upstream_of(nodes, self._outputs | self._forward_ops)
        origins = (
            i for i in read if nodes[i].kind in (Kind.INPUT, Kind.OP) and not nodes[i].inputs
        )
        # Stop at scalars: the loss may be logged in one tensor with a weight's norm.
        return reachable(origins, lambda i: () if _is_scalar(nodes[i]) else self._readers[i])

    @functools.cached_property
    def _forward_calls(self) -> list[Call]:
        calls = calls_under(self._recording.root)
        return [call for call in calls if call.through_forward and call.module is not None]

    @functools.cached_property
    def _forward_ops(self) -> set[int]:
        """The ops that ran inside the `forward` of any of the model's modules."""
        calls = reachable(
            self._forward_calls, lambda call: [c for c in call.children if isinstance(c, Call)]
        )
        return {child for call in calls for child in call.children if isinstance(child, int)}


def _state_writes(nodes: Sequence[RecordedNode]) -> set[int]:
    """Return the ops that write, unseen by autograd, to a tensor that existed before the step."""
    state, writes = set(), set()  # `state` has those tensors and their aliases
    for index, node in enumerate(nodes):
        is_write = node.writes and not node.requires_grad and node.block is None
        is_alias = is_write or node.role is Role.DETACH or node.op == "updated"
        # The target of these two is not among their inputs.
        overwrites = node.op == "set_data" or (is_write and node.op == "copy_")
        aliases_state = is_alias and any(source in state for source, _ in node.inputs[:1])
        if node.kind is not Kind.OP or overwrites or aliases_state:
            state.add(index)
        if overwrites or (is_write and aliases_state):
            writes.add(index)
    return writes


def _applies_weight(nodes: Sequence[RecordedNode], index: int) -> bool:
    return len(nodes[index].inputs) > 1 and bool(parameters_of(nodes, index))


def _reduces_to_scalar(nodes: Sequence[RecordedNode], index: int) -> bool:
    node = nodes[index]
    return _is_scalar(node) and not all(_is_scalar(nodes[i]) for i, _ in node.inputs)


def _is_scalar(node: RecordedNode) -> bool:
    return all(shape is not None and math.prod(shape) == 1 for shape in node.shapes)
