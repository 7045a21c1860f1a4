"""Reads from a function's bytecode what it does with the result of an expression."""

from __future__ import annotations

import bisect
import dis
import functools
from enum import Enum
from types import CodeType

_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_NEVER_GO_ON = frozenset(
    {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_ABSOLUTE"}
    | {"JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
)
_SEE_ALL_VARIABLES = frozenset({"locals", "vars", "eval", "exec"})


class Fate(Enum):
    """What becomes of a result."""

    USED = "used"  # or it may be
    RETURNED = "returned"  # and nothing else
    DROPPED = "dropped"


@functools.lru_cache(maxsize=1024)
def fate_of_result(code: CodeType, offset: int) -> tuple[Fate, str]:
    """Return the fate of what the instruction at `offset` gives, and the variable that takes it."""
    steps, offsets = _instructions(code)
    at = bisect.bisect_right(offsets, offset)
    at += steps[at - 1].opname == "PRECALL"  # Python 3.11 may make the call from there
    while at < len(steps) and steps[at].opname == "EXTENDED_ARG":
        at += 1
    following = steps[min(at, len(steps) - 1)]
    if following.opname == "POP_TOP":
        return Fate.DROPPED, ""
    if following.opname == "RETURN_VALUE":
        return Fate.RETURNED, ""
    if following.opname != "STORE_FAST" or not _SEE_ALL_VARIABLES.isdisjoint(code.co_names):
        return Fate.USED, ""
    variable = following.argval
    reads = _reads(code, at + 1, variable)
    if not reads:  # a leading underscore is how Python's users say that they mean it
        return Fate.USED if variable.startswith("_") else Fate.DROPPED, variable
    is_returned = all(steps[each + 1].opname == "RETURN_VALUE" for each in reads)
    return Fate.RETURNED if is_returned else Fate.USED, variable


def _reads(code: CodeType, start: int, variable: str) -> list[int]:
    """Return the instructions that may read a variable before it is next assigned."""
    steps, offsets = _instructions(code)
    reads, visited, pending = [], set(), [start]
    while pending:
        at = pending.pop()
        if at in visited or at >= len(steps):
            continue
        visited.add(at)
        step = steps[at]
        if step.opcode in dis.haslocal:
            if step.opname == "STORE_FAST" and step.argval == variable:
                continue
            # From Python 3.13 on, one instruction may name two variables.
            if variable in (step.argval if type(step.argval) is tuple else (step.argval,)):
                reads.append(at)
        if step.opcode in _JUMPS:
            pending.append(bisect.bisect_left(offsets, step.argval))
        if step.opname not in _NEVER_GO_ON:
            pending.append(at + 1)
    return reads


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    steps = list(dis.get_instructions(code))
    return steps, [step.offset for step in steps]
