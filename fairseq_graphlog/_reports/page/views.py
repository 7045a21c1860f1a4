"""The page's drawings: an overview to begin with, and one view for each box."""

from __future__ import annotations

import functools
import math
from typing import Any, Dict, Mapping

from ..._data.graph import Box, GraphData, Kind, Status, format_shape
from ..._data.metrics import Merge, merge_into
from ..picture import graphviz, looks
from ..picture.figure import Composer, Figure
from ..picture.opening import Opener
from ..picture.parts import Part
from ..table import printable
from . import layout

Json = Dict[str, Any]


class Pool:
    """Numbers the distinct values that it is given. Like layers share most of theirs."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._numbers: dict[str, int] = {}

    def add(self, value: Any) -> int:
        number = self._numbers.setdefault(repr(value), len(self.values))
        if number == len(self.values):
            self.values.append(value)
        return number


class Views:
    """Makes the data that the page's script draws from."""

    def __init__(self, graph: GraphData, depth: int | None, module: str) -> None:
        self._graph = graph
        composer = Composer(graph)
        parts = self._parts = composer.parts
        self._looks, self._cards, self._arrows, self._sources = Pool(), Pool(), Pool(), Pool()
        self._lines = functools.lru_cache(maxsize=None)(self._lines_of)
        self._sizes: dict[str, int] = {}
        boxes = [(parts.of_module(module), -1)]  # each with its parent's number
        self._view_around: dict[Box | None, int] = {}
        for number, (box, _) in enumerate(boxes):
            inside = [part for part in parts.grouped(box) if part.box]
            self._view_around.update((part.box, number) for part in inside)
            boxes += [(part, number) for part in inside if part.is_worth_opening]
        self._view_of = {box.box: number for number, (box, _) in enumerate(boxes)}
        self._views = []
        for box, parent in boxes:
            if parent < 0:
                figure = composer.figure(box, depth, for_page=True)
            else:
                figure = composer.compose(Opener(parts, box, 0, for_page=True))
            self._views.append(self._view(box, parent, figure))

    def data(self) -> Json:
        layouts = layout.lay_out(self._sizes)
        trouble = "Graphviz could not lay this box out in time."
        if not graphviz.program():
            trouble = "Graphviz was not installed where this page was written."
        return {
            "views": self._views,
            "looks": self._looks.values,
            "cards": self._cards.values,
            "arrows": self._arrows.values,
            "layouts": [layouts.get(source) for source in self._sources.values],
            "trouble": f"There is no drawing: {trouble} The parts are listed instead.",
        }

    def _view(self, box: Part, parent: int, figure: Figure) -> Json:
        source = layout.source_of(figure, self._lines)
        self._sizes[source] = figure.size()
        labels = looks.shape_labels(figure)
        arrows = [{"style": x.style, "shape": labels.get(k, "")} for k, x in figure.arrows.items()]
        own = set(figure.parts)
        return {
            "label": printable(box.label),
            "parent": parent,  # -1 for the first view
            "layout": self._sources.add(source),
            "arrows": self._arrows.add(arrows),
            "note": figure.note,
            "parts": [self._part_data(part, part in own) for part in figure.walk()],
        }

    def _lines_of(self, part: Part) -> tuple[str, ...]:
        count = f" × {len(part.copies)}" if part.copies else ""
        title = looks.clipped(part.label) + count if part.label else count.lstrip()
        return (title, *looks.details(self._graph, part))

    def _part_data(self, part: Part, is_own: bool) -> Json:
        look = {
            "lines": self._lines(part),
            "kind": part.kind.value if part.nodes else "stub",
            "status": part.status.value if part.status is not Status.OK else "",
            "fill": looks.fill(part),
        }
        # An open stack leads to the view that has all its layers.
        views = self._view_around if part.copies and part.is_open else self._view_of
        return {
            "look": self._looks.add(look),
            "card": self._cards.add(self._card(part)),
            "inner": views.get(part.box, -1),  # the view that a click opens
            "isOwn": is_own and bool(part.nodes),  # it lies directly in the view's box
            "module": printable(part.module or ""),
            "causes": part.causes,
            "values": json_numbers(self._graph, self._metrics(part)),
        }

    def _card(self, part: Part) -> list[tuple[str, str]]:
        """Return the facts that show when the pointer is on a part, each with its heading."""
        nodes = [self._graph.nodes[index] for index in part.nodes]
        heading = "Class" if part.module else "Arguments" if nodes else "Comes"
        facts = [(heading, part.detail)]
        ops = [node for node in nodes if node.kind is not Kind.PARAMETER]
        if part.module is not None and (shape := self._parts.totals[part.module].shape):
            facts.append(("Output", format_shape(shape)))
        elif len(ops) == 1:
            outputs = zip(map(format_shape, ops[0].shapes), ops[0].dtypes)
            facts.append(("Output", ", ".join(map(" ".join, outputs))))
        if not part.is_worth_opening:
            weights = [node for node in nodes if node.kind is Kind.PARAMETER]
            facts += [(weight.name, format_shape(s)) for weight in weights for s in weight.shapes]
            facts += [("Source", node.source) for node in ops if node.kind is Kind.OP][-1:]
            facts += [("Device", node.device) for node in nodes[-1:]]
        facts.append(("Parameters", f"{part.parameters:,}" if part.parameters else ""))
        facts.append(("Tied to", ", ".join(part.tied_to)))
        return [(printable(name), printable(text)) for name, text in facts if text]

    def _metrics(self, part: Part) -> dict[str, float]:
        """Return a part's numbers: sums over this call's ops, and the module's or op's others."""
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
        return values


def json_numbers(graph: GraphData, values: Mapping[str, float]) -> list[float | str | None]:
    """Return a value for each of the graph's metrics, but for the unmeasured ones at the end."""
    row = [json_number(values.get(name)) for name in graph.metrics]
    while row and row[-1] is None:
        row.pop()
    return row


def json_number(value: float | None) -> float | str | None:
    """Return a number as JSON can hold it, and as JavaScript's `Number` reads it."""
    if value is None or isinstance(value, int):
        return value
    if math.isfinite(value):
        return float(f"{value:.4g}")
    return "NaN" if math.isnan(value) else "Infinity"
