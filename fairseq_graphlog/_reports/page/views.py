"""The page's drawings: one for each box, and an overview to begin with."""

from __future__ import annotations

import functools
import math
from typing import Any, Hashable

from ..._data.graph import BoxKind, GraphData, Kind, Status, format_shape
from ..._data.metrics import Merge, merge_into
from ..picture import graphviz, looks
from ..picture.figure import Composer, Figure
from ..picture.opening import OneLevel
from ..picture.parts import Part
from ..table import printable
from . import layout


class Pool:
    """Numbers the distinct values that it is given. Like layers share most of theirs."""

    def __init__(self) -> None:
        self.numbers: dict[Hashable, int] = {}

    def add(self, value: Hashable) -> int:
        return self.numbers.setdefault(value, len(self.numbers))


class Views:
    """Makes the data that the page's script draws from."""

    def __init__(self, graph: GraphData, depth: int | None, module: str) -> None:
        self._graph = graph
        composer = Composer(graph)
        self._tree = composer.tree
        self._looks, self._cards, self._arrows, self._sources = Pool(), Pool(), Pool(), Pool()
        self._lines = functools.lru_cache(maxsize=None)(self._lines_of)
        self._sizes: dict[str, int] = {}
        self._boxes = [(self._tree.box_of(module), -1)]  # each with its parent's number
        for number, (box, _) in enumerate(self._boxes):
            self._boxes += [(p, number) for p in box.parts if self._tree.is_worth_opening(p)]
        self._numbers = {box.name: number for number, (box, _) in enumerate(self._boxes)}
        self._views = []
        for box, parent in self._boxes:
            if parent < 0:
                figure = composer.figure(box, depth, whole_top=True)
            else:
                figure = composer.compose(OneLevel(self._tree, box))
            self._views.append(self._view(box, parent, figure))

    def data(self) -> dict[str, Any]:
        trouble = "Graphviz could not lay this box out in time."
        try:
            layouts = layout.lay_out(self._sizes)
        except graphviz.MissingError:
            layouts, trouble = {}, "Graphviz was not installed where this page was written."
        return {
            "views": self._views,
            "looks": list(self._looks.numbers),
            "cards": list(self._cards.numbers),
            "arrows": list(self._arrows.numbers),
            "layouts": [layouts.get(source) for source in self._sizes],
            "trouble": f"There is no drawing: {trouble} The parts are listed instead.",
        }

    def _view(self, box: Part, parent: int, figure: Figure) -> dict[str, Any]:
        source = layout.source_of(figure, self._lines)
        self._sizes[source] = graphviz.size(figure)
        labels = looks.shape_labels(figure)
        arrows = tuple(
            ("back" if arrow.leads_back else "mask" if arrow.is_mask else "", labels.get(ends, ""))
            for ends, arrow in figure.arrows.items()
        )
        own = set(figure.parts)
        return {
            "label": printable(box.label),
            "parent": parent,
            "layout": self._sources.add(source),
            "arrows": self._arrows.add(arrows),
            "note": figure.note,
            "parts": [self._item(part, part in own) for part in figure.walk()],
        }

    def _lines_of(self, part: Part) -> tuple[str, ...]:
        title = " ".join(filter(None, [looks.title(part), looks.count(part)]))
        return (title, *looks.details(self._graph, part))

    def _item(self, part: Part, is_own: bool) -> list[Any]:
        """Return a row in the order that `partsOf` in common.js unpacks."""
        status = part.status.value if part.status is not Status.OK else ""
        kind = part.kind.value if part.nodes else "stub"
        look = self._lines(part), kind, status, looks.fill(part)
        is_in_list = part.copies and part.name.rpartition("/")[0] in self._numbers
        scope = part.name.rpartition("/")[0] if is_in_list and part.is_open else part.name
        inner = self._numbers.get(scope, -1) if isinstance(part.kind, BoxKind) and part.name else -1
        return [
            self._looks.add(look),
            self._cards.add(self._card(part)),
            inner,
            int(is_own and bool(part.nodes)),
            printable(part.module or ""),
            part.causes,
            self._metrics(part),
        ]

    def _card(self, part: Part) -> tuple[tuple[str, str], ...]:
        nodes = [self._graph.nodes[index] for index in part.nodes]
        heading = "Class" if part.module else "Arguments" if nodes else "Comes"
        facts = [(heading, part.detail)]
        ops = [node for node in nodes if node.kind is not Kind.PARAMETER]
        if part.module is not None and (shape := self._tree.totals[part.module].shape):
            facts.append(("Output", format_shape(shape)))
        elif len(ops) == 1:
            outputs = zip(map(format_shape, ops[0].shapes), ops[0].dtypes)
            facts.append(("Output", ", ".join(map(" ".join, outputs))))
        if not self._tree.is_worth_opening(part):
            weights = [node for node in nodes if node.kind is Kind.PARAMETER]
            facts += [
                (w.name.rpartition("/")[2], format_shape(s)) for w in weights for s in w.shapes
            ]
            facts += [("Source", node.source) for node in ops if node.kind is Kind.OP][-1:]
            facts += [("Device", node.device) for node in nodes[-1:]]
        facts.append(("Parameters", f"{part.parameters:,}" if part.parameters else ""))
        facts.append(("Tied to", ", ".join(part.tied_to)))
        return tuple((printable(name), printable(text)) for name, text in facts if text)

    def _metrics(self, part: Part) -> list[float | str | None]:
        """Sums are of this call's ops. Other numbers are the module's own, or the op's."""
        known = self._graph.metrics
        summed = {name for name, m in known.items() if m.per_module and m.merge is Merge.SUM}
        values: dict[str, float] = {}
        for each in part.copies or [part]:
            if each.module is not None:
                merge_into(values, self._graph.modules[each.module].metrics, known)
            wanted = known if each.module is None and isinstance(each.kind, Kind) else summed
            for index in each.nodes:
                found = self._graph.nodes[index].metrics
                merge_into(values, {name: found[name] for name in found if name in wanted}, known)
        row = [plain(values.get(name)) for name in known]
        while row and row[-1] is None:
            row.pop()
        return row


def plain(value: float | None) -> float | str | None:
    """Return a number as JSON can hold it, and as JavaScript's `Number` reads it."""
    if value is None or isinstance(value, int):
        return value
    if math.isfinite(value):
        return float(f"{value:.4g}")
    return "NaN" if math.isnan(value) else "Infinity"
