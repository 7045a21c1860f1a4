"""The summary as Markdown, for TensorBoard's Text tab."""

from __future__ import annotations

import re

from ..._data.graph import GraphData
from ..._view.totals import add_up
from ..notes import notes
from ..table import USUAL_COLUMNS, columns, printable, rows

# An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>&|#!~]|_(?:(?<![^\W_]_)|(?![^\W_]))")


def markdown_table(graph: GraphData) -> str:
    breakdown = add_up(graph)
    known = columns(graph, breakdown)
    shown = [known[name] for name in USUAL_COLUMNS if name in known]
    lines = [
        [each.title for each in shown],
        ["--:" if each.is_numeric else ":--" for each in shown],
    ]
    lines += [[_escaped(each.cell(row)) for each in shown] for row in rows(graph, breakdown)]
    table = "\n".join(f"|{'|'.join(line)}|" for line in lines)
    findings = [f"Finding ({each.kind}): {each.message}" for each in graph.findings]
    return "\n\n".join([*map(_escaped, notes(graph, breakdown) + findings), table])


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text))
