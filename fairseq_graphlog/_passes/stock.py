"""Tells fairseq's own convolutional layers from a user's, by checksums of their code.

Where a file lies proves nothing, since people add their models to a fork, and edit fairseq's.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import os
import sys
from typing import Iterator, NamedTuple

from torch import nn

from .._capture.compat import private
from .._checks.wording import Culprit
from .._data.graph import lineage
from .stock_checksums import CHECKSUMS


class Method(NamedTuple):
    """A method in a source file."""

    owner: str
    name: str
    lines: range
    checksum: str


def is_in_stock_layer(model: nn.Module, place: Culprit) -> bool:
    """Tell whether fairseq published both the line that calls an op and the layer around it.

    That layer is the nearest module with submodules whose `forward` is not torch's. So a user's
    layer stays the user's when it is built of fairseq's parts.
    """
    modules = dict(model.named_modules())
    is_line_stock = False
    for name in lineage(place.module):
        if name not in modules:
            break
        kind = type(modules[name])
        owner = next(each for each in kind.__mro__ if "forward" in vars(each))
        if owner.__module__.partition(".")[0] == "torch":
            continue
        if not any(method.name == "forward" for _, method in _stock_methods(owner)):
            break
        is_line_stock |= any(
            place.source == f"{file}:{line}"
            for each in kind.__mro__
            for file, method in _stock_methods(each)
            for line in method.lines
        )
        if private.children_of(modules[name]):
            return is_line_stock
    return False


def methods_in(source: str, module: str) -> Iterator[Method]:
    """Yield a file's methods. A checksum covers name and code, but no spacing or comment lines."""
    lines = source.split("\n")
    for owner in (each for each in ast.parse(source).body if isinstance(each, ast.ClassDef)):
        for node in owner.body:
            if isinstance(node, ast.FunctionDef):
                span = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                code = (lines[x - 1] for x in span if not lines[x - 1].lstrip().startswith("#"))
                text = f"{module}.{owner.name}:{''.join(''.join(code).split())}"
                checksum = hashlib.sha256(text.encode()).hexdigest()[:8]
                yield Method(owner.name, node.name, span, checksum)


@private.cached_by_class
def _stock_methods(kind: type) -> list[tuple[str, Method]]:
    """Return those of a class's own methods that are as published, with their file's name."""
    try:
        module = sys.modules[kind.__module__]
        methods = list(methods_in(inspect.getsource(module), kind.__module__))
    except (KeyError, OSError, TypeError, SyntaxError):  # it has no source to go by
        return []
    file = os.path.basename(module.__file__ or "")
    return [(file, x) for x in methods if x.owner == kind.__name__ and x.checksum in CHECKSUMS]
