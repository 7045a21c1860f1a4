"""The ops that read other tensors than before."""

from __future__ import annotations

import collections
from typing import Hashable, Iterable, Iterator, NamedTuple, Sequence

from ..._data.graph import Edge, Kind, Node
from .changes import Change, again, call_text, change_in, joined, without_numbers
from .dataflow import Dataflow, Operand, Reader, is_commutative, unchanged_operands
from .naming import Namer, ancestry, common_parent
from .pair import Pair
from .partners import moves_axes
from .steps import AlignedModules, AlignedSteps


class Rewiring(NamedTuple):
    """The operands that one op lost and gained."""

    lost: list[Operand]
    gained: list[Operand]
    is_swap: bool = False  # they are the same, in another order
    is_of_axes: bool = False  # they differ only in their transposes


def compare(pair: Pair, aligned: AlignedModules, flow: Dataflow) -> Iterator[Change]:
    same_axes = {module for module, steps in aligned.items() if _has_same_axis_ops(steps)}
    by_line: dict[Hashable, list[tuple[int, Rewiring]]] = {}
    for index, (old, new) in flow.readers.items():
        if not any(each.is_unknown for each in old.operands + new.operands):
            found = _replaced(pair, old, new) or _swapped(index, old, new)
            if rewiring := found or _transposed(old, new, same_axes):
                line = new.node.module, new.node.op, new.node.position
                by_line.setdefault(line, []).append((index, rewiring))
    messages = _Messages(flow, {module for module, steps in aligned.items() if steps.is_reordered})
    for (index, first), *others in by_line.values():
        # Two ops that traded operands are both told. The later passes of a loop are only counted.
        involved = _producers(first.lost + first.gained)
        traded = [(i, x) for i, x in others if _producers(x.lost + x.gained) == involved]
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
    was, now = old.operands, new.operands
    shared = _producers(was) & _producers(now)
    if old.is_in_loop or new.is_in_loop:  # a folded loop keeps no place for its state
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
        old_ops, new_ops = _axis_ops(was), _axis_ops(now)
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


def _axis_ops(operand: Operand) -> list[Node]:
    """Return the transposes between an operand's producer and its reader."""
    return [node for node in operand.way or () if moves_axes(node)]


def _producers(operands: Iterable[Operand]) -> set[Edge]:
    return {edge for operand in operands for edge in operand.producers}


def _only_in(pair: Pair, reader: Reader, other: Reader) -> list[Operand]:
    others, module = _producers(other.operands), reader.node.module or ""
    found = [x for x in reader.operands if x.producers and others.isdisjoint(x.producers)]
    # modules.py reports ties, and an old file does not show which sharded weight an op read.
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


class _Messages:
    """Words each rewiring in the innermost module whose code explains it, and like ones as one."""

    def __init__(self, flow: Dataflow, reordered: set[str | None]) -> None:
        self._flow, self._side, self._reordered = flow, flow.new.side, reordered
        self._outputs: list[Change] = []
        # The readers by their module, what they now read, and whether that is outside the module.
        self._readers: dict[tuple[str | None, str, bool], dict[str, None]] = {}

    def add(self, index: int, rewiring: Rewiring, ending: str = "") -> None:
        """Note the rewiring of this node of the second graph. `ending` is added to its message."""
        module = self._side.nodes[index].module
        lost, gained = ([x.producers[0][0] for x in each if x.producers] for each in rewiring[:2])
        producers = [self._side.nodes[each] for each in lost + gained]
        meeting_points = {common_parent([module, each.module]) for each in producers}
        scope = next(
            each
            for each in ancestry(module)
            if each in meeting_points or (lost != gained and self._takes(each, lost + gained))
        )
        source = common_parent(each.module for each in producers)
        is_elsewhere = source not in ancestry(module) and scope in meeting_points
        if scope in self._reordered or (is_elsewhere and source in self._reordered):
            return  # the new order implies it
        is_other_op = lost and gained and set(lost).isdisjoint(gained)
        is_other_op = is_other_op and all(each.kind is Kind.OP for each in producers)
        if is_elsewhere and is_other_op and (source or "") not in self._side.lists:
            was, now = self._names(rewiring, source)
            message = f"its output now comes from {now} in place of {was}{ending}"
            self._outputs.append(change_in(source, message))
        else:
            self._add_reader(index, rewiring, scope, ending)

    def changes(self) -> Iterator[Change]:
        yield from self._outputs
        first_messages: dict[Hashable, str] = {}
        counts: collections.Counter[Hashable] = collections.Counter()
        for (module, what, reads_outside), readers in self._readers.items():
            verb = what.replace("reads", "read", 1) if len(readers) > 1 else what
            message = f"{joined(readers)} {verb}"
            if reads_outside:  # each layer has other neighbours, so the first speaks for all
                who = tuple(readers)
                counts[module, who] += 1
                alike = without_numbers(module or ""), who, counts[module, who]
                message = first_messages.setdefault(alike, message)
            yield change_in(module, message)

    def _add_reader(self, index: int, rewiring: Rewiring, scope: str | None, ending: str) -> None:
        """Name the op as a part of `scope`, or of its own layer if that is one of a list there."""
        module = self._side.nodes[index].module
        while scope and scope != module and scope in self._side.lists:
            scope = ancestry(scope)[1]
        scope = "" if scope is None and module is not None else scope
        child = None if module == scope else Namer(self._flow.new, scope).child(module)
        home = child if child and self._side.is_layer(child) else scope
        was, now = self._names(rewiring, scope, full=home != scope)
        if was and now:
            what = f"now reads {now} in place of {was}"
        else:
            what = f"now also reads {now}" if now else f"no longer reads {was}"
        who = Namer(self._flow.new, home, exact=rewiring.is_swap).reader(index)
        self._readers.setdefault((home, what + ending, home != scope), {})[who] = None

    def _takes(self, module: str | None, producers: list[int]) -> bool:
        """Tell whether a module is called as before, with all of these among its arguments."""
        if not module:
            return False
        flow, new = self._flow, self._flow.new.arguments(module)
        old = {name: flow.new_of[index] for name, index in flow.old.arguments(module).items()}
        shared = old.keys() & new.keys()
        is_same_call = all(old[name] == new[name] for name in shared)
        return is_same_call and {new[name] for name in shared}.issuperset(producers)

    def _names(self, rewiring: Rewiring, scope: str | None, full: bool = False) -> list[str]:
        """Return the words for what was read and for what is now read."""

        def name(operand: Operand, exact: bool) -> str:
            if not operand.producers:
                return "a constant"
            text = Namer(self._flow.new, scope, exact, full).tensor(operand.producers[0])
            ops = " and ".join(map(call_text, _axis_ops(operand)))
            return f"{text} through {ops}" if ops and rewiring.is_of_axes else text

        for exact in (False, True):  # two producers may be in the same child
            was, now = ([name(each, exact) for each in operands] for operands in rewiring[:2])
            if was != now:
                break
        return [f"({joined(each)})" if each[1:] else "".join(each) for each in (was, now)]
