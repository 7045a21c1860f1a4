"""A graph as JSON and as CSV. docs/data.md has the schema."""

from __future__ import annotations

import csv
import io
import json
import math
from typing import Any, Sequence

from .._data.graph import GraphData, Node, format_shape, lineage, unread_inputs
from .events.scopes import scopes_of
from .modules import FIELDS, ModuleRecord

_NODE_FIELDS = (
    "op", "kind", "module", "parameter", "shapes", "dtypes", "device", "source", "arguments",
    "repeats", "inferred", "status", "causes",
)  # fmt: skip
# A spreadsheet takes a cell that begins with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def json_text(graph: GraphData, records: Sequence[ModuleRecord], with_nodes: bool = False) -> str:
    document: dict[str, Any] = {
        "modules": [_finite(vars(record)) for record in records],
        "findings": [vars(finding) for finding in graph.findings],
        "notes": graph.notes,
    }
    if with_nodes:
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


def _finite(fields: dict[str, Any]) -> dict[str, Any]:
    """Replace NaN and infinity by None, since JSON has neither."""
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in fields.items()
    }


def _cell(name: str, value: Any) -> Any:
    if name == "output_shape" and value is not None:
        return format_shape(value)
    text = " ".join(value) if isinstance(value, tuple) else value
    is_formula = isinstance(text, str) and text.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text
