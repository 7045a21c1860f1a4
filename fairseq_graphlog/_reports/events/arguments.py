"""Reads an op's arguments back from their text."""

from __future__ import annotations

import re
from typing import Any

from ..._data.arguments import Argument, Arguments, Slice

_COMMA = re.compile(r", (?![^\[]*\])")  # but not inside a list
_INTEGER = re.compile(r"-?\d{1,30}", re.ASCII)
_FLOAT = re.compile(r"-?(\d+(\.\d+)?(e[-+]\d+)?|inf)|nan", re.ASCII)
_WORDS = {"?": None, "True": True, "False": False}


def read_arguments(text: str) -> Arguments:
    """Return an op's arguments from their text, as in `p=0.1, size=[?, 4]`."""
    found = Arguments(map(_parsed, _COMMA.split(text) if text else ()))
    # A string may have looked like a number or a list, and not be written back the same.
    return found if found.text == text else Arguments([Argument("", text)])


def _parsed(text: str) -> Argument:
    name, _, value = text.partition("=")
    if not (name.isidentifier() and value):
        name, value = "", text
    if value.startswith("[") and value.endswith("]"):
        items = (each.split(":", 2) for each in value[1:-1].split(", "))
        parts = (Slice(*map(_scalar, each)) if each[1:] else _scalar(each[0]) for each in items)
        return Argument(name, tuple(parts))
    return Argument(name, _scalar(value))


def _scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text, text)
