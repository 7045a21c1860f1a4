"""Saves a graph in the format that a file's extension names."""

from __future__ import annotations

from pathlib import Path

from .._data.graph import GraphData
from .._data.messages import InputError
from .data import csv_text, json_text
from .modules import chosen_records, find_module
from .page.document import page_text
from .picture import dot

FORMATS = (*dot.FORMATS, "html", "json", "csv")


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
