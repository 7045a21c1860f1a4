"""What each paired node reads in the two graphs, in terms that can be compared."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Hashable, Iterator, NamedTuple

from ..._data.families import LAYOUT, names
from ..._data.graph import Edge, Kind, Node
from ..._view.way_back import NEXT_PASS
from .pair import Pair, Side
from .partners import Partners
from .steps import AlignedModules

_MAX_VISITED = 256  # nodes for one operand, which keeps the cost linear
_ASSOCIATIVE = names("add mul")
_COMMUTATIVE = _ASSOCIATIVE | names(
    "multiply maximum minimum max min fmax fmin logaddexp hypot dot eq ne and or xor logical_and "
    "logical_or logical_xor cosine_similarity mse_loss l1_loss"
)


class Operand(NamedTuple):
    """A tensor that an op reads."""

    is_activation: bool
    producers: tuple[Edge, ...] = ()  # the nearest paired nodes upstream, the main one first
    dtype: str = ""  # of the main producer
    way: tuple[Node, ...] | None = None  # the nodes after the producer; None if that way branches
    is_unknown: bool = False  # the producers could not be found


class Reader(NamedTuple):
    """A paired node, with its operands."""

    node: Node
    operands: list[Operand]
    dtypes: set[str]  # of the activations as it receives them
    is_in_loop: bool  # it stands for several passes, so its operands depend on their number


class Tracer:
    """Finds the producers of operands. It passes through all nodes that are not paired."""

    def __init__(self, side: Side, paired: set[int], first_passes: dict[int, int]) -> None:
        self.side = side
        self.partial_sums: set[int] = set()  # their operands count as those of the whole sum
        self.any_output: set[int] = set()  # nodes whose outputs are not told apart
        self._first_passes = first_passes
        self._stands_for = {**{index: index for index in paired}, **first_passes}
        self.operand = functools.lru_cache(maxsize=None)(self._trace)

    def reader(self, index: int) -> Reader:
        """Return a node with its operands. Those of `a + b + c` are `a`, `b` and `c`."""
        nodes, operands = self.side.nodes, []
        node = nodes[index]
        pending = list(reversed(node.inputs))
        while pending:
            edge = pending.pop()
            if edge[0] in self.partial_sums:
                pending += reversed(nodes[edge[0]].inputs)
            else:
                operands += self._unfolded(edge) or [self.operand(edge)]
        dtypes = {self._dtype(edge) for edge in node.inputs if edge[0] in self.side.activations}
        return Reader(node, operands, dtypes, node.repeats > 1 or index in self._first_passes)

    def arguments(self, module: str) -> dict[str, int]:
        """Return the producer of each named argument of a module's first call."""
        inputs = self.side.modules[module].inputs if module in self.side.modules else {}
        operands = {name: self.operand((index, 0)) for name, index in inputs.items()}
        return {name: each.producers[0][0] for name, each in operands.items() if each.producers}

    def _trace(self, edge: Edge) -> Operand:
        nodes, activations = self.side.nodes, self.side.activations
        is_activation = edge[0] in activations
        producers: dict[Edge, str] = {}
        visited: dict[int, Node] = {}
        pending, branches = [edge], False
        while pending:
            index, slot = edge = pending.pop()
            if index in self._stands_for:
                index = self._stands_for[index]
                producers[index, 0 if index in self.any_output else slot] = self._dtype(edge)
            elif nodes[index].inferred or len(visited) == _MAX_VISITED:
                return Operand(is_activation, is_unknown=True)
            elif index not in visited:
                visited[index] = nodes[index]
                edges = [e for e in nodes[index].inputs if e[0] in activations or not is_activation]
                if nodes[index].op == NEXT_PASS:  # it hands on each of its inputs
                    edges = edges[slot : slot + 1]
                branches |= len(edges) != 1
                pending += reversed(edges)
        way = None if branches else tuple(reversed(visited.values()))
        return Operand(is_activation, tuple(producers), next(iter(producers.values()), ""), way)

    def _unfolded(self, edge: Edge) -> list[Operand]:
        """Return the operands that one edge stands for after `(x.t() for x in (q, k, v))`.

        That is folded into one node, like any loop. For any other edge, return [].
        """
        index = edge[0]
        way: tuple[Node, ...] = ()
        while (node := self.side.nodes[index]).op in LAYOUT and len(way) < _MAX_VISITED:
            if not node.inputs or any(source >= index for source, _ in node.inputs):
                break  # a recurrence
            index, way = node.inputs[0][0], (node, *way)
            if node.repeats > 1 and node.inputs[1:]:
                operands = map(self.operand, node.inputs)
                return [x if x.way is None else x._replace(way=x.way + way) for x in operands]
        return []

    def _dtype(self, edge: Edge) -> str:
        index, slot = edge
        return "".join(self.side.nodes[index].dtypes[slot : slot + 1])


class Dataflow:
    """`readers` holds each paired node as it was and as it is, by its index in the second graph.

    The producers of all their operands are given as nodes of the second graph too.
    """

    def __init__(self, pair: Pair, aligned: AlignedModules) -> None:
        partners = Partners(pair, aligned)
        self._old_of = partners.old_of
        self.new_of = {old: new for new, old in self._old_of.items()}
        self.old = Tracer(pair.before, set(self.new_of), partners.first_passes[0])
        self.new = Tracer(pair.after, set(self._old_of), partners.first_passes[1])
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
