"""Puts the page together."""

from __future__ import annotations

import html

from ..._data.graph import GraphData
from ..table import text_table


def page_text(graph: GraphData, depth: int | None, module: str) -> str:
    table = html.escape(text_table(graph, depth))
    return f'<!doctype html><meta charset="utf-8"><title>Model graph</title><pre>{table}</pre>\n'
