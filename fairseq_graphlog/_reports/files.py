"""Saves a graph in the format that a file's extension names, and writes JSON and CSV.

docs/reference/data.md has their schema.
"""

from __future__ import annotations

import csv
import io
import json
import math
from pathlib import Path
from typing import Any, Sequence

from .._data.graph import GraphData, Node, format_shape, lineage, unread_inputs
from .._data.messages import InputError
from .._data.run import CURVES, Run
from .events.scopes import scopes_of
from .page.document import page_text
from .picture import dot
from .run_text import run_lines
from .table import FIELDS, ModuleRecord, chosen_records, find_module

FORMATS = (*dot.FORMATS, "html", "json", "csv")

_NODE_FIELDS = (
    "op", "kind", "module", "parameter", "shapes", "dtypes", "device", "source", "arguments",
    "repeats", "inferred", "status", "causes",
)  # fmt: skip
_RUN_FIELDS = ("first_update", "last_update", "sampled", "skipped", "unwatched", "ending")
# A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def format_of(path: Path) -> str:
    file_format = path.suffix[1:].lower()
    if file_format not in FORMATS:
        known = ", ".join(f".{each}" for each in FORMATS)
        raise InputError(f"unknown extension {path.suffix!r} in {path}; use one of {known}")
    return file_format


def save(graph: GraphData, path: Path, depth: int | None = None, module: str | None = None) -> None:
    """Write the graph to a file. If making the content fails, the file stays as it was."""
    path.write_bytes(content(graph, format_of(path), depth, module))


def content(
    graph: GraphData, file_format: str, depth: int | None = None, module: str | None = None
) -> bytes:
    module = find_module(graph, module or "")
    if file_format in dot.FORMATS:
        return dot.picture(graph, file_format, depth, module)
    if file_format == "html":
        return page_text(graph, depth, module).encode()
    records = chosen_records(graph, depth, module=module)
    text = (
        json_text(graph, records, with_nodes=True) if file_format == "json" else csv_text(records)
    )
    return text.encode("utf-8", "backslashreplace")


def json_text(graph: GraphData, records: Sequence[ModuleRecord], with_nodes: bool = False) -> str:
    document: dict[str, Any] = {
        "modules": [_finite(vars(record)) for record in records],
        "findings": [vars(finding) for finding in graph.findings],
        "notes": graph.notes,
        "update": graph.update,
        "run": graph.run and _run(graph.run),
    }
    if with_nodes:
        curves = graph.run.curves if graph.run else {}
        document["curves"] = {
            curve: {layer: _points(each) for layer, each in curves.get(curve, {}).items()}
            for curve in CURVES
        }
        top = records[0].name
        kept = {i for i, node in enumerate(graph.nodes) if top in lineage(node.module or "")}
        names = scopes_of(graph).names
        nodes = [(name, graph.nodes[index]) for index, name in names.items() if index in kept]
        unread = {names[index] for index in unread_inputs(graph)}
        document["nodes"] = [{**_node(name, n), "unread": name in unread} for name, n in nodes]
        document["edges"] = [
            {"source": names[source], "output": slot, "target": name}
            for name, node in nodes
            for source, slot in node.inputs
            if source in kept
        ]
    return json.dumps(document, indent=1, allow_nan=False) + "\n"


def csv_text(records: Sequence[ModuleRecord]) -> str:
    text = io.StringIO()
    rows = ([_cell(name, getattr(record, name)) for name in FIELDS] for record in records)
    csv.writer(text).writerows([FIELDS, *rows])
    return text.getvalue()


def _node(name: str, node: Node) -> dict[str, Any]:
    fields = {each: getattr(node, each) for each in _NODE_FIELDS}
    fields["arguments"] = node.arguments.text
    return {"name": name, **fields, "metrics": _finite(node.metrics)}


def _run(run: Run) -> dict[str, Any]:
    return {
        **{name: getattr(run, name) for name in _RUN_FIELDS},
        "summary": run_lines(run),
        "findings": list(map(vars, run.findings)),
        "recorded": [{"update": n, "tag": tag or None} for n, tag in sorted(run.recorded.items())],
        "steps": sorted(run.steps.items()),
        "loss": _points(run.loss),
    }


def _points(points: Sequence[tuple[float, ...]]) -> list[list[Any]]:
    return [list(map(_number, each)) for each in points]


def _finite(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _number(value) for name, value in fields.items()}


def _number(value: Any) -> Any:
    """Replace NaN and infinity by None, since JSON has neither."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(name: str, value: Any) -> Any:
    if name == "output_shape" and value is not None:
        return format_shape(value)
    text = " ".join(value) if isinstance(value, tuple) else value
    is_formula = isinstance(text, str) and text.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text
