"""Extends the diversion of Python's writes to the libraries that open files in compiled code."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable

from .._trainers.guarded import wrap
from .._trainers.script.follower import after_import

_READ, _WRITE = "r", "w"
# By module: a function, the position and the name of its path, and what it does there.
_FUNCTIONS = {
    "torch": [
        ("save", 1, "f", _WRITE),
        ("load", 0, "f", _READ),
        ("jit.RecursiveScriptModule.save", 1, "f", _WRITE),
        ("jit.ScriptModule.save", 1, "f", _WRITE),
        ("jit.save", 1, "f", _WRITE),
        ("jit.load", 0, "f", _READ),
    ],
    "safetensors": [("serialize_file", 1, "filename", _WRITE), ("safe_open", 0, "filename", _READ)],
    "sqlite3": [("connect", 0, "database", _WRITE), ("dbapi2.connect", 0, "database", _WRITE)],
}


def divert_savers() -> None:
    if files := getattr(sys.modules.get("graphlog_diversion"), "active", None):
        for module, functions in _FUNCTIONS.items():
            after_import(module, functools.partial(_divert, files, functions))


def _divert(files: Any, functions: list[tuple[str, int, str, str]], module: Any) -> None:
    for path, position, keyword, use in functions:
        *parents, name = path.split(".")
        if hasattr(owner := functools.reduce(getattr, parents, module), name):
            locate = files.for_writing if use == _WRITE else files.for_reading
            wrap(owner, name, functools.partial(_call, locate, position, keyword))


def _call(
    locate: Callable[[Any], Any], position: int, keyword: str, original: Any, /, *args: Any,
    **kwargs: Any,
) -> Any:  # fmt: skip
    def moved(path: Any) -> Any:
        is_file = isinstance(path, (str, os.PathLike)) and not str(path).startswith((":", "file:"))
        return locate(path) if is_file else path  # SQLite also takes ":memory:" and URIs

    if keyword in kwargs:
        kwargs[keyword] = moved(kwargs[keyword])
    return original(*(moved(x) if i == position else x for i, x in enumerate(args)), **kwargs)
