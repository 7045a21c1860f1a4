"""Takes our frames out of the traceback of a script's error."""

from __future__ import annotations

import os
from pathlib import Path
from types import TracebackType

_PACKAGE = str(Path(__file__).parents[2]) + os.sep


def without_our_frames(error: BaseException) -> BaseException:
    """Make the error's traceback the one that it would have without us."""
    pending, seen = [error], set()
    for each in pending:
        seen.add(id(each))
        kept: list[TracebackType] = []
        entry = each.__traceback__
        while entry is not None:
            if not entry.tb_frame.f_code.co_filename.startswith(_PACKAGE):
                kept.append(entry)
            elif entry.tb_frame.f_code.co_name == "__torch_function__":
                # Our mode calls the function once more that has handed the op to it.
                while kept and kept[-1].tb_frame.f_globals.get("__name__") == "torch.overrides":
                    if kept.pop().tb_frame.f_code.co_name == "handle_torch_function":
                        kept.pop()
            entry = entry.tb_next
        for old in reversed(kept):
            entry = TracebackType(entry, old.tb_frame, old.tb_lasti, old.tb_lineno)
        each.__traceback__ = entry
        pending += [x for x in (each.__cause__, each.__context__) if x and id(x) not in seen]
    return error
