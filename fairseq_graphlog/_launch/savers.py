"""Extends the diversion of Python's writes to the libraries that open files in compiled code."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable

from .._trainers.guarded import wrap
from .._trainers.script.follower import after_import

# By module: a function, the position and the name of its path, and the mode in which it opens that.
_FUNCTIONS = {
    "torch": [
        ("save", 1, "f", "w"),
        ("serialization.save", 1, "f", "w"),
        ("load", 0, "f", "r"),
        ("jit.RecursiveScriptModule.save", 1, "f", "w"),
        ("jit.ScriptModule.save", 1, "f", "w"),
        ("jit.save", 1, "f", "w"),
        ("jit.load", 0, "f", "r"),
    ],
    "safetensors": [("serialize_file", 1, "filename", "w"), ("safe_open", 0, "filename", "r")],
    "tokenizers": [("Tokenizer.save", 1, "path", "w")],
    "h5py": [("File.__init__", 1, "name", "a")],
    "sqlite3": [("connect", 0, "database", "a"), ("dbapi2.connect", 0, "database", "a")],
}


def divert_savers() -> None:
    if files := getattr(sys.modules.get("graphlog_diversion"), "active", None):
        for module, functions in _FUNCTIONS.items():
            after_import(module, functools.partial(_divert_all, files, functions))


def _divert_all(files: Any, functions: list[tuple[str, int, str, str]], module: Any) -> None:
    for path, position, keyword, mode in functions:
        *parents, name = path.split(".")
        owner = functools.reduce(lambda each, part: getattr(each, part, None), parents, module)
        if hasattr(owner, name):  # new torch has no TorchScript
            write = functools.partial(files.for_writing, keep=mode == "a")
            _divert(owner, name, position, keyword, files.for_reading if mode == "r" else write)


def _divert(
    owner: Any, name: str, position: int, keyword: str, locate: Callable[[Any], Any]
) -> None:
    def moved(path: Any) -> Any:
        is_file = isinstance(path, (str, os.PathLike)) and not str(path).startswith((":", "file:"))
        return locate(path) if is_file else path  # SQLite also takes ":memory:" and URIs

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if keyword in kwargs:
            kwargs[keyword] = moved(kwargs[keyword])
        return original(*(moved(x) if i == position else x for i, x in enumerate(args)), **kwargs)

    if isinstance(kind := getattr(owner, name), type):  # it must still do for an annotation
        setattr(owner, name, type(name, (), {"__new__": lambda _, *x, **y: call(kind, *x, **y)}))
    else:
        wrap(owner, name, call)
