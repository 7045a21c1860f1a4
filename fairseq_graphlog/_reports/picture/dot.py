"""Draws a figure with Graphviz."""

from __future__ import annotations

import html
import shutil
import subprocess
import textwrap
from typing import Iterator

from ..._data.errors import InputError
from ..._data.graph import BoxKind, GraphData, Kind, Status, format_shape
from ..table import printable
from .figure import compose
from .parts import Part

FORMATS = ("svg", "png", "pdf", "dot")

_PREAMBLE = """digraph model {
graph [fontname=Helvetica, fontsize=11, ranksep=0.25, nodesep=0.3, pad=0.15, newrank=true];
node [fontname=Helvetica, fontsize=11, color="#5b6b7f", shape=box, height=0.3];
edge [fontname=Helvetica, fontsize=8, color="#5b6b7f", fontcolor="#5b6b7f", arrowsize=0.6];"""
_FILLS: dict[object, str] = {
    Kind.INPUT: "#fff3c4",
    Kind.OUTPUT: "#fff3c4",
    BoxKind.MODULE: "#dbe9fb",
    BoxKind.GROUP: "#e3f2e1",
    BoxKind.FUNCTION: "#e3f2e1",
    Status.FROZEN: "#d5f3f5",
    Status.NOT_RUN: "#f0f0f0",
    Status.ZERO_GRADIENT: "#ffe0a3",
    Status.NO_GRADIENT: "#ffbf80",
    Status.NAN: "#e8b3f0",
    Status.FAILED: "#ff9c9c",
}
_MAX_DETAIL = 60
_CLUSTER_FILLS = ("#f6f8fb", "#ffffff")


class GraphvizError(InputError):
    """Graphviz is missing, or could not draw this."""


def dot_source(graph: GraphData, depth: int | None = None, module: str | None = None) -> str:
    figure = compose(graph, depth, module)
    ids: dict[Part, str] = {}
    lines = [_PREAMBLE, *(line for part in figure.parts for line in _draw(part, ids, 0))]
    labelled = set()
    for (source, target), (shape, leads_back) in figure.arrows.items():
        # A tensor with several readers is labelled once.
        label = (
            format_shape(shape)
            if shape and not leads_back and (source, shape) not in labelled
            else ""
        )
        labelled.add((source, shape))
        style = ", style=dashed, constraint=false" if leads_back else ""
        lines.append(f'{ids[source]} -> {ids[target]} [label=" {label}"{style}];')
    return "\n".join([*lines, "}", ""])


def render(source: str, file_format: str) -> bytes:
    if file_format == "dot":
        return source.encode()
    program = shutil.which("dot")
    if program is None:
        raise GraphvizError(
            "Graphviz is not installed (no `dot` on the PATH): install it, or export to .dot"
        )
    resolution = ["-Gdpi=144"] if file_format == "png" else []
    command = [program, f"-T{file_format}", *resolution]
    done = subprocess.run(command, input=source.encode(), capture_output=True, check=False)
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())
        raise GraphvizError(f"Graphviz failed: {reason or f'exit status {done.returncode}'}")
    return done.stdout


def _draw(part: Part, ids: dict[Part, str], level: int) -> Iterator[str]:
    ids[part] = f"n{len(ids)}"
    title = _text(part.label) + (f" <b>× {part.copies}</b>" if part.copies > 1 else "")
    details = [textwrap.shorten(part.detail, _MAX_DETAIL, placeholder=" …")] if part.detail else []
    if part.is_open:
        is_plain = part.kind in (BoxKind.CONTAINER, BoxKind.LOOP)
        style = "rounded,filled,dashed" if is_plain else "rounded,filled"
        caption = " ".join([title, *map(_small, details)])
        yield f"subgraph cluster_{ids[part]} {{"
        yield f'label=<{caption}>; labeljust=l; style="{style}"; color="#9aa8b8";'
        yield f'fillcolor="{_CLUSTER_FILLS[level % 2]}";'
        for child in part.parts:
            yield from _draw(child, ids, level + 1)
        yield "}"
        return
    if part.status is not Status.OK:
        details.append(part.status.value)
    fill = _FILLS.get(part.status) or _FILLS.get(part.kind, "#ffffff")
    style = "rounded,filled,dashed" if part.status is Status.NOT_RUN else "rounded,filled"
    label = "<br/>".join([title, *map(_small, details)])
    yield f'{ids[part]} [label=<{label}>, style="{style}", fillcolor="{fill}"];'


def _small(text: str) -> str:
    return f'<font point-size="8" color="#44546a">{_text(text)}</font>'


def _text(text: str) -> str:
    # Graphviz expands \N and its kin even in an HTML label.
    return html.escape(printable(text)).replace("\\", "\\\\").replace("]", "&#93;") or " "
