"""Finds the ops that read other tensors than before."""

from __future__ import annotations

from typing import Hashable, Iterator, Sequence

from ..._data.graph import Edge, Kind
from .changes import Change, again
from .dataflow import Dataflow, is_commutative, unchanged_operands
from .naming import call_text
from .operands import Operand, Reader
from .pair import Pair
from .partners import moves_axes
from .steps import AlignedModules, AlignedSteps
from .wiring_messages import Messages, Rewiring, axis_ops


def compare(pair: Pair, aligned: AlignedModules, flow: Dataflow) -> Iterator[Change]:
    same_axes = {module for module, steps in aligned.items() if _has_same_axis_ops(steps)}
    by_line: dict[Hashable, list[tuple[int, Rewiring]]] = {}
    for index, (old, new) in flow.readers.items():
        if not any(each.is_unknown for each in old.operands + new.operands):
            found = _replaced(pair, old, new) or _swapped(index, old, new)
            if rewiring := found or _transposed(old, new, same_axes):
                line = new.node.module, new.node.op, new.node.position
                by_line.setdefault(line, []).append((index, rewiring))
    messages = Messages(flow, {module for module, steps in aligned.items() if steps.is_reordered})
    for (index, first), *others in by_line.values():
        # Two ops that traded operands are both told. The later passes of a loop are only counted.
        traded = [each for each in others if each[1].producers == first.producers]
        messages.add(index, first, again(len(others) - len(traded)))
        for each in traded:
            messages.add(*each)
    return messages.changes()


def _replaced(pair: Pair, old: Reader, new: Reader) -> Rewiring | None:
    """Find the operands that share no producer with any operand in the other graph."""
    lost, gained = _only_in(pair, old, new), _only_in(pair, new, old)
    activations = [[each for each in operands if each.is_activation] for operands in (lost, gained)]
    if pair.masks_may_differ and all(activations):
        lost, gained = activations
    if not (lost and gained):
        lost = [each for each in lost if _is_surely_absent(pair, each, old, new)]
        gained = [each for each in gained if _is_surely_absent(pair, each, new, old)]
    return Rewiring(lost, gained) if lost or gained else None


def _swapped(index: int, old: Reader, new: Reader) -> Rewiring | None:
    """Find the operands that changed places."""
    if is_commutative(new.node) or new.node.kind is Kind.OUTPUT:
        return None
    was, now, shared = old.operands, new.operands, _producers(old) & _producers(new)
    if (
        old.is_in_loop or new.is_in_loop
    ):  # a folded loop keeps no place for the state that it carries
        was, now = (
            [x for x in each if all(i < index for i, _ in x.producers)] for each in (was, now)
        )
    if len(was) != len(now):  # a mask, a bias, or what the later passes of a loop read
        was, now = _each_once(was, shared), _each_once(now, shared)
    moved = [
        (a, b)
        for a, b in zip(was, now)
        if set(a.producers).isdisjoint(b.producers)
        and not shared.isdisjoint(a.producers + b.producers)
    ]
    return Rewiring([a for a, _ in moved], [b for _, b in moved], True) if moved[1:] else None


def _transposed(old: Reader, new: Reader, same_axes: set[str | None]) -> Rewiring | None:
    """Find the operands that kept their producer but not their transposes, as in `x.T @ x`."""
    lost, gained = [], []
    for was, now in unchanged_operands(old, new):
        old_ops, new_ops = axis_ops(was), axis_ops(now)
        differs = list(map(call_text, old_ops)) != list(map(call_text, new_ops))
        if differs and was.is_activation and same_axes >= {n.module for n in old_ops + new_ops}:
            lost.append(was)
            gained.append(now)
    return Rewiring(lost, gained, is_swap=len(lost) > 1, is_of_axes=True) if lost else None


def _has_same_axis_ops(steps: AlignedSteps) -> bool:
    old, new = (
        sorted(call_text(step.node) for step in each if step.node and moves_axes(step.node))
        for each in (steps.before, steps.after)
    )
    return old == new


def _producers(reader: Reader) -> set[Edge]:
    return {edge for operand in reader.operands for edge in operand.producers}


def _only_in(pair: Pair, reader: Reader, other: Reader) -> list[Operand]:
    others, module = _producers(other), reader.node.module or ""
    found = [
        each for each in reader.operands if each.producers and others.isdisjoint(each.producers)
    ]
    # weights.py reports ties, and an old file does not show which sharded weight an op read.
    is_retied = pair.before.modules[module].tied_to != pair.after.modules[module].tied_to
    if is_retied or module in pair.unchecked:
        return [each for each in found if not pair.after.nodes[each.producers[0][0]].parameter]
    return found


def _is_surely_absent(pair: Pair, operand: Operand, reader: Reader, other: Reader) -> bool:
    """Tell whether the other graph's op lacks this operand because its code differs."""
    alike = [each for each in other.operands if each.is_activation == operand.is_activation]
    if pair.after.nodes[operand.producers[0][0]].parameter:  # an unseen copy looks like a constant
        alike = other.operands
    if reader.is_in_loop or other.is_in_loop or not all(each.producers for each in alike):
        return False
    is_index = other.node.op in ("getitem", "setitem")  # old torch gives it no edge
    return operand.is_activation or not (pair.masks_may_differ or pair.has_old_file or is_index)


def _each_once(operands: Sequence[Operand], shared: set[Edge]) -> list[Operand]:
    """Keep the first operand from each of the shared producers."""
    kept, left = [], set(shared)
    for operand in operands:
        if not left.isdisjoint(operand.producers):
            kept.append(operand)
            left.difference_update(operand.producers)
    return kept
