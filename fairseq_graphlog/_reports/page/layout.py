"""Has Graphviz place the parts of the page's figures. It sees sizes, and none of the text."""

from __future__ import annotations

import json
import math
from typing import Any, Iterator, Mapping, Sequence

from ..picture import dot
from ..picture.figure import Figure
from ..picture.parts import Part
from ..table import text_width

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
