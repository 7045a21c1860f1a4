"""Makes a finding of an exception that would end a job later on, as in validation."""

from __future__ import annotations

import traceback
from types import FrameType

from torch import nn

from ..._capture.scopes.code import accepted_in, is_own, local_variable, location_of
from ..._data.findings import WARNING, Diagnosis, Finding, accepted_at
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
    """Blame the last line that is the user's to edit, and the innermost of the model's modules."""
    entries = [(x.f_code.co_filename, line) for x, line in traceback.walk_tb(error.__traceback__)]
    file, line = next((each for each in reversed(entries) if is_own(each[0])), entries[-1])
    location = location_of(file, line, accepted_in(file))
    names = {id(module): name for name, module in model.named_modules()}
    module = next((names[id(x)] for x in reversed(receivers(error)) if id(x) in names), "")
    where = f"in {module} at {location}" if module else f"at {location}"
    reason = one_line(error, " ".join(str(error).split()).rstrip("."))
    message = ". ".join(filter(None, [f"{what} raised {where}: {reason}", advice]))
    found = Diagnosis(Finding(kind, module, "", location.rpartition("/")[2], message, level))
    return found.accepted("a comment") if kind in accepted_at(location) else found


def receivers(error: BaseException) -> list[object]:
    """Return the `self` of each call that the error has ended, the innermost last."""
    return [local_variable(frame, "self") for frame in frames_of(error)]


def frames_of(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
