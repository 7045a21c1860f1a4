"""Makes a finding of an exception that would end a job later on, as in validation."""

from __future__ import annotations

import os
import traceback
from types import FrameType

from torch import nn

from ..._capture.scopes.code import accepted_in, is_library, local_variable, path_in_package
from ..._data.findings import WARNING, Diagnosis, Finding
from ..._data.messages import one_line

FAILED = "failed"


def error_finding(
    what: str,
    error: BaseException,
    model: nn.Module,
    *,
    advice: str = "",
    kind: str = FAILED,
    level: str = WARNING,
) -> Diagnosis:
    """Blame the last line outside of torch, and the innermost of the model's modules."""
    entries = list(traceback.walk_tb(error.__traceback__))
    frame, line = next(
        (x for x in reversed(entries) if not is_library(x[0].f_code.co_filename)), entries[-1]
    )
    file = frame.f_code.co_filename
    names = {id(module): name for name, module in model.named_modules()}
    module = next((names[id(x)] for x in reversed(receivers(error)) if id(x) in names), "")
    place = f"{f'in {module} ' if module else ''}at {path_in_package(file)}:{line}"
    reason = one_line(error, " ".join(str(error).split()).rstrip("."))
    message = ". ".join(filter(None, [f"{what} raised {place}: {reason}", advice]))
    source = f"{os.path.basename(file)}:{line}"
    found = Diagnosis(Finding(kind, module, "", source, message, level))
    return found.accepted("a comment") if kind in accepted_in(file).get(line, ()) else found


def receivers(error: BaseException) -> list[object]:
    """Return the `self` of each call that the error has ended, the innermost last."""
    return [local_variable(frame, "self") for frame in frames_of(error)]


def frames_of(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def is_out_of_memory(error: BaseException) -> bool:
    """Tell it as fairseq does. The check's extra work may not fit where the job's would."""
    return isinstance(error, MemoryError) or "out of memory" in str(error)
