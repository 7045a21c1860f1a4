"""The summary as Markdown, for TensorBoard's Text tab, whose box shows only its first lines."""

from __future__ import annotations

import functools
import heapq
import re
from typing import Iterable

from ..._data.findings import WARNING
from ..._data.graph import GraphData, Status, format_shape
from ..._data.metrics import (
    DIFFERENCE,
    FLOPS,
    FORWARD_MS,
    KEPT_BYTES,
    UPDATE_RATIO,
    Unit,
    format_value,
    short_count,
)
from ..._view.totals import Breakdown, Totals, add_up
from ..table import notes, printable, rows

# An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>&|#!~]|_(?:(?<![^\W_]_)|(?![^\W_]))")
_COST_METRICS = (FLOPS, FORWARD_MS, KEPT_BYTES)
_HEAVIEST = 5
_BRIEF = 160  # characters of a finding that is no warning


def markdown(graph: GraphData, step: int) -> str:
    breakdown = add_up(graph)
    warnings = [each for each in graph.findings if each.level == WARNING]
    others = [
        f"Note ({each.kind}): {each.message}" for each in graph.findings if each.level != WARNING
    ]
    count = {0: "no warnings", 1: "1 warning"}.get(len(warnings), f"{len(warnings)} warnings")
    if graph.modules[""].is_unseen and not warnings:
        count = "not seen, and so not checked"
    title = f"{graph.modules[''].type} at {graph.title or f'step {step}'}"
    blocks = [
        f"**{_escaped(title)}: {count}**",
        *(f"**Warning ({_escaped(each.kind)}):** {_escaped(each.message)}" for each in warnings),
        *(_escaped(each if len(each) <= _BRIEF else f"{each[:_BRIEF]}...") for each in others),
        _heaviest(graph, breakdown),
        *map(_escaped, notes(graph, breakdown)),
        *(_escaped(each) for each in others if len(each) > _BRIEF),
        _every_module(graph, breakdown),
    ]
    return "\n\n".join(filter(None, blocks))


def _heaviest(graph: GraphData, breakdown: Breakdown) -> str:
    """Return a table of the modules with the largest share of any total, children aside."""
    whole, modules = breakdown.whole, breakdown.modules
    shown = [each.name for each in _COST_METRICS if whole.metrics.get(each.name)]
    own = {
        name: Totals(
            each.parameters, metrics={m: each.metrics[m] for m in shown if m in each.metrics}
        )
        for name, each in modules.items()
    }
    for name, totals in modules.items():
        if name and not graph.modules[name].is_companion:
            parent = own[name.rpartition(".")[0]]
            parent.parameters -= totals.parameters
            for metric, value in parent.metrics.items():
                parent.metrics[metric] = max(value - totals.metrics.get(metric, 0), 0)

    def shares(name: str) -> list[float]:
        found = [own[name].metrics.get(metric, 0) / whole.metrics[metric] for metric in shown]
        return sorted([own[name].parameters / (whole.parameters or 1), *found], reverse=True)

    lines = [
        [_escaped(name or "(model)"), *_numbers(graph, own[name], shown)]
        for name in heapq.nlargest(_HEAVIEST, own, key=shares)
        if shares(name)[0] > 1e-9  # a difference of sums of times is never quite zero
    ]
    total = ["**Total**", *_numbers(graph, whole, shown)]
    return _table(["Heaviest modules, without their children"], graph, shown, [total, *lines])


def _every_module(graph: GraphData, breakdown: Breakdown) -> str:
    wanted = (*_COST_METRICS, UPDATE_RATIO, DIFFERENCE)
    shown = [each.name for each in wanted if each.name in graph.metrics]
    lines = (
        [
            _escaped(row.name),
            _escaped(row.type + ("" if row.status is Status.OK else f" ({row.status.value})")),
            "" if row.totals.shape is None else _shape(row.totals.shape),
            *_numbers(graph, row.totals, shown),
        ]
        for row in rows(graph, breakdown)
    )
    return _table(["Module", "Class", "Output shape"], graph, shown, lines)


def _table(words: list[str], graph: GraphData, shown: list[str], lines: Iterable[list[str]]) -> str:
    numeric = ["Parameters", *(_escaped(graph.metrics[name].title) for name in shown)]
    head = [[*words, *numeric], [":--"] * len(words) + ["--:"] * len(numeric)]
    return "\n".join([f"|{'|'.join(line)}|" for line in (*head, *lines)])


def _numbers(graph: GraphData, totals: Totals, shown: list[str]) -> list[str]:
    cells = [_short(totals.metrics.get(name), graph.metrics[name].unit) for name in shown]
    return [_short(totals.parameters, Unit.COUNT), *cells]


@functools.lru_cache(maxsize=4096)
def _short(value: float | None, unit: Unit) -> str:
    if value is None:
        return ""
    text = short_count(value, "k") if unit is Unit.COUNT else format_value(value, unit)
    return text.replace(" ", "\N{NO-BREAK SPACE}")


@functools.lru_cache(maxsize=1024)
def _shape(shape: tuple[int, ...]) -> str:
    return _escaped(format_shape(shape)).replace(" ", "\N{NO-BREAK SPACE}")


@functools.lru_cache(maxsize=4096)
def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text))
