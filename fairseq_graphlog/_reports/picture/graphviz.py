"""Runs Graphviz, with limits on the size of a figure and on the time it takes."""

from __future__ import annotations

import shutil
import subprocess

from ..._data.errors import InputError
from .arrows import skipped_rows
from .figure import Figure

_TIMEOUT = 8  # seconds
LARGEST = 6000  # boxes, arrows and the rows that arrows skip: minutes of layout


class GraphvizError(InputError):
    """Graphviz is missing, or could not draw this."""


class MissingError(GraphvizError):
    """There is no `dot` to run."""


class TooLargeError(GraphvizError):
    """The layout would take too long."""

    def __init__(self) -> None:
        super().__init__(
            "this picture is too large for Graphviz to lay out in a few seconds: "
            "choose a smaller --depth or one --module, or export to .html or .dot"
        )


def size(figure: Figure) -> int:
    """Estimate the work of laying a figure out."""
    return len(figure.walk()) + len(figure.arrows) + sum(skipped_rows(figure.arrows).values())


def check_size(figure: Figure) -> None:
    if size(figure) > LARGEST:
        raise TooLargeError


def run(source: str, *options: str) -> bytes:
    program = shutil.which("dot")
    if program is None:
        raise MissingError(
            "Graphviz is not installed (no `dot` on the PATH): install it, or export to .dot"
        )
    try:
        done = subprocess.run(
            [program, *options], input=source.encode(), capture_output=True, timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise TooLargeError from None
    if done.returncode:
        reason = " ".join(done.stderr.decode(errors="replace").split())[:300]
        raise GraphvizError(f"Graphviz failed: {reason or f'exit status {done.returncode}'}")
    return done.stdout
