"""The summary: one row for each module, then the notes and the findings."""

from __future__ import annotations

import collections
import unicodedata
from typing import Callable, Mapping, NamedTuple, Sequence

from .._data.graph import GraphData, Kind, Status, format_shape, lineage, unread_inputs
from .._data.messages import listed
from .._data.metrics import DIFFERENCE, FLOPS, FORWARD_MS, UPDATE_RATIO, format_value
from .._view.totals import Breakdown, Totals, add_up
from .modules import check_fields, chosen_records

TIME_SHARE = "time"  # of the forward pass
USUAL_COLUMNS = ("name", "type", "output_shape", "parameters", FLOPS.name, TIME_SHARE, "status")
_MOST_NAMES = 8  # in one note, which should stay one line


class Row(NamedTuple):
    """A module, or a sum of several."""

    name: str
    totals: Totals
    type: str = ""
    status: Status = Status.OK
    is_unseen: bool = False


class Column(NamedTuple):
    """How one field is shown."""

    title: str
    cell: Callable[[Row], str]
    is_numeric: bool = False


def text_table(
    graph: GraphData,
    depth: int | None = None,
    sort: str | None = None,
    extra_columns: Sequence[str] = (),
) -> str:
    breakdown = add_up(graph)
    check_fields(extra_columns if sort is None else [*extra_columns, sort])
    measured = [each.name for each in (UPDATE_RATIO, DIFFERENCE) if each.name in graph.metrics]
    names = dict.fromkeys(
        [*USUAL_COLUMNS[:-1], *measured, *extra_columns, sort or "name", "status"]
    )
    known = columns(graph, breakdown)
    shown = [known.get(name, Column(name, lambda row: "")) for name in names]
    cells = [[column.title for column in shown]]
    for row in rows(graph, breakdown, depth, sort=sort):
        cells.append([printable(column.cell(row)) for column in shown])
    widths = [max(map(text_width, column)) for column in zip(*cells)]
    lines = ["  ".join(map(_padded, row, widths, shown)).rstrip() for row in cells]
    rule = "-" * (sum(widths) + 2 * (len(widths) - 1))
    findings = (f"Finding ({each.kind}): {each.message}" for each in graph.findings)
    below = map(printable, [*notes(graph, breakdown), *findings])
    return "\n".join([lines[0], rule, *lines[1:-1], rule, lines[-1], "", *below])


def rows(
    graph: GraphData, breakdown: Breakdown, depth: int | None = None, sort: str | None = None
) -> list[Row]:
    """Return a row for each module, then one for the code outside the model, and the total."""
    if sort is None:
        names = [n for n in graph.modules if depth is None or not n or n.count(".") < depth]
    else:
        names = [record.name for record in chosen_records(graph, depth, sort)]
    found = []
    for name in names:
        info = graph.modules[name]
        totals = breakdown.modules[name]
        found.append(
            Row(name or "(model)", totals, info.type, status=info.status, is_unseen=info.is_unseen)
        )
    if breakdown.outside.last_position >= 0:
        found.append(Row("(outside the model)", Totals(metrics=breakdown.outside.metrics)))
    return [*found, Row("Total", breakdown.whole)]


def columns(graph: GraphData, breakdown: Breakdown) -> Mapping[str, Column]:
    """Return each column that this graph can fill, by the name of its field."""
    whole_time = breakdown.whole.metrics.get(FORWARD_MS.name)

    def share(row: Row) -> str:
        time = row.totals.metrics.get(FORWARD_MS.name)
        return "" if time is None else f"{time / (whole_time or 1):.1%}"

    def number(name: str) -> Column:
        def cell(row: Row) -> str:
            value = row.totals.metrics.get(name)
            return "" if value is None else format_value(value, graph.metrics[name].unit)

        return Column(graph.metrics[name].title, cell, is_numeric=True)

    def status(row: Row) -> str:
        ties = graph.modules[row.name].tied_to if row.name in graph.modules else ()
        words = [] if row.status is Status.OK else [row.status.value]
        if row.is_unseen:
            words.append("not seen")
        if ties:
            words.append(f"tied to {ties[0]}" + (f" +{len(ties) - 1}" if ties[1:] else ""))
        return ", ".join(words)

    return {
        **{name: number(name) for name in graph.metrics},
        "name": Column("Module", lambda row: row.name),
        "type": Column("Class", lambda row: row.type),
        "output_shape": Column("Output shape", _shape),
        "parameters": Column("Parameters", lambda row: f"{row.totals.parameters:,}", True),
        "trainable": Column("Trainable", lambda row: f"{row.totals.trainable:,}", True),
        "tied_to": Column("Tied to", lambda row: ", ".join(row.totals.tied_to)),
        TIME_SHARE: Column("Time", share, True),
        "status": Column("Status", status),
    }


def notes(graph: GraphData, breakdown: Breakdown) -> list[str]:
    """Return the lines that go with a table: its totals, then what its numbers leave out."""
    whole = breakdown.whole
    lines = [f"{whole.parameters:,} parameters, {whole.trainable:,} of them trainable."]
    if FLOPS.name in breakdown.modules[""].metrics:
        lines[0] += f" {whole.metrics[FLOPS.name]:,} FLOPs in the forward pass."
    uncounted: collections.Counter[str] = collections.Counter()
    untimed: dict[str, None] = {}
    inferred = unknown = 0
    for node in graph.nodes:
        if node.uncounted:
            uncounted[node.op] += node.repeats
            if FORWARD_MS.name not in node.metrics:
                untimed[node.op] = None
        if node.inferred:
            inferred += node.repeats
        if node.source and node.kind is Kind.CONSTANT:
            unknown += 1
    if uncounted:
        text = ", ".join(f"{op} x{count}" for op, count in uncounted.most_common())
        lines.append(f"FLOPs not counted for: {text}.")
    if untimed and FORWARD_MS.name in graph.metrics:
        lines.append(f"The forward times leave out: {', '.join(untimed)}.")
    if modules := _applied_elsewhere(graph, breakdown):
        lines.append(
            f"The FLOPs and time of {', '.join(modules)} count under the module that applies "
            "their weights."
        )
    if unread := ["/".join(graph.nodes[index].path) for index in unread_inputs(graph)]:
        lines.append(f"Inputs that no recorded op read: {listed(unread, _MOST_NAMES)}.")
    if inferred:
        lines.append(f"Tensors whose origin is inferred: {inferred}.")
    if unknown:
        lines.append(f"Tensors of unknown origin, drawn as constants: {unknown}.")
    if any(info.is_sharded for info in graph.modules.values()):
        lines.append("The statistics of sharded weights and gradients are of this rank's part.")
    if graph.cut_short_at is not None:
        lines.append(f"The graph is cut short: recording stopped after {graph.cut_short_at:,} ops.")
    return [*lines, *graph.notes]


def _applied_elsewhere(graph: GraphData, breakdown: Breakdown) -> list[str]:
    """Name the modules that ran no op, but whose weight another module multiplied by."""
    labels: dict[str, None] = {}
    for node in graph.nodes:
        if node.metrics.get(FLOPS.name):
            for source, _ in node.inputs:
                weight = graph.nodes[source]
                if weight.kind is Kind.PARAMETER and weight.module != node.module:
                    owner = weight.module or ""
                    is_foreign = owner not in lineage(node.module or "")
                    if is_foreign and breakdown.modules[owner].last_position < 0:
                        labels[owner.rpartition(".")[2]] = None
    return list(labels)[:_MOST_NAMES]


def printable(text: str) -> str:
    """Spell out line breaks and control codes, which would break a row or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _shape(row: Row) -> str:
    return "" if row.totals.shape is None else format_shape(row.totals.shape)


def _padded(cell: str, width: int, column: Column) -> str:
    gap = " " * (width - text_width(cell))
    return gap + cell if column.is_numeric else cell + gap


def text_width(text: str) -> int:
    """Return how many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(each) in "WF" for each in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
