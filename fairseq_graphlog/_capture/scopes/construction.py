"""Which line of the user's built each module, for when a library calls it."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from ..._patching import Undo
from ..compat.training import notify_of_calls
from .code import accepted_in, is_own, local_variable, location_of

_CONSTRUCTORS = ("__init__", "__setstate__")
_COPIER = vars(copy)["_reconstruct"].__code__  # its argument `x` is the original


class _Built(NamedTuple):
    """Where a module was built."""

    file: str
    line: int
    module: weakref.ref[nn.Module]  # removes the entry when the module dies


_built: dict[int, _Built] = {}  # by id, since a module may define `__eq__`


def listen_to_construction(undo: Undo) -> None:
    """Until `undo` closes, note the line of each module that is built, copied or unpickled."""
    for name in _CONSTRUCTORS:
        notify_of_calls(nn.Module, name, _note, undo)


def built_at(module: nn.Module) -> str:
    """Return the location of the user's line that built a module, or "" if none is known."""
    found = _built.get(id(module))
    return location_of(found.file, found.line, accepted_in(found.file)) if found else ""


def _note(args: tuple[Any, ...], _: object) -> None:
    with contextlib.suppress(Exception):  # a line is not worth a crash, as at the recursion limit
        key, forget = id(args[0]), _built.pop
        if key not in _built and (line := _users_line(type(args[0]))):
            _built[key] = _Built(*line, weakref.ref(args[0], lambda _: forget(key, None)))


def _users_line(kind: type) -> tuple[str, int] | None:
    """Find the innermost line of the user's, outside the new module's own constructors."""
    methods = (vars(cls).get(name) for cls in kind.__mro__ for name in _CONSTRUCTORS)
    functions = map(inspect.unwrap, filter(inspect.isfunction, methods))
    constructors = {id(getattr(each, "__code__", None)) for each in functions}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if id(code) in constructors:
            constructors.remove(id(code))  # a second call of it is a parent's
        elif code is _COPIER and (original := _built.get(id(local_variable(frame, "x")))):
            return original[:2]
        elif is_own(code.co_filename):
            return code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None
