"""Stores the ops' arguments as data, and recovers them from files that hold only their text."""

from __future__ import annotations

import re
from typing import Any

from ..._data.arguments import Argument, Arguments, Slice

_COMMA = re.compile(r", (?![^\[]*\])")  # but not inside a list
_INTEGER = re.compile(r"-?\d{1,30}", re.ASCII)
_FLOAT = re.compile(r"-?(\d+(\.\d+)?(e[-+]\d+)?|inf)|nan", re.ASCII)
_WORDS = {"?": None, "True": True, "False": False}


def to_json(value: Any) -> Any:
    """Return arguments, or one of their values, with each slice marked as one."""
    if isinstance(value, Slice):
        return {"slice": value}
    return list(map(to_json, value)) if isinstance(value, tuple) else value


def read_arguments(text: str, stored: Any = None) -> Arguments:
    """Return the arguments of an op from their stored data, or else from their text."""
    if stored is None:
        found = Arguments(map(_parsed, _COMMA.split(text) if text else ()))
    else:
        found = Arguments(Argument(str(name), _from_json(value)) for name, value in stored)
    # A string may have looked like a number or a list, and not be written back the same.
    return found if found.text == text else Arguments([Argument("", text)])


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return Slice(*map(_from_json, value["slice"]))
    return tuple(map(_from_json, value)) if isinstance(value, list) else value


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
