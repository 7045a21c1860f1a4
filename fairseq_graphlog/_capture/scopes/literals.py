"""Tells a literal of the code, or a setting of a module, from a value that may be the batch's."""

from __future__ import annotations

import math
from typing import Any, Callable

from torch import nn

from .code import typed
from .stack import StackFrame


class Literals:
    """Only these may be shown among an op's arguments."""

    def __init__(self, settings_of: Callable[[nn.Module], list[Any]]) -> None:
        self._settings_of = settings_of
        self._settings: dict[int, frozenset[object]] = {}

    def include(self, value: Any, place: StackFrame) -> bool:
        """Look from the op's own frame out to that of its module's call, or of the user's line."""
        owner = place.owner
        key = (type(value), value)
        frame: StackFrame | None = place
        while frame is not None and frame.owner is owner:
            if key in frame.code.constants:
                return True
            is_last = owner.module is None and not frame.code.is_library
            frame = None if is_last else frame.parent
        settings = self._settings.get(id(owner.module))
        if settings is None:
            values = [] if owner.module is None else self._settings_of(owner.module)
            settings = self._settings[id(owner.module)] = typed(values)
        return key in settings or (type(value) is float and not math.isfinite(value))
