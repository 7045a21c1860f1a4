"""Tells a literal of the code, or a setting of a module, from a value that may be the batch's."""

from __future__ import annotations

import math
from typing import Any

from .inventory import Inventory
from .stack import StackFrame


def may_show(inventory: Inventory, place: StackFrame, value: Any) -> bool:
    """Tell whether a number or a string may be shown among the arguments of an op in this place.

    Literals are sought from the op's own frame out to its module's call, or to the user's line.
    """
    owner, kind = place.owner, type(value)
    key = (kind, value)
    frame: StackFrame | None = place
    while frame is not None and frame.owner is owner:
        if key in frame.code.constants:
            return True
        is_last = owner.module is None and not frame.code.is_library
        frame = None if is_last else frame.parent
    settings = () if owner.module is None else inventory.settings_of(owner.module)
    if value in settings and key in zip(map(type, settings), settings):
        return True
    return kind is float and not math.isfinite(value)
