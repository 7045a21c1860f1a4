"""Extends the diversion of Python's writes to the libraries that open files in compiled code."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import Any

from .._training.guarded import wrap
from .._training.imports import after_import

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
    "h5py": [("File.__init__", 1, "name", "")],  # its next argument is the mode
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
            _divert(files, owner, name, position, keyword, mode)


def _divert(
    files: Any, owner: Any, name: str, position: int, keyword: str, usual_mode: str
) -> None:
    def moved(path: Any, mode: str) -> Any:
        if not isinstance(path, (str, os.PathLike)) or str(path).startswith((":", "file:")):
            return path  # a file object, or SQLite's ":memory:" or URI
        if mode != "r":
            with contextlib.suppress(PermissionError):  # SQLite then only reads
                return files.for_writing(path, keep=mode != "w")
        return files.for_reading(path)

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        mode = usual_mode or kwargs.get("mode", [*args[position + 1 :], "r"][0])
        if keyword in kwargs:
            kwargs[keyword] = moved(kwargs[keyword], mode)
        args = tuple(moved(x, mode) if i == position else x for i, x in enumerate(args))
        return original(*args, **kwargs)

    if isinstance(kind := getattr(owner, name), type):  # it must still do for an annotation
        setattr(owner, name, type(name, (), {"__new__": lambda _, *x, **y: call(kind, *x, **y)}))
    else:
        wrap(owner, name, call)
