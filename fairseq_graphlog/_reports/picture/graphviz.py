"""Runs Graphviz, with limits on the size of a figure and on the time it takes."""

from __future__ import annotations

import shutil
import subprocess

from ..._data.messages import InputError

_TIMEOUT = 8  # seconds
LARGEST = 6000  # of `Figure.size`: minutes of layout
TOO_LARGE = (
    "this picture is too large for Graphviz to lay out in a few seconds: "
    "choose a smaller --depth or one --module, or export to .html or .dot"
)


class GraphvizError(InputError):
    """Graphviz is missing, or could not draw this."""


def program() -> str | None:
    return shutil.which("dot")


def run(source: str, *options: str) -> bytes:
    if (dot := program()) is None:
        raise GraphvizError(
            "Graphviz is not installed (no `dot` on the PATH): install it, or export to .dot"
        )
    try:
        done = subprocess.run(
            [dot, *options], input=source.encode(), capture_output=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise GraphvizError(TOO_LARGE) from None
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())[:300]
        raise GraphvizError(f"Graphviz failed: {reason or f'exit status {done.returncode}'}")
    return done.stdout
