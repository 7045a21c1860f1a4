"""A record of each module's numbers, and the table of them as text."""

from __future__ import annotations

import collections
import dataclasses
import unicodedata
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

from .._data.findings import Finding
from .._data.graph import GraphData, Kind, Shape, Status, format_shape, lineage, unread_inputs
from .._data.messages import InputError, listed
from .._data.metrics import DIFFERENCE, FLOPS, FORWARD_MS, UPDATE_RATIO, format_value
from .._data.run import Run
from .._view.marks import marked_modules
from .._view.totals import Breakdown, Totals, add_up
from .run_text import run_lines


@dataclass(frozen=True)
class ModuleRecord:
    """One module and all modules under it, as in `Graph.modules`. What was not measured is None.

    Attributes:
        name: As in `named_modules()`, without wrappers such as DDP. "" is the model.
        type: The name of its class.
        status: "ok", "frozen", "not run", "no gradient", "zero gradient", "NaN", "not finite"
            or "failed".
        output_shape: Of its first output that is not a mask, a length or a scalar.
        parameters, trainable: Numbers of elements. A tied weight counts under its first owner.
        tied_to: The weights that it shares with an earlier owner outside it.
        flops: Of the forward pass. A multiply-add counts 2.
        forward_ms, backward_ms: Time on the device that did the work.
        kept_bytes: What its ops saved for the backward pass.
        output_rms, output_max, output_zeros: That output's root mean square, largest magnitude
            and share of zeros.
        weight_rms, gradient_rms: The root mean square of its parameters and of their gradients.
        update_ratio: The RMS of what the update added to its parameters, over theirs before it.
            It is estimated from samples of the large ones.
        difference: In a graph from `compare`, the RMS of its output's difference from the
            reference's, over the RMS of that. It is estimated from samples, except for the model.
    """

    name: str
    type: str
    status: str
    output_shape: Shape
    parameters: int
    trainable: int
    tied_to: tuple[str, ...]
    flops: int | None = None
    forward_ms: float | None = None
    backward_ms: float | None = None
    kept_bytes: int | None = None
    output_rms: float | None = None
    output_max: float | None = None
    output_zeros: float | None = None
    weight_rms: float | None = None
    gradient_rms: float | None = None
    update_ratio: float | None = None
    difference: float | None = None


FIELDS = tuple(each.name for each in dataclasses.fields(ModuleRecord))


def module_records(graph: GraphData) -> dict[str, ModuleRecord]:
    """Return each module's record. A metric that is no field of it shows only on the nodes."""
    measured = [name for name in graph.metrics if name in FIELDS]
    records = {}
    for name, totals in add_up(graph).modules.items():
        info = graph.modules[name]
        numbers: dict[str, Any] = {metric: totals.metrics.get(metric) for metric in measured}
        records[name] = ModuleRecord(
            name=name,
            type=info.type,
            status=info.status.value,
            output_shape=totals.shape,
            parameters=totals.parameters,
            trainable=totals.trainable,
            tied_to=totals.tied_to,
            **numbers,
        )
    return records


def check_fields(names: Iterable[str]) -> None:
    """Raise InputError for a name that is no field of a record."""
    for name in names:
        if name not in FIELDS:
            raise InputError(f"unknown field {name!r}; use one of {', '.join(FIELDS)}")


def chosen_records(
    graph: GraphData, depth: int | None = None, sort: str | None = None, module: str | None = None
) -> list[ModuleRecord]:
    """Return the records down to `depth` under `module`. Numbers sort with the largest first."""
    top = find_module(graph, module or "")
    records = [
        record
        for name, record in module_records(graph).items()
        if top in lineage(name) and (depth is None or lineage(name).index(top) <= depth)
    ]
    if sort is None:
        return records
    check_fields([sort])
    known = [record for record in records if getattr(record, sort) is not None]
    is_text = any(isinstance(getattr(record, sort), str) for record in known)
    known.sort(key=lambda record: _sort_key(getattr(record, sort)), reverse=not is_text)
    return known + [record for record in records if getattr(record, sort) is None]


def find_module(graph: GraphData, name: str) -> str:
    """Return a module's name in this graph, given that or its spelling with wrappers."""
    if name in graph.modules:
        return name
    for plain, info in graph.modules.items():
        if info.wrapped_name == name:
            return plain
    parent = next(each for each in lineage(name) if each in graph.modules)
    known = [each for each in graph.modules if each and each.rpartition(".")[0] == parent]
    hint = f"; {parent or 'the model'} has {', '.join(known[:12])}" if known else ""
    raise InputError(f"unknown module {name!r}{hint}")


def _sort_key(value: Any) -> Any:
    return float("inf") if value != value else value  # a NaN sorts as the largest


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
    mark: str = ""  # names the warnings about it that its status does not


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
    head, rule, *body, total = aligned(shown, rows(graph, breakdown, depth, sort=sort))
    below = [*notes(graph, breakdown)]
    found = sorted(graph.findings, key=lambda each: each.update or 0)
    below += [f"Finding ({x.kind}){found_at(x, graph.run)}: {x.message}" for x in found]
    below += ["", *run_lines(graph.run)] if graph.run else []
    return "\n".join([head, rule, *body, rule, total, "", *map(printable, below)])


def aligned(shown: Sequence[Column], found: Sequence[Row]) -> list[str]:
    """Return a table's lines: its titles, a rule, and one for each row."""
    padded = []
    for title, cell, is_numeric in shown:
        cells = [title, *map(printable, map(cell, found))]
        widths = [*map(text_width, cells)]
        pad, widest = str.rjust if is_numeric else str.ljust, max(widths)
        padded.append([pad(each, widest + len(each) - n) for each, n in zip(cells, widths)])
    head, *body = map("  ".join, zip(*padded))
    return [head.rstrip(), "-" * text_width(head), *map(str.rstrip, body)]


def found_at(finding: Finding, run: Run | None) -> str:
    """Return ` at update 40 (step 41)` for a finding of a run, and else nothing."""
    return "" if run is None or finding.update is None else f" at {run.name_of(finding.update)}"


def rows(
    graph: GraphData, breakdown: Breakdown, depth: int | None = None, sort: str | None = None
) -> list[Row]:
    """Return a row for each module, then one for the code outside the model, and the total."""
    if sort is None:
        names = [n for n in graph.modules if depth is None or not n or n.count(".") < depth]
    else:
        names = [record.name for record in chosen_records(graph, depth, sort)]
    found, marks = [], _marks(graph, set(names))
    for name in names:
        info, totals, label = graph.modules[name], breakdown.modules[name], name or "(model)"
        found.append(
            Row(label, totals, info.type, info.status, info.is_unseen, marks.get(name, ""))
        )
    if breakdown.outside.last_position >= 0:
        found.append(Row("(outside the model)", Totals(metrics=breakdown.outside.metrics)))
    return [*found, Row("Total", breakdown.whole)]


def _marks(graph: GraphData, listed: set[str]) -> dict[str, str]:
    """Return the marks of these modules. That of any other goes to the nearest one above it."""
    kinds: dict[str, dict[str, None]] = collections.defaultdict(dict)
    for module, numbers in marked_modules(graph).items():
        name = next(each for each in lineage(module) if each in listed)
        for kind in (graph.findings[number].kind for number in numbers):
            if kind != graph.modules[name].status.value:
                kinds[name][kind if name == module else f"{kind} inside"] = None
    return {name: f"warning: {', '.join(each)}" for name, each in kinds.items()}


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
        return ", ".join([*words, row.mark] if row.mark else words)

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


def text_width(text: str) -> int:
    """Return how many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(each) in "WF" for each in text)
    return len(text) + wide - sum(map(bool, map(unicodedata.combining, text)))
