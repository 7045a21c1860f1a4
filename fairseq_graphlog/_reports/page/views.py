"""The page's drawings: an overview to begin with, and one view for each box.

Graphviz places their parts. It sees sizes, and none of the text.
"""

from __future__ import annotations

import collections
import json
import math
from typing import Any, Dict, Iterable, Iterator, Mapping, Sequence

from ..._data.graph import Box, GraphData, Kind, Status, format_shape, lineage
from ..._data.messages import name_range
from ..picture import dot, looks
from ..picture.figure import Composer, Figure, Opener
from ..picture.parts import Part
from ..table import printable, text_width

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

    def __init__(self, composer: Composer, depth: int | None, module: str) -> None:
        parts = self._parts = composer.parts
        graph = self._graph = parts.graph
        self._looks, self._cards, self._arrows, self._sources = Pool(), Pool(), Pool(), Pool()
        self._undrawn = Pool()
        self._calls = collections.Counter(box.module for box in graph.root.walk())
        owners = (node.module or "" for node in graph.nodes if node.kind is Kind.OP)
        self._op_counts = collections.Counter(name for each in owners for name in lineage(each))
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
            if parent >= 0:
                figures = [composer.compose(Opener(parts, box, 0, for_page=True))]
            elif depth is None:
                figures = composer.overviews(box)
            else:
                figures = [composer.figure(box, depth, for_page=True)]
            drawn = {index for part in figures[0].parts for index in part.nodes}
            self._views.append(
                {
                    "label": printable(box.label),
                    "module": printable(box.module or ""),
                    "parent": parent,  # -1 for the first view
                    "figures": list(map(self._figure, figures)),  # by rising detail
                    "undrawn": self._undrawn.add(self._ops(set(box.nodes) - drawn)),
                }
            )

    def data(self) -> Json:
        layouts = lay_out(self._sizes)
        trouble = "Graphviz could not lay this box out in time."
        if not dot.find_graphviz():
            trouble = "Graphviz was not installed where this page was written."
        return {
            "views": self._views,
            "looks": self._looks.values,
            "undrawn": self._undrawn.values,
            "cards": self._cards.values,
            "arrows": self._arrows.values,
            "layouts": [layouts.get(source) for source in self._sources.values],
            "trouble": f"There is no drawing: {trouble} The parts are listed instead.",
        }

    def _figure(self, figure: Figure) -> Json:
        lines = {part: self._lines(part) for part in figure.walk()}
        source = source_of(figure, lines)
        self._sizes[source] = figure.size()
        labels = looks.shape_labels(figure)
        arrows = [{"style": x.style, "shape": labels.get(k, "")} for k, x in figure.arrows.items()]
        own = set(figure.parts)
        return {
            "layout": self._sources.add(source),
            "arrows": self._arrows.add(arrows),
            "note": figure.note,
            "parts": [self._part(each, lines[each], each in own) for each in lines],
        }

    def _ops(self, indices: Iterable[int]) -> list[str]:
        nodes = (self._graph.nodes[index] for index in indices)
        return sorted({printable(x.op) for x in nodes if x.kind is Kind.OP and not x.is_back_edge})

    def _lines(self, part: Part) -> tuple[str, ...]:
        count = f" × {len(part.copies)}" if part.copies else ""
        title = looks.clipped(part.label) + count if part.label else count.lstrip()
        return (title, *looks.details(self._graph, part))

    def _part(self, part: Part, lines: tuple[str, ...], is_own: bool) -> Json:
        # A stack leads to the view that has all its layers.
        inner = (self._view_around if part.copies else self._view_of).get(part.box, -1)
        held = part.nodes if inner < 0 else []  # no other view has them
        look = {
            "lines": lines,
            "kind": part.kind.value,
            "status": part.status.value if part.status is not Status.OK else "",
            "fill": looks.fill(part),
            "ops": self._ops(held),
        }
        data = {
            "look": self._looks.add(look),
            "card": self._cards.add(self._card(part)),
            "inner": inner,  # the view that a click opens
            "isOwn": is_own and bool(part.nodes),  # it lies directly in the view's box
            "module": printable(part.module or ""),
            "values": json_numbers(self._graph, part.metrics),
        }
        if part.causes:
            data["causes"] = part.causes
        if looks.shown_marks(part):
            data["marks"] = part.marks
        if weights := [printable(x) for i in held if (x := self._graph.nodes[i].parameter)]:
            data["weights"] = weights
        if len(part.modules) > 1:
            data["heading"] = printable(f"{name_range(part.modules)} × {len(part.modules)}")
        return data

    def _card(self, part: Part) -> list[tuple[str, str]]:
        """Return the facts that show beside the drawing, each with its heading."""
        facts = self._tensor_facts(part) if part.tensors else self._facts(part)
        return [(printable(name), printable(text)) for name, text in facts if text]

    def _tensor_facts(self, stub: Part) -> list[tuple[str, str]]:
        nodes = [self._graph.nodes[index] for index, _ in stub.tensors]
        dtypes = [
            dtype for i, n in stub.tensors for dtype in self._graph.nodes[i].dtypes[n : n + 1]
        ]
        ops = [node for node in nodes if node.kind is Kind.OP]
        is_input = stub.kind is Kind.INPUT
        facts = {
            "Role": ["enters this view" if is_input else f"leaves this view {stub.detail}".strip()],
            "Shape": list(map(format_shape, stub.tensors.values())),
            "Type": dtypes,
            "Made by": [f"{op.op} in {op.module}" if op.module else op.op for op in ops],
            "Source": [op.source for op in ops],
            "Device": [node.device for node in nodes],
        }
        return [(name, _listed(texts)) for name, texts in facts.items()]

    def _facts(self, part: Part) -> list[tuple[str, str]]:
        nodes = [self._graph.nodes[index] for index in part.nodes]
        ops = [node for node in nodes if node.kind is not Kind.PARAMETER]
        if part.module is None:
            facts = [("Arguments", part.detail)]
        else:
            facts = [("Class", self._graph.modules[part.module].type)]
        if part.module is not None and (shape := self._parts.output_shape(part)):
            facts.append(("Output", format_shape(shape)))
        elif len(ops) == 1:
            outputs = zip(map(format_shape, ops[0].shapes), ops[0].dtypes)
            facts.append(("Output", ", ".join(map(" ".join, outputs))))
        if not part.is_worth_opening:
            weights = [node for node in nodes if node.kind is Kind.PARAMETER]
            facts += [(weight.name, format_shape(s)) for weight in weights for s in weight.shapes]
            facts += [("Source", node.source) for node in ops if node.kind is Kind.OP][-1:]
            facts += [("Device", node.device) for node in nodes[-1:]]
        return [
            *facts,
            ("Tied to", ", ".join(part.tied_to)),
            ("Covers", "; ".join(self._scope(part))),
            ("Parameters", f"{part.parameters:,}" if part.parameters else ""),
        ]

    def _scope(self, part: Part) -> list[str]:
        """Say what a part's numbers cover, where that is not one module or op as it ran once."""
        nodes = self._graph.nodes
        ops = [nodes[index] for index in part.nodes if nodes[index].kind is Kind.OP]
        scope = [f"all {part.layers} layers"] if part.layers > 1 else []
        if part.module:
            own = sum(part.module in lineage(node.module or "") for node in ops)
            if (calls := self._calls[part.module]) > 1:
                scope.append(f"one of its {calls} calls, unlike the table")
            elif own < self._op_counts[part.module]:
                scope.append("only those of its ops that are drawn inside, unlike the table")
            if own < len(ops):
                scope.append("also other modules' ops that are drawn inside, unlike the table")
        if min((node.repeats for node in ops), default=1) > 1:
            scope.append("all passes of the loop")
        return scope


def _listed(texts: list[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    return ", ".join(distinct if len(distinct) <= 3 else [distinct[0], "…", distinct[-1]])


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


# In pixels, which Graphviz takes for points. drawing.js and page.css draw text at these sizes.
_TITLE, _SMALL = (7.2, 17), (5.7, 13)  # a letter's width, and a line's height
_EXTRA_WIDTH = 0.3  # of a capital, an m or a w, as a share of a letter's width
_PREAMBLE = """digraph { graph [ranksep=0.2, nodesep=0.3, newrank=true];
node [shape=box, fixedsize=true, label=""]; edge [fontsize=11, arrowsize=0.7];"""
_BATCH = 2000  # of `Figure.size`, so that one slow figure costs few others their layout


def source_of(figure: Figure, lines: Mapping[Part, Sequence[str]]) -> str:
    """Return a figure's source without its text, so that like layers are laid out once."""

    def attributes(part: Part) -> str:
        title, *details = lines[part]
        widest = max([_letters(title) * _TITLE[0], *(_letters(x) * _SMALL[0] for x in details)])
        width = 16 * math.ceil((widest + (10 if part.is_open else 18)) / 16)
        height = _TITLE[1] + _SMALL[1] * len(details) + 10
        return f"width={width / 72:.3f}, height={height / 72:.3f}"

    body = dot.statements(figure, attributes, lambda shape: f'"{"0" * len(shape)}"')
    return "\n".join([_PREAMBLE, *body, "}"])


def lay_out(sizes: dict[str, int]) -> dict[str, Any]:
    """Return the geometry of each source that Graphviz could lay out in time."""
    layouts = {}
    for batch in _batches(sizes):
        try:
            text = dot.run_graphviz("\n".join(batch), "-Tjson0").decode()
        except dot.GraphvizError:
            continue  # the page lists these boxes' parts instead
        for source in batch:
            drawn, end = json.JSONDecoder().raw_decode(text := text.lstrip())
            layouts[source], text = _geometry(drawn), text[end:]
    return layouts


def _batches(sizes: dict[str, int]) -> Iterator[list[str]]:
    batch: list[str] = []
    total = 0
    for source, size in sorted(sizes.items(), key=lambda item: item[1]):
        if batch and total + size > _BATCH:
            yield batch
            batch, total = [], 0
        if size <= dot.LARGEST:
            batch.append(source)
            total += size
    if batch:
        yield batch


def _geometry(drawn: dict[str, Any]) -> dict[str, Any]:
    """Return the boxes, frames and arrows of a layout in SVG's coordinates, where y points down."""
    _, _, width, height = map(float, drawn["bb"].split(","))

    def point(text: str) -> list[int]:
        x, y = text.split(",")[-2:]
        return [round(float(x)), round(height - float(y))]

    boxes, frames, arrows = {}, {}, {}
    for each in drawn.get("objects", ()):
        number = int(each["name"].rpartition("n")[2])
        if "bb" in each:
            left, bottom, right, top = (round(float(n)) for n in each["bb"].split(","))
            frames[number] = [left, round(height - top), right - left, top - bottom]
        else:
            x, y = point(each["pos"])
            wide, high = (round(float(each[side]) * 72) for side in ("width", "height"))
            boxes[number] = [x - wide // 2, y - high // 2, wide, high]
    for edge in drawn.get("edges", ()):
        if edge.get("id") and "pos" in edge:
            tip, *curve = map(point, edge["pos"].split(";")[0].split())
            if edge.get("dir") == "back":
                curve.reverse()
            path = [n for spot in (*curve, tip) for n in spot]
            label_at = point(edge["lp"]) if "lp" in edge else None
            arrows[int(edge["id"][1:])] = {"path": path, "labelAt": label_at}
    size = [round(width), round(height)]
    return {"size": size, "boxes": boxes, "frames": frames, "arrows": arrows}


def _letters(text: str) -> float:
    """Return a line's width, in letters of the usual size."""
    return text_width(text) + _EXTRA_WIDTH * sum(each.isupper() or each in "mw" for each in text)
