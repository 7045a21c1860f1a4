"""Puts the page together: its frame, style and script, and the graph as JSON."""

from __future__ import annotations

import base64
import hashlib
import json
import pkgutil
import string

from ..._data.findings import WARNING
from ..._data.graph import BoxKind, GraphData, Kind
from ..._view.totals import add_up
from ..picture import looks
from ..table import notes, printable
from .rows import Rows
from .views import Views, json_number

_FINDING_TEXTS = ("kind", "module", "message", "op", "source")
_KINDS = (BoxKind.MODULE, Kind.OP, Kind.PARAMETER, Kind.INPUT)
_SCRIPTS = ("common", "colours", "drawing", "camera", "card", "numbers", "search", "page")


def page_text(graph: GraphData, depth: int | None, module: str) -> str:
    breakdown = add_up(graph)
    rows = Rows(graph, breakdown, module)
    findings = [
        {
            "number": number,
            "isWarning": finding.level == WARNING,
            **{key: printable(getattr(finding, key)) for key in _FINDING_TEXTS},
            "affected": [printable(name) for name in finding.affected],
        }
        for number, finding in enumerate(graph.findings)
    ]
    data = {
        "name": printable(module or graph.modules[""].type),
        "top": printable(module),
        "title": printable(graph.title),
        "notes": [printable(note) for note in notes(graph, breakdown)],
        "gaps": [printable(gap) for gap in graph.gaps],
        "findings": sorted(findings, key=lambda finding: not finding["isWarning"]),
        "metrics": [
            {**vars(metric), "whole": json_number(breakdown.whole.metrics.get(name))}
            for name, metric in graph.metrics.items()
        ],
        "colours": {
            "cause": looks.CAUSE,
            **{k.value: looks.KIND_FILLS[k] for k in _KINDS},
            **{status.value: fill for status, fill in looks.STATUS_FILLS.items()},
        },
        "statuses": {status.value: text for status, text in looks.STATUS_MEANINGS.items()},
        "arrowStyles": looks.ARROW_MEANINGS,
        "rows": rows.each(),
        "foldedRows": rows.folded(),
        "byDepth": rows.by_depth(),
        **Views(graph, depth, module).data(),
    }
    script = "\n".join(_file(f"{name}.js") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Users' text reaches the page only here. With no `<` in it, it can't end its element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    parts = {"style": _file("page.css"), "script": script, "digest": digest, "data": text}
    return string.Template(_file("page.html")).substitute(parts)


def _file(name: str) -> str:
    """Read one of the page's files. Windows' line ends would change the script's digest."""
    return (pkgutil.get_data(__package__, name) or b"").decode().replace("\r\n", "\n")
