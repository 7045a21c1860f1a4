"""Traces the operands of an op, within one graph, back to the paired nodes that they come from."""

from __future__ import annotations

from typing import NamedTuple

from ..._data.families import LAYOUT
from ..._data.graph import Edge, Node
from ..._view.way_back import NEXT_PASS
from .pair import Side

_MAX_VISITED = 256  # nodes for one operand, which keeps the cost linear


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
        self._operands: dict[Edge, Operand] = {}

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

    def operand(self, edge: Edge) -> Operand:
        if edge not in self._operands:
            self._operands[edge] = self._trace(edge)
        return self._operands[edge]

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
