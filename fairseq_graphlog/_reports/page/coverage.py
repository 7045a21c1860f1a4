"""The numbers of a figure's parts. Each covers all that its part stands for, as a row's does."""

from __future__ import annotations

import collections
import functools
import math
import re
from typing import Iterator, NamedTuple

from ..._data.graph import BoxKind, GraphData, Kind, lineage
from ..._data.metrics import FLOPS, FORWARD_MS, Merge, merge_into
from ..picture.figure import Figure
from ..picture.parts import Part, Parts


class Covered(NamedTuple):
    """All that a part stands for: inside a stack of layers, its counterpart in each of them."""

    layers: int
    modules: list[str]
    parameters: int
    values: dict[str, float]


class Coverage:
    """Adds up the parts of one figure."""

    def __init__(self, parts: Parts, figure: Figure) -> None:
        self._graph, self._totals, self._figure = parts.graph, parts.totals, figure
        self._stands_for = collections.defaultdict(list)
        for index in figure.twins:
            drawn = index
            while drawn in figure.twins:
                drawn = figure.twins[drawn].node
            self._stands_for[drawn].append(index)

    def walk(self, parts: list[Part] | None = None, layers: int = 1) -> Iterator[Covered]:
        """Yield what each part of `figure.walk()` covers."""
        for part in self._figure.parts if parts is None else parts:
            is_stack = part.copies and part.kind not in (Kind.INPUT, Kind.OUTPUT, Kind.OP)
            count = layers * len(part.copies) if is_stack else layers
            nodes, modules = self._members(part)
            values = _values(self._graph, part, nodes, modules)
            yield Covered(count, modules, self._parameters(part, nodes, modules), values)
            if part.is_open:
                yield from self.walk(part.parts, count)

    def _members(self, part: Part) -> tuple[list[int], list[str]]:
        """Return the nodes and the modules that a part stands for."""
        nodes, copies = self._graph.nodes, part.copies or [part]
        members = {index for each in copies for index in each.nodes}
        modules = {each.module for each in copies if each.module is not None}
        pattern = _without_numbers(part.module or "")
        for index in part.nodes if self._stands_for else ():
            for other in self._stands_for.get(index, ()):
                # An op that only later layers run has some other op for its twin.
                if part.module is None:
                    members.update([other] if nodes[other].op == nodes[index].op else ())
                    continue
                around = lineage(nodes[other].module or "")
                like = [name for name in around if _without_numbers(name) == pattern]
                if like or nodes[other].module == nodes[index].module:
                    members.add(other)
                    modules.update(like)
        return sorted(members), sorted(modules)

    def _parameters(self, part: Part, nodes: list[int], modules: list[str]) -> int:
        if modules or not part.parameters:
            return sum(self._totals[name].parameters for name in modules)
        if part.kind is BoxKind.LOOP:  # the frame around a layer that is spread over several lists
            return sum(self._parameters(each, *self._members(each)) for each in part.parts)
        return sum(
            math.prod(s) for i in nodes for s in self._graph.nodes[i].shapes if s is not None
        )


@functools.lru_cache(maxsize=4096)
def _without_numbers(name: str) -> str:
    return re.sub("[0-9]+", "#", name)


def _values(graph: GraphData, part: Part, nodes: list[int], modules: list[str]) -> dict[str, float]:
    """Return the sums over these nodes, and the modules' or the nodes' other numbers."""
    known = graph.metrics
    summed = {name for name, each in known.items() if each.per_module and each.merge is Merge.SUM}
    wanted = known if part.module is None and isinstance(part.kind, Kind) else summed
    values: dict[str, float] = {}
    unknown: set[str] = set()  # if these have no number, it is not because they are zero
    for module in modules:
        merge_into(values, graph.modules[module].metrics, known)
    for node in (graph.nodes[index] for index in nodes):
        merge_into(values, {k: value for k, value in node.metrics.items() if k in wanted}, known)
        if not modules:
            unknown.update(graph.modules[node.module or ""].unmeasured)
            unknown.update((FLOPS.name, FORWARD_MS.name) if node.uncounted else ())
    if modules or part.kind not in (Kind.INPUT, Kind.OUTPUT, Kind.PARAMETER):
        values = {**dict.fromkeys(summed - unknown, 0), **values}
    unmeasured = {name for module in modules for name in graph.modules[module].unmeasured}
    return {name: value for name, value in values.items() if name not in unmeasured}
