"""The run's part of the page: its loss, its recorded updates and its layers' curves."""

from __future__ import annotations

import math
from typing import Iterable, Iterator

from ..._data.findings import Finding, has_same_cause
from ..._data.graph import GraphData, lineage
from ..._data.run import CURVES, Run
from ..run_text import run_lines
from ..table import printable
from .views import Json, json_number

_DIGITS = {"gradient_rms": 3, "update_ratio": 3, "weight_rms": 4}  # weights change slowly


def moment(run: Run | None, update: int | None) -> Json:
    """Return an update's name, and its place on the axis of the trainer's steps."""
    if run is None or update is None:
        return {"when": "" if update is None else f"update {update}", "step": None}
    return {"when": run.name_of(update), "step": run.steps.get(update, update)}


def other_findings(graph: GraphData) -> list[Finding]:
    """Return the run's findings that a graph lacks, since it was asked for by its step or tag."""
    return [
        each
        for each in (graph.run.findings if graph.run else ())
        if not any(own.level == each.level and has_same_cause(own, each) for own in graph.findings)
    ]


def timeline(graph: GraphData, run: Run, top: str) -> Json:
    """Return what the page draws of a run. It has the layers in the module `top`, and around it."""
    starts: dict[str, int] = {}
    for layers in run.curves.values():
        for layer, points in layers.items():
            if points and (top in lineage(layer) or layer in lineage(top)):
                starts[layer] = min(points[0][0], starts.get(layer, points[0][0]))
    places = {name: place for place, name in enumerate(graph.modules)}
    names = sorted(starts, key=lambda x: next(places[up] for up in lineage(x) if up in places))
    curves = {x: [dict(run.curves.get(x, {}).get(name, ())) for name in names] for x in CURVES}
    steps = sorted({step for layers in curves.values() for points in layers for step in points})
    named = {finding.module for finding in (*graph.findings, *run.findings)}
    repeated = _repeated_parents(graph, starts, top) - named
    drawn = {} if graph.update is None else {graph.update: ""}
    verdict, *story = map(printable, run_lines(run))
    return {
        "verdict": verdict,
        "story": " ".join(story),
        "recorded": [
            {**moment(run, update), "tag": printable(tag), "isDrawn": update == graph.update}
            for update, tag in sorted({**drawn, **run.recorded}.items())
        ],
        "loss": [[step, json_number(mean), json_number(most)] for step, mean, most in run.loss],
        "steps": steps,
        "digits": _DIGITS,
        "layers": [{"name": printable(name), "isRow": name not in repeated} for name in names],
        "curves": {
            curve: [list(_packed(map(points.get, steps), _DIGITS[curve])) for points in layers]
            for curve, layers in curves.items()
        },
    }


def _repeated_parents(graph: GraphData, starts: dict[str, int], top: str) -> set[str]:
    """Return the layers whose trained weights all lie in smaller layers, from their first step."""
    parents = {parent for layer in starts for parent in lineage(layer)[1:] if parent in starts}
    listed = {layer.rpartition(".")[0] for layer in starts if layer not in graph.modules}
    for name, info in graph.modules.items():
        if info.trainable and name not in listed and top in lineage(name):
            earliest = math.inf
            for layer in filter(starts.__contains__, lineage(name)):
                if starts[layer] < earliest:
                    earliest = starts[layer]
                    parents.discard(layer)
    return parents


def _packed(values: Iterable[float | None], digits: int) -> Iterator[int | str | None]:
    """Yield the first digits of each value, in less than half the space of a decimal number.

    All positive numbers with so many digits are counted in order: with three, 900 to a power of
    ten. An integer is the distance from the last. Other values are text, and a missing one is None.
    """
    last, least = 0, 10 ** (digits - 1)
    for value in values:
        if value is None:
            yield None
        elif 0 < value < math.inf:
            first, _, power = f"{value:.{digits - 1}e}".replace(".", "").partition("e")
            count = 9 * least * int(power) + int(first) - least
            yield count - last
            last = count
        else:
            yield "0" if value == 0 else str(json_number(value))
