"""Reads from a function's bytecode what becomes of a value, and which blocks it is in."""

from __future__ import annotations

import bisect
import dis
import functools
import sys
from enum import Enum
from types import CodeType

_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_NO_FALL_THROUGH = frozenset(
    {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_ABSOLUTE"}
    | {"JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
)
_END_A_VALUE = ("STORE_", "POP_TOP", "RETURN_")
_SEE_ALL_VARIABLES = frozenset({"locals", "vars", "eval", "exec"})
_OPEN_A_BLOCK = frozenset({"SETUP_FINALLY", "SETUP_WITH", "SETUP_ASYNC_WITH"})  # up to Python 3.10
_EXIT_A_WITH = frozenset({"WITH_EXCEPT_START", "WITH_CLEANUP_START"})


class ResultUse(Enum):
    """What becomes of a result."""

    USED = "used"  # or it may be
    RETURNED = "returned"  # and nothing else
    DROPPED = "dropped"


@functools.lru_cache(maxsize=1024)
def use_of_result(code: CodeType, offset: int) -> tuple[ResultUse, str]:
    """Return how the result of the instruction at `offset` is used, and the variable it goes to."""
    steps, offsets = _instructions(code)
    at = bisect.bisect_right(offsets, offset)
    at += steps[at - 1].opname == "PRECALL"  # Python 3.11 may make the call from there
    while at < len(steps) and steps[at].opname == "EXTENDED_ARG":
        at += 1
    following = steps[min(at, len(steps) - 1)]
    if following.opname == "POP_TOP":
        return ResultUse.DROPPED, ""
    if following.opname == "RETURN_VALUE":
        return ResultUse.RETURNED, ""
    if following.opname != "STORE_FAST" or not _SEE_ALL_VARIABLES.isdisjoint(code.co_names):
        return ResultUse.USED, ""
    variable = following.argval
    reads = _reads(code, at + 1, variable)
    if not reads:  # a leading underscore is how Python's users say that they mean it
        return ResultUse.USED if variable.startswith("_") else ResultUse.DROPPED, variable
    is_returned = all(steps[each + 1].opname == "RETURN_VALUE" for each in reads)
    return ResultUse.RETURNED if is_returned else ResultUse.USED, variable


@functools.lru_cache(maxsize=1024)
def is_in_return(code: CodeType, offset: int) -> bool:
    """Tell whether a `return` statement has this instruction's result, or its variable, in it."""
    steps, offsets = _instructions(code)

    def end_of_statement(start: int) -> int:
        ends = (at for at in range(start, len(steps)) if steps[at].opname.startswith(_END_A_VALUE))
        return next(ends, -1)

    ends = [end_of_statement(bisect.bisect_right(offsets, offset))]
    if (store := steps[ends[0]]).opname == "STORE_FAST":
        ends = list(map(end_of_statement, _reads(code, ends[0] + 1, store.argval)))
    return any(steps[each].opname == "RETURN_VALUE" for each in ends)


@functools.lru_cache(maxsize=1024)
def with_blocks(code: CodeType, offset: int) -> frozenset[int]:
    """Return a number for each `with` statement that the instruction at `offset` is inside."""
    if not _protected_ranges(code):
        return frozenset()
    steps, _ = _instructions(code)
    handlers = _handlers(code, offset)
    for at in handlers:  # a handler lies inside the blocks around its own
        handlers += [each for each in _handlers(code, steps[at].offset) if each not in handlers]
    return frozenset(
        at for at in handlers if any(step.opname in _EXIT_A_WITH for step in steps[at : at + 2])
    )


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
        pending += _handlers(code, step.offset)
        if step.opcode in dis.haslocal:
            if step.opname == "STORE_FAST" and step.argval == variable:
                continue
            # From Python 3.13 on, one instruction may name two variables.
            if variable in (step.argval if type(step.argval) is tuple else (step.argval,)):
                reads.append(at)
        if step.opcode in _JUMPS:
            pending.append(bisect.bisect_left(offsets, step.argval))
        if step.opname not in _NO_FALL_THROUGH:
            pending.append(at + 1)
    return reads


def _handlers(code: CodeType, offset: int) -> list[int]:
    """Return the instructions at which the code may go on if the one at `offset` raises."""
    _, offsets = _instructions(code)
    ranges = _protected_ranges(code)
    return [bisect.bisect_left(offsets, to) for start, end, to in ranges if start <= offset < end]


@functools.lru_cache(maxsize=256)
def _protected_ranges(code: CodeType) -> list[tuple[int, int, int]]:
    """Return the start, the end and the handler of each `try` and `with`, as offsets."""
    if sys.version_info >= (3, 11):
        table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        return [(each.start, each.end, each.target) for each in table]
    steps, _ = _instructions(code)
    return [(s.offset + 1, s.argval, s.argval) for s in steps if s.opname in _OPEN_A_BLOCK]


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    steps = list(dis.get_instructions(code))
    return steps, [step.offset for step in steps]
