"""Words each change of wiring, in the innermost module whose code explains it."""

from __future__ import annotations

import collections
from typing import Hashable, Iterator, NamedTuple

from ..._data.graph import Edge, Kind, Node
from ..._data.text import listed
from .changes import MAX_LISTED, Change, change_in, without_numbers
from .dataflow import Dataflow
from .naming import Namer, ancestry, call_text, common_parent
from .operands import Operand
from .partners import moves_axes


class Rewiring(NamedTuple):
    """The operands that one op lost and gained."""

    lost: list[Operand]
    gained: list[Operand]
    is_swap: bool = False  # they are the same, in another order
    is_of_axes: bool = False  # they differ only in their transposes

    @property
    def producers(self) -> set[Edge]:
        return {edge for operand in self.lost + self.gained for edge in operand.producers}


def axis_ops(operand: Operand) -> list[Node]:
    """Return the transposes between an operand's producer and its reader."""
    return [node for node in operand.way or () if moves_axes(node)]


class Messages:
    """Collects the rewirings, and gives one message for the ops that changed in the same way."""

    def __init__(self, flow: Dataflow, reordered: set[str | None]) -> None:
        self._flow, self._reordered = flow, reordered
        self._side, self._namer = flow.new.side, Namer(flow.new)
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
        if is_elsewhere and is_other_op and not self._side.is_list(source or ""):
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
            message = f"{listed(list(readers), MAX_LISTED)} {verb}"
            if reads_outside:  # each layer has other neighbours, so the first speaks for all
                who = tuple(readers)
                counts[module, who] += 1
                alike = without_numbers(module or ""), who, counts[module, who]
                message = first_messages.setdefault(alike, message)
            yield change_in(module, message)

    def _add_reader(self, index: int, rewiring: Rewiring, scope: str | None, ending: str) -> None:
        """Name the op as a part of `scope`, or of its own layer if that is one of a list there."""
        module = self._side.nodes[index].module
        while scope and scope != module and self._side.is_list(scope):
            scope = ancestry(scope)[1]
        scope = "" if scope is None and module is not None else scope
        child = None if module == scope else self._namer.child(scope, module)
        home = child if child and self._side.is_layer(child) else scope
        was, now = self._names(rewiring, scope, full=home != scope)
        if was and now:
            what = f"now reads {now} in place of {was}"
        else:
            what = f"now also reads {now}" if now else f"no longer reads {was}"
        who = self._namer.reader(index, home, exact=rewiring.is_swap)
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
            text = self._namer.tensor(operand.producers[0], scope, exact, full)
            ops = " and ".join(map(call_text, axis_ops(operand)))
            return f"{text} through {ops}" if ops and rewiring.is_of_axes else text

        for exact in (False, True):  # two producers may be in the same child
            was, now = ([name(each, exact) for each in operands] for operands in rewiring[:2])
            if was != now:
                break
        return [
            f"({listed(each, MAX_LISTED)})" if each[1:] else "".join(each) for each in (was, now)
        ]
