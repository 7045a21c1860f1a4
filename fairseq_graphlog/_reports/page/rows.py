"""The modules of the page's table and of its chart."""

from __future__ import annotations

import collections
from typing import Hashable

from ..._data.graph import GraphData, Kind, Status, format_shape, lineage
from ..._data.metrics import merge_into
from ..._view.totals import Breakdown
from ..picture.layers import Item, find_stacks, stack_label, stem
from ..table import printable
from .views import Json, json_numbers


class Rows:
    """The modules under one module, each alone or together with those of its like layers."""

    def __init__(self, graph: GraphData, breakdown: Breakdown, top: str) -> None:
        self._graph, self._totals, self._top = graph, breakdown.modules, top
        self._names = [name for name in graph.modules if top in lineage(name)]
        self._children: dict[str, list[str]] = collections.defaultdict(list)
        for name in self._names[1:]:
            self._children[name.rpartition(".")[0]].append(name)
        self._items: dict[str, Item] = {}
        numbers: dict[Hashable, int] = {}  # equal for modules that are alike all the way down
        for name in reversed(self._names):
            info = graph.modules[name]
            inside = tuple(self._items[child] for child in self._children[name])
            contents = info.type, info.status, info.parameters, info.tied_to, inside
            number = numbers.setdefault(contents, len(numbers))
            self._items[name] = Item(name.rpartition(".")[2], number)

    def each(self) -> list[Json]:
        return [self._row(name, [name]) for name in self._names]

    def folded(self) -> list[Json]:
        """Return the rows with like layers together, whether they are neighbours or not."""
        rows = []
        pending = [(self._top, [self._top])]
        while pending:
            label, members = pending.pop()
            rows.append(self._row(label, members))
            items = [self._items[child] for child in self._children[members[0]]]
            order: dict[Hashable, int] = {}
            items.sort(key=lambda item: order.setdefault(item.signature, len(order)))
            for stack in reversed(list(find_stacks(items))):
                keys = [items[layer.start].name for layer in stack]
                names = [_join(member, key) for member in members for key in keys]
                pending.append((_join(label, stack_label(keys)), names))
        return rows

    def by_depth(self) -> list[int]:
        """Return the rows of the layers, and of other modules with weights, as they ran."""
        starts: dict[str, int] = {}
        for position, node in enumerate(self._graph.nodes):
            if node.kind is Kind.OP and node.module is not None:
                for module in lineage(node.module):
                    starts.setdefault(module, position)
        steps, pending = [], [self._top]
        while pending:
            name = pending.pop()
            inside = [child for child in self._children[name] if child in starts]
            if inside and (name == self._top or not self._is_layer(name)):
                pending += inside
            elif name in starts and (self._totals[name].parameters or self._totals[name].tied_to):
                steps.append(name)
        numbers = {name: number for number, name in enumerate(self._names)}
        return [numbers[name] for name in sorted(steps, key=starts.__getitem__)]

    def _is_layer(self, name: str) -> bool:
        """Tell whether a module is one of a list, and holds no longer list as a stage does."""

        def longest(module: str) -> int:
            children = self._children[module]
            lists = collections.Counter(stem(c) for c in children if self._children[c])
            return max([0, *lists.values(), *map(longest, children)])

        like = sum(stem(each) == stem(name) for each in self._children[name.rpartition(".")[0]])
        return like > 1 and longest(name) <= like

    def _row(self, label: str, members: list[str]) -> Json:
        """Return the row of one module, or of several like ones together."""
        info, totals = self._graph.modules[members[0]], [self._totals[name] for name in members]
        values: dict[str, float] = {}
        for each in totals:
            merge_into(values, each.metrics, self._graph.metrics)
        shapes = {each.shape for each in totals}
        shape = "various" if len(shapes) > 1 else format_shape(*shapes)
        return {
            "label": printable(label),
            "module": printable(members[0]),
            "count": len(members),
            "type": printable(info.type),
            "shape": "" if None in shapes else shape,
            "status": info.status.value if info.status is not Status.OK else "",
            "ties": printable(", ".join(info.tied_to)),
            "parameters": sum(each.parameters for each in totals),
            "values": json_numbers(self._graph, values),
        }


def _join(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key
