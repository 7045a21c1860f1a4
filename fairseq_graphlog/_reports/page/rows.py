"""The modules of the page's table and of its chart."""

from __future__ import annotations

import collections
from typing import Any, Hashable

from ..._data.graph import GraphData, Kind, Status, format_shape, lineage
from ..._data.metrics import merge_into
from ..._view.totals import Breakdown
from ..picture.parts import stem
from ..picture.stacking import is_series, numbering
from ..table import printable
from .views import plain


class Rows:
    """The modules under one, each alone or together with those of its like layers."""

    def __init__(self, graph: GraphData, breakdown: Breakdown, top: str) -> None:
        self._graph, self._totals, self._top = graph, breakdown.modules, top
        self._names = [name for name in graph.modules if top in lineage(name)]
        self._children: dict[str, list[str]] = collections.defaultdict(list)
        for name in self._names[1:]:
            self._children[name.rpartition(".")[0]].append(name)
        self._forms: dict[str, int] = {}  # equal for modules that are alike all the way down
        known: dict[Hashable, int] = {}
        for name in reversed(self._names):
            info = graph.modules[name]
            inside = tuple((c.rpartition(".")[2], self._forms[c]) for c in self._children[name])
            form = info.type, info.status, info.parameters, info.tied_to, inside
            self._forms[name] = known.setdefault(form, len(known))

    def each(self) -> list[list[Any]]:
        return [self._row(name, [name]) for name in self._names]

    def folded(self) -> list[list[Any]]:
        rows = []
        pending = [(self._top, [self._top])]
        while pending:
            label, members = pending.pop()
            rows.append(self._row(label, members))
            groups: dict[Hashable, list[str]] = collections.defaultdict(list)
            for child in self._children[members[0]]:
                key = child.rpartition(".")[2]
                groups[stem(key), stem(key) == key, self._forms[child]].append(key)
            series = [
                keys
                for group in groups.values()
                for keys in ([group] if is_series(group) else [[key] for key in group])
            ]
            for keys in reversed(series):
                names = [_join(member, key) for member in members for key in keys]
                pending.append((_join(label, numbering(keys) if keys[1:] else keys[0]), names))
        return rows

    def by_depth(self) -> list[int]:
        """Return the rows of the layers, and of the weighted modules between, as they ran."""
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
        """A layer is one of a list, and holds no longer list: a stage of many blocks is none."""

        def longest(module: str) -> int:
            children = self._children[module]
            lists = collections.Counter(stem(c) for c in children if self._children[c])
            return max([0, *lists.values(), *map(longest, children)])

        like = sum(stem(each) == stem(name) for each in self._children[name.rpartition(".")[0]])
        return like > 1 and longest(name) <= like

    def _row(self, label: str, members: list[str]) -> list[Any]:
        """Return a row in the order that `rowsOf` in common.js unpacks."""
        info, totals = self._graph.modules[members[0]], [self._totals[name] for name in members]
        values: dict[str, float] = {}
        for each in totals:
            merge_into(values, each.metrics, self._graph.metrics)
        shapes = {each.shape for each in totals}
        return [
            printable(label),
            printable(members[0]) if label != members[0] else None,
            len(members),
            printable(info.type),
            "" if None in shapes else format_shape(*shapes) if len(shapes) == 1 else "various",
            info.status.value if info.status is not Status.OK else "",
            printable(", ".join(info.tied_to)),
            sum(each.parameters for each in totals),
            [plain(values.get(name)) for name in self._graph.metrics],
        ]


def _join(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key
