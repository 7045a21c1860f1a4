"""Decides which nodes of the two graphs can safely be taken for the same node."""

from __future__ import annotations

import collections
from typing import Sequence

from ..._data.arguments import Slice
from ..._data.families import REPEATS, RESHAPES, TRANSPOSES
from ..._data.graph import Kind, Node, lineage
from ..._data.identity import OpKey, align, op_keys
from .pair import Pair
from .steps import AlignedModules, Step, first_pass, matched, without_masks

_KEEP_ORDER = RESHAPES | REPEATS
_KEEP_ALL = (Slice("", ""), "None", "...")  # the parts of an index that select nothing


class Partners:
    """The paired nodes. A node that may have no counterpart, or either of two, is left out."""

    def __init__(self, pair: Pair, aligned: AlignedModules) -> None:
        self.old_of = _paired_tensors(pair)  # for a node of the second graph, that of the first
        # For each graph: the passes of loops that differ in length, and their first pass.
        self.first_passes: tuple[dict[int, int], ...] = ({}, {})
        edits = (edit for steps in aligned.values() for edit in steps.edits)
        edited = {step.key[:2] for edit in edits for step in edit.removed + edit.added}
        dropping = _modules_that_drop_layers(pair)
        for module, steps in aligned.items():
            chain = lineage(module or "")
            is_called_otherwise = any((each, "") in edited for each in chain)
            nearest = next((x for x in chain if x in dropping or pair.after.is_layer(x)), None)
            old_ops, new_ops = _by_name(steps.before), _by_name(steps.after)
            firsts = [{s.key for s in first_pass(each)} for each in (steps.before, steps.after)]
            for name in old_ops.keys() & new_ops.keys():
                old, new = old_ops[name], new_ops[name]
                if pair.masks_may_differ:
                    old, new = _without_optional_masks(old, new)
                if nearest in dropping and any(step.is_repeated for step in old + new):
                    continue  # it runs between layers, and in each graph between other ones
                if len(old) == len(new):
                    self._add(old, new)
                elif not is_called_otherwise and (module, name) not in edited:
                    self._add_first_passes((old, new), firsts)

    def _add(self, old: Sequence[Step], new: Sequence[Step]) -> None:
        self.old_of.update((b.node_index, a.node_index) for a, b in matched(old, new) if a and b)

    def _add_first_passes(self, ops: Sequence[list[Step]], firsts: Sequence[set[OpKey]]) -> None:
        """Pair ops that differ in number only because their loop differs in length."""
        old, new = ([s for s in steps if s.key in keys] for steps, keys in zip(ops, firsts))
        if len(old) == len(new):
            self._add(old, new)
            for steps, kept, passes in zip(ops, (old, new), self.first_passes):
                first = {step.site: step.node_index for step in kept if not step.key.occurrence}
                passes.update((s.node_index, first[s.site]) for s in steps if s.site in first)
                passes.update((step.node_index, step.node_index) for step in kept)


def moves_axes(node: Node) -> bool:
    """Tell whether an op only reorders axes or inserts one, as `x.T` and `x[:, None]` do."""
    if node.op == "getitem" and node.arguments and isinstance(node.arguments[0].value, tuple):
        return all(part in _KEEP_ALL for part in node.arguments[0].value)
    return node.op in TRANSPOSES or node.op == "unsqueeze"


def _paired_tensors(pair: Pair) -> dict[int, int]:
    """Pair the inputs, outputs, weights and buffers by their names."""
    was, now = pair.before.inputs.keys(), pair.after.inputs.keys()
    is_renamed = was.isdisjoint(now) and len(was) == len(now)  # by a wrapper; then go by order
    indices, keys = [], []
    for nodes in (pair.before.nodes, pair.after.nodes):
        indices.append([index for index, node in enumerate(nodes) if _is_named(node)])
        named = (nodes[index] for index in indices[-1])
        keys.append(
            op_keys(Node(n.op) if is_renamed and n.kind is Kind.INPUT else n for n in named)
        )
    old, new = indices
    return {new[b]: old[a] for a, b in align(*keys) if a is not None and b is not None}


def _is_named(node: Node) -> bool:
    is_buffer = node.kind is Kind.CONSTANT and node.module is not None and not node.source
    return is_buffer or node.kind in (Kind.INPUT, Kind.OUTPUT, Kind.PARAMETER)


def _by_name(steps: Sequence[Step]) -> dict[str, list[Step]]:
    """Group the ops to pair. A reader of a reshape counts as a reader of its operand."""
    ops = collections.defaultdict(list)
    for step in steps:
        if step.node and not (step.name in _KEEP_ORDER or moves_axes(step.node)):
            ops[step.name].append(step)
    return ops


def _without_optional_masks(old: list[Step], new: list[Step]) -> tuple[list[Step], list[Step]]:
    """Leave out the ops that apply a mask, unless both graphs have them."""
    was, now = without_masks(old), without_masks(new)
    is_same = [step.applies_mask for step in old] == [step.applies_mask for step in new]
    # One graph's mask may be made without the batch, as a causal one is, and so not count as one.
    is_same |= len(old) == len(new) and len(was) != len(now)
    return (old, new) if is_same else (was, now)


def _modules_that_drop_layers(pair: Pair) -> set[str]:
    """Return the lists of which other layers ran in each graph, and the modules that own them."""
    differing = pair.before.skipped_layers ^ pair.after.skipped_layers
    lists = {lineage(name)[1] for name in differing.intersection(pair.shared)}
    return lists | {name.rpartition(".")[0] for name in lists if name in pair.after.lists}
