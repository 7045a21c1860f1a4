"""Writes a figure in Graphviz's language, and runs Graphviz with limits on size and time."""

from __future__ import annotations

import collections
import dataclasses
import html
import shutil
import subprocess
import textwrap
from typing import Callable, Iterator

from ..._data.findings import WARNING, Finding
from ..._data.graph import BoxKind, GraphData, Kind, Status
from ..._data.messages import InputError
from ..._data.run import Run
from ..table import printable
from . import looks
from .arrows import rows
from .figure import Composer, Figure
from .parts import Part

FORMATS = ("svg", "png", "pdf", "dot")

_PREAMBLE = """digraph model {
graph [fontname=Arial, fontsize=9, ranksep=0.12, nodesep=0.22, pad=0.15, newrank=true];
node [fontname=Arial, fontsize=11, color="#5b6b7f", shape=box, penwidth=0.8,
  width=0.3, height=0.2, margin="0.1,0.04"];
edge [fontname=Arial, fontsize=8, color="#5b6b7f", fontcolor="#5b6b7f", arrowsize=0.55];"""
_FRAME_FILLS = ("#f6f8fb", "#ffffff")
_ARROW_STYLES = {
    "": "",
    "back": ", style=dashed, dir=back",
    "mask": ', style=dotted, color="#9aa8b8", weight=0',
}
_MOST_WARNINGS = 3  # in the caption, which must leave room for the drawing
_TIMEOUT = 8  # seconds: a choice of how long a notebook may wait for its picture
LARGEST = 6000  # of `Figure.size`: minutes of layout
TOO_LARGE = (
    "this picture is too large for Graphviz to lay out in a few seconds: "
    "choose a smaller --depth or one --module, or export to .html or .dot"
)


def picture(graph: GraphData, file_format: str, depth: int | None, module: str) -> bytes:
    composer = Composer(graph)
    top = composer.parts.of_module(module)
    figure = composer.figure(top, depth)
    if file_format != "dot" and figure.size() > LARGEST:
        raise GraphvizError(TOO_LARGE)
    body = statements(
        figure, lambda part: _node(graph, part, depth is None), lambda shape: f'" {shape}"'
    )
    source = "\n".join([_PREAMBLE, *body, _caption(graph, top, figure), "}", ""])
    if file_format == "dot":
        return source.encode()
    options = ["-Gdpi=144"] if file_format == "png" else []
    return run_graphviz(source, f"-T{file_format}", *options)


def statements(
    figure: Figure, attributes: Callable[[Part], str], label: Callable[[str], str]
) -> Iterator[str]:
    """Yield the nodes, frames and edges. A part's id is its place in `figure.walk()`."""
    ids = {part: f"n{number}" for number, part in enumerate(figure.walk())}

    def draw(part: Part, level: int) -> Iterator[str]:
        if part.is_open:
            dashed = ",dashed" if part.kind in (BoxKind.CONTAINER, BoxKind.LOOP) else ""
            yield f'subgraph cluster_{ids[part]} {{ label=""; style="rounded,filled{dashed}";'
            outline = f'"{looks.CAUSE}"; penwidth=2' if part.own_marks else '"#9aa8b8"; penwidth=1'
            yield f'color={outline}; fillcolor="{_FRAME_FILLS[level % 2]}";'
        # A frame's title is a node too: arrows go around those, but through a cluster's label.
        yield f"{ids[part]} [{attributes(part)}];"
        if part.is_open:
            for child in part.parts:
                yield from draw(child, level + 1)
            yield "}"

    for part in figure.parts:
        yield from draw(part, 0)
    for start, end, style in _title_guides(figure):
        yield f"{ids[start]} -> {ids[end]} [style=invis, {style}];"
    labels = looks.shape_labels(figure)
    for number, (ends, arrow) in enumerate(figure.arrows.items()):
        text = f", label={label(labels[ends])}" if ends in labels else ""
        # Graphviz finds a short route only for an edge that leads down, so a back edge is turned.
        tail, head = ends[::-1] if arrow.leads_back else ends
        yield f"{ids[tail]} -> {ids[head]} [id=e{number}{text}{_ARROW_STYLES[arrow.style]}];"


def _title_guides(figure: Figure) -> Iterator[tuple[Part, Part, str]]:
    """Yield invisible edges that hold each frame's title at its top left, below its inputs."""
    row = collections.defaultdict(lambda: len(figure.arrows), rows(figure.arrows))
    connected = {part for ends in figure.arrows for part in ends}
    for frame in (part for part in figure.walk() if part.is_open):
        top_row = min(row[part] for part in frame.walk())
        heads = {part for part in frame.walk() if row[part] == top_row}
        is_above = len(heads) > 2  # the row is wide enough without it
        for child in frame.parts:
            if not heads.isdisjoint(child.walk()):
                yield frame, child, f"minlen={int(child.is_open or is_above)}"
            elif connected.isdisjoint(child.walk()):
                yield frame, child, "minlen=1"
        for (start, end), arrow in figure.arrows.items():
            if end in heads and (is_above or end not in frame.parts) and not arrow.leads_back:
                yield start, frame, "weight=0"
    inputs = [part for part in figure.parts if part.kind is Kind.INPUT and not part.nodes]
    inside = [part for part in figure.parts if part.nodes]
    for stub in inputs if len(inside) == 1 and inside[0].is_open else ():
        yield stub, inside[0], "weight=0"


def _node(graph: GraphData, part: Part, is_brief: bool) -> str:
    """Return a part's attributes. A brief one leaves out an op's arguments."""
    title = _text(looks.clipped(part.label))
    title += f" <b>× {len(part.copies)}</b>" if part.copies else ""
    if is_brief and part.kind is Kind.OP and not part.causes:
        title, part = _text(part.label.rstrip("_")), dataclasses.replace(part, detail="")
    elif is_brief and part.label.isdecimal() and part.detail and not part.is_open:
        title = _text(looks.clipped(f"{part.label}: {part.detail}"))
        part = dataclasses.replace(part, detail="")
    details = looks.details(graph, part)
    is_cause = bool(part.causes) and not part.is_open
    ink = "#ffffff" if is_cause else "#44546a"
    small = [f'<font point-size="8" color="{ink}">{_text(line)}</font>' for line in details]
    if part.is_open:
        lines = "".join(f'{line}<br align="left"/>' for line in [title, *small])
        return f"shape=plain, label=<{lines}>"
    style = "filled" if part.kind is Kind.PARAMETER else "rounded,filled"
    if part.status is Status.NOT_RUN:
        style += ",dashed"
    label = "<br/>".join([title, *small])
    outline = f', fontcolor="{ink}", color="{looks.CAUSE}", penwidth=3' if is_cause else ""
    if part.marks and not is_cause:
        outline = f', color="{looks.CAUSE}", penwidth=2'
    return f'label=<{label}>, style="{style}", fillcolor="{looks.fill(part)}"{outline}'


def _caption(graph: GraphData, top: Part, figure: Figure) -> str:
    found = [
        finding
        for number, finding in enumerate(graph.findings)
        if finding.level == WARNING and (number in top.causes + top.marks or top.is_root)
    ]
    found.sort(key=lambda finding: finding.update or 0)
    warnings = [_dated(graph, finding) for finding in found[:_MOST_WARNINGS]]
    if rest := found[_MOST_WARNINGS:]:
        labels = f": {'; '.join(map(graph.run.label, rest))}" if graph.run else ""
        warnings.append(f"and {len(rest)} more warnings{labels}")
    remarks = [*graph.gaps, figure.note]
    if warnings and graph.run and graph.update is not None:
        remarks.insert(0, f"The picture is of {graph.run.name_of(graph.update)}.")
    if graph.cut_short_at is not None:
        remarks.append(f"The graph is cut short after {graph.cut_short_at:,} ops.")
    texts = [(looks.CAUSE, each) for each in warnings] + [("#44546a", each) for each in remarks]
    lines = [
        f'<font color="{ink}">{_text(line)}</font><br align="left"/>'
        for ink, text in texts
        for line in textwrap.wrap(printable(text), 90, max_lines=4)
    ]
    return f"label=<{''.join(lines)}>; labeljust=l;" if lines else ""


def _dated(graph: GraphData, finding: Finding) -> str:
    """Return a finding's message, after its update if it has one."""
    if finding.update is None:
        return finding.message
    return f"At {(graph.run or Run()).name_of(finding.update)}: {finding.message}"


def _text(text: str) -> str:
    # Graphviz expands \N and similar escapes even in an HTML label.
    return html.escape(printable(text)).replace("\\", "\\\\").replace("]", "&#93;") or " "


class GraphvizError(InputError):
    """Graphviz is missing, or could not draw this."""


def find_graphviz() -> str | None:
    return shutil.which("dot")


def run_graphviz(source: str, *options: str) -> bytes:
    if (dot := find_graphviz()) is None:
        raise GraphvizError(
            "Graphviz is not installed (no `dot` on the PATH): install it, or export to .dot"
        )
    try:
        done = subprocess.run(
            [dot, *options], input=source.encode(), capture_output=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise GraphvizError(TOO_LARGE) from None
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())[:300]
        raise GraphvizError(f"Graphviz failed: {reason or f'exit status {done.returncode}'}")
    return done.stdout
