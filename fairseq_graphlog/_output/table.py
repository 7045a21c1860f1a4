"""The summary: one row for each module, as plain text and as Markdown."""

from __future__ import annotations

import re
import unicodedata

from .._analysis.totals import Breakdown, Totals, add_up
from .._graph import GraphData, Shape, Status, format_shape

_HEADER = ["Module", "Class", "Output shape", "Parameters", "FLOPs", "Time", "Status"]
_NUMERIC = range(3, 6)
# An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>&|#!~]|_(?:(?<![^\W_]_)|(?![^\W_]))")


def text_table(graph: GraphData, depth: int | None = None) -> str:
    breakdown = add_up(graph)
    rows = [_HEADER, *([printable(cell) for cell in row] for row in _rows(graph, breakdown, depth))]
    widths = [max(_width(row[column]) for row in rows) for column in range(len(_HEADER))]
    lines = ["  ".join(_padded(row, widths)).rstrip() for row in rows]
    rule = "-" * (sum(widths) + 2 * (len(widths) - 1))
    notes = map(printable, _notes(graph, breakdown))
    return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1], "", *notes])


def markdown_table(graph: GraphData) -> str:
    breakdown = add_up(graph)
    alignment = ["--:" if column in _NUMERIC else ":--" for column in range(len(_HEADER))]
    rows = [[*map(_escaped, row[:2]), *row[2:]] for row in _rows(graph, breakdown, None)]
    table = "\n".join(f"|{'|'.join(row)}|" for row in (_HEADER, alignment, *rows))
    return "\n\n".join([*map(_escaped, _notes(graph, breakdown)), table])


def printable(text: str) -> str:
    """Spell out line breaks and control codes, which would break a row or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _rows(graph: GraphData, breakdown: Breakdown, depth: int | None) -> list[list[str]]:
    def row(name: str, kind: str, shape: Shape, totals: Totals, status: Status) -> list[str]:
        share = totals.nanoseconds / (breakdown.whole.nanoseconds or 1)
        return [
            name,
            kind,
            "" if shape is None else format_shape(shape),
            f"{totals.parameters:,}",
            f"{totals.flops:,}",
            f"{share:.1%}",
            "" if status is Status.OK else status.value,
        ]

    rows = []
    for name, info in graph.modules.items():
        if depth is None or not name or name.count(".") < depth:
            totals = breakdown.modules[name]
            shape = totals.last_shape if info.output_shape is None else info.output_shape
            rows.append(row(name or "(model)", info.type, shape, totals, info.status))
    if breakdown.outside.nanoseconds:
        rows.append(row("(outside the model)", "", None, breakdown.outside, Status.OK))
    return [*rows, row("Total", "", None, breakdown.whole, Status.OK)]


def _notes(graph: GraphData, breakdown: Breakdown) -> list[str]:
    whole = breakdown.whole
    notes = [
        f"{whole.parameters:,} parameters, {whole.trainable:,} of them trainable. "
        f"{whole.flops:,} FLOPs in the forward pass."
    ]
    if breakdown.uncounted:
        listed = ", ".join(f"{op} x{count}" for op, count in breakdown.uncounted.most_common())
        notes.append(f"FLOPs not counted for: {listed}.")
    if breakdown.inferred:
        notes.append(f"Tensors whose origin is inferred: {breakdown.inferred}.")
    if breakdown.unknown:
        notes.append(f"Tensors of unknown origin, drawn as constants: {breakdown.unknown}.")
    if graph.cut_short_at is not None:
        notes.append(f"The graph is cut short: recording stopped after {graph.cut_short_at:,} ops.")
    return notes + [f"Finding ({each.kind}): {each.message}" for each in graph.findings]


def _padded(row: list[str], widths: list[int]) -> list[str]:
    gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths)]
    cells = enumerate(zip(row, gaps))
    return [gap + cell if column in _NUMERIC else cell + gap for column, (cell, gap) in cells]


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(each) in "WF" for each in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text))
