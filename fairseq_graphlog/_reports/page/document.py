"""Puts the page together: its frame, style and script, and its views and table as JSON."""

from __future__ import annotations

import base64
import collections
import hashlib
import json
import pkgutil
import string
from typing import Hashable

from ..._data.findings import WARNING
from ..._data.graph import BoxKind, GraphData, Kind, Status, format_shape, lineage
from ..._data.messages import name_range
from ..._data.metrics import merge_into
from ..picture import looks
from ..picture.figure import Composer
from ..picture.layers import Item, find_stacks
from ..picture.parts import Parts, stem
from ..table import notes, printable
from .timeline import moment, other_findings, timeline
from .views import Json, Views, json_number, json_numbers

_FINDING_TEXTS = ("kind", "module", "message", "op", "source")
_KINDS = (BoxKind.MODULE, Kind.OP, Kind.PARAMETER, Kind.INPUT)
_SCRIPTS = ("common", "colours", "drawing", "camera", "card", "numbers", "search")
_RUN_SCRIPTS = ("plots", "heat", "timeline")


def page_text(graph: GraphData, depth: int | None, module: str) -> str:
    composer = Composer(graph)
    breakdown = composer.parts.breakdown
    rows = Rows(composer.parts, module)
    run = graph.run
    findings = [
        {
            "number": number,
            "isWarning": finding.level == WARNING,
            **{key: printable(getattr(finding, key)) for key in _FINDING_TEXTS},
            "affected": [printable(name) for name in finding.affected],
            **moment(run, finding.update),
        }
        for number, finding in enumerate([*graph.findings, *other_findings(graph)])
    ]
    data = {
        "name": printable(module or graph.modules[""].type),
        "top": printable(module),
        "title": printable(graph.title),
        "notes": [printable(note) for note in notes(graph, breakdown)],
        "gaps": [printable(gap) for gap in graph.gaps],
        "findings": sorted(findings, key=lambda each: (not each["isWarning"], each["step"] or 0)),
        "run": run and timeline(graph, run, module),
        "metrics": [
            {**vars(metric), "whole": json_number(breakdown.whole.metrics.get(name))}
            for name, metric in graph.metrics.items()
        ],
        "colours": {
            "cause": looks.CAUSE,
            **{k.value: looks.KIND_FILLS[k] for k in _KINDS},
            **{status.value: fill for status, fill in looks.STATUS_FILLS.items()},
        },
        "statuses": {status.value: text for status, text in looks.STATUS_MEANINGS.items()},
        "arrowStyles": looks.ARROW_MEANINGS,
        "rows": rows.each(),
        "foldedRows": rows.folded(),
        "byDepth": rows.by_depth(),
        **Views(composer, depth, module).data(),
    }
    scripts = (*_SCRIPTS, *(_RUN_SCRIPTS if run else ()), "page")
    script = "\n".join(_file(f"{name}.js") for name in scripts)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Users' text reaches the page only here. With no `<` in it, it can't end its element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    parts = {"style": _file("page.css"), "script": script, "digest": digest, "data": text}
    return string.Template(_file("page.html")).substitute(parts)


def _file(name: str) -> str:
    """Read one of the page's files. Windows' line ends would change the script's digest."""
    return (pkgutil.get_data(__package__, name) or b"").decode().replace("\r\n", "\n")


class Rows:
    """The modules under one module, each alone or together with those of its like layers."""

    def __init__(self, parts: Parts, top: str) -> None:
        graph = self._graph = parts.graph
        self._totals, self._marks, self._top = parts.totals, parts.marks, top
        self._names = [name for name in graph.modules if top in lineage(name)]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._children: dict[str, list[str]] = collections.defaultdict(list)
        for name in self._names[1:]:
            self._children[name.rpartition(".")[0]].append(name)
        self._items: dict[str, Item] = {}
        numbers: dict[Hashable, int] = {}  # equal for modules that are alike all the way down
        for name in reversed(self._names):
            info = graph.modules[name]
            inside = tuple(self._items[child] for child in self._children[name])
            marks = frozenset(self._marks.own[name])
            contents = info.type, info.status, info.parameters, info.tied_to, marks, inside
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
                pending.append((_join(label, name_range(keys)), names))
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
        return [self._numbers[name] for name in sorted(steps, key=starts.__getitem__)]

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
        values = {name: x for name, x in values.items() if self._graph.metrics[name].per_module}
        shapes = {each.shape for each in totals}
        shape = "various" if len(shapes) > 1 else format_shape(*shapes)
        own, within = self._marks.own[members[0]], self._marks.within[members[0]]
        return {
            "label": printable(label),
            "module": printable(members[0]),
            **({"members": sorted(self._numbers[x] for x in members)} if members[1:] else {}),
            "type": printable(info.type),
            "shape": "" if None in shapes else shape,
            "status": info.status.value if info.status is not Status.OK else "",
            **({"marks": sorted(within), "ownMarks": sorted(own)} if within else {}),
            "ties": printable(", ".join(info.tied_to)),
            "parameters": sum(each.parameters for each in totals),
            "values": json_numbers(self._graph, values),
        }


def _join(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key
