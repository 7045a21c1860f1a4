"""What each paired node reads in the two graphs, in terms that can be compared."""

from __future__ import annotations

import collections
import itertools
from typing import Hashable, Iterator

from ..._data.families import names
from ..._data.graph import Kind, Node
from .operands import Operand, Reader, Tracer
from .pair import Pair, Side
from .partners import find_partners
from .steps import AlignedModules

_ASSOCIATIVE = names("add mul")
_COMMUTATIVE = _ASSOCIATIVE | names(
    "multiply maximum minimum max min fmax fmin logaddexp hypot dot eq ne and or xor logical_and "
    "logical_or logical_xor cosine_similarity mse_loss l1_loss"
)


class Dataflow:
    """`readers` holds each paired node as it was and as it is, by its index in the second graph.

    The producers of all their operands are given as nodes of the second graph too.
    """

    def __init__(self, pair: Pair, aligned: AlignedModules) -> None:
        self._old_of, first_passes = find_partners(pair, aligned)
        self.new_of = {old: new for new, old in self._old_of.items()}
        self.old = Tracer(pair.before, set(self.new_of), first_passes[0])
        self.new = Tracer(pair.after, set(self._old_of), first_passes[1])
        for old, new in self.new_of.items():
            if len(pair.before.nodes[old].shapes) != len(pair.after.nodes[new].shapes):
                self.old.any_output.add(old)  # such as `unbind` on a batch of another length
                self.new.any_output.add(new)
            if _is_partial_sum(pair.before, old) and _is_partial_sum(pair.after, new):
                self.old.partial_sums.add(old)
                self.new.partial_sums.add(new)
        news = {i: self.new.reader(i) for i in sorted(self._old_of.keys() - self.new.partial_sums)}
        olds = {self._old_of[i]: self.old.reader(self._old_of[i]) for i in news}
        self._pair_equal_ops(olds, news)
        self.readers = {
            index: (_renumbered(olds[self._old_of[index]], self.new_of), reader)
            for index, reader in news.items()
            if index in pair.after.useful and self._old_of[index] in pair.before.useful
        }

    def _pair_equal_ops(self, olds: dict[int, Reader], news: dict[int, Reader]) -> None:
        """Where like ops ran in another order, pair those that compute the same thing."""
        equal: dict[Hashable, dict[int, None]] = collections.defaultdict(dict)
        for index, reader in olds.items():
            equal[_expression(reader)][index] = None
        for index, reader in news.items():
            candidates = equal[_expression(_renumbered(reader, self._old_of))]
            partner = self._old_of[index]
            if candidates and partner not in candidates:
                better = next(iter(candidates))
                other = self.new_of[better]
                self._old_of[index], self._old_of[other] = better, partner
                self.new_of[better], self.new_of[partner] = index, other
            candidates.pop(self._old_of[index], None)


def unchanged_operands(old: Reader, new: Reader) -> Iterator[tuple[Operand, Operand]]:
    """Pair the operands that reach an op from the same, single producer in both graphs."""
    groups: dict[Hashable, tuple[list[Operand], list[Operand]]] = {}
    for side, reader in enumerate((old, new)):
        operands = [each for each in reader.operands if each.producers and each.way is not None]
        if is_commutative(reader.node):
            operands.sort(key=lambda each: [(n.op, n.arguments.text) for n in each.way or ()])
        for operand in operands:
            groups.setdefault(operand.producers, ([], []))[side].append(operand)
    for was, now in groups.values():
        if was and now:  # a tensor that an op reads twice has only one edge
            yield from itertools.zip_longest(was, now, fillvalue=min(was, now, key=len)[-1])


def is_commutative(node: Node) -> bool:
    return node.op in _COMMUTATIVE and all(each.name != "alpha" for each in node.arguments)


def _renumbered(reader: Reader, numbers: dict[int, int]) -> Reader:
    """Return a reader whose producers are nodes of the other graph."""
    operands = [
        each._replace(producers=tuple((numbers[index], slot) for index, slot in each.producers))
        for each in reader.operands
    ]
    return reader._replace(operands=operands)


def _expression(reader: Reader) -> Hashable:
    """Return what is equal for two ops that compute the same thing."""
    node, operands = reader.node, [each.producers for each in reader.operands if each.producers]
    if is_commutative(node):
        operands.sort()
    detail = node.arguments.text if node.kind is Kind.OP else node.position
    return node.module, node.op, detail, *operands


def _is_partial_sum(side: Side, index: int) -> bool:
    """Tell whether a node is only the `a + b` of an `a + b + c`, or the same for a product."""
    node, readers = side.nodes[index], side.readers[index]
    if node.op not in _ASSOCIATIVE or len(readers) != 1 or readers[0] <= index:
        return False
    reader = side.nodes[readers[0]]
    is_same_op = (node.module, node.op) == (reader.module, reader.op)
    return is_same_op and not (node.arguments or reader.arguments)
