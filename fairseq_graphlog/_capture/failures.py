"""Finds the op at which a step raised."""

from __future__ import annotations

import os
import re
import traceback
from typing import NamedTuple

from .._data.graph import Arguments, Edge, format_shape
from .._data.messages import first_line, one_line
from .._data.recording import Call, Failure, RecordedNode, Recording
from .dataflow.autograd import AutogradWatch
from .dataflow.producers import Producers
from .ops import PendingOp
from .scopes.code import is_library
from .scopes.stack import CallStack
from .tensors import shape_of, short_name

_STALE = re.compile(
    r"modified by an inplace operation.* is at version (\d+); expected version (\d+)"
)
# An accelerator's queue runs behind Python. Its libraries fail too once a kernel has, with no hint.
_MAY_BE_LATE = re.compile(r"asynchronously reported|(CUDA|cuDNN) error: (?!.*(ALLOC|SUPPORTED))")
_BLOCKING_SETTING = re.compile(r"consider passing (\w+)=(\d+)")
_NUMBER = re.compile(r"(?<![\w.])-?\d+(\.\d+)?(e[-+]?\d+)?(?!\w)")  # not in `mat1` or `8x3`


class _Raised(NamedTuple):
    """An op that raised. It is drawn only if the step does not catch the error."""

    error: tuple[int, str]  # the error itself would keep its frames' tensors alive
    call: Call
    node: RecordedNode | None  # None for the backward pass
    operands: list[tuple[Edge, str, str]]
    is_torchs_text: bool


class FailureWatch:
    """Remembers the last op that raised, in case its error ends the step."""

    def __init__(self, recording: Recording, producers: Producers, autograd: AutogradWatch) -> None:
        self._nodes = recording.nodes
        self._seen = recording.observations
        self._producers = producers
        self._autograd = autograd
        self._last: _Raised | None = None

    def note(self, pending: PendingOp, arguments: Arguments, error: Exception) -> None:
        op, _, _, place, tensors, edges, *_ = pending
        node = None
        is_backward = op.is_backward or (op.is_autograd_grad and _stale_versions(error))
        if is_backward and self._autograd.last_reached is not None:
            tensors = []
        else:
            node = RecordedNode(op.name, inputs=tuple(dict.fromkeys(edges)))
            node.site, node.source, node.location = place.op_position(op.name)
            node.arguments, node.user_line = arguments, place.user_line
            node.device = short_name(tensors[0].device) if tensors else ""
        operands = [
            (edge, f"{short_name(t.dtype)} {format_shape(shape_of(t))}", short_name(t.device))
            for edge, t in zip(edges, tensors)
        ]
        self._last = _Raised(
            _identify(error), place.call, node, operands, _is_torchs_text(pending, error)
        )

    def conclude(self, error: Exception, stack: CallStack) -> Failure:
        """Describe the error that ended the step, and add a node for where it was raised."""
        nodes, last = self._nodes, error.__traceback__
        raised = self._last if self._last and self._last.error in _causes(error) else None
        in_backward = raised is not None and raised.node is None
        if raised is not None and raised.node is not None:
            raised.call.children.append(len(nodes))
            nodes.append(raised.node)
        elif raised is None and last is not None:
            frames = [frame for frame, _ in traceback.walk_tb(last)]
            place = stack.locate(frames[-1])
            in_backward = not place.is_watched and self._autograd.last_reached is not None
            in_backward &= any(
                each.f_globals.get("__name__") == "torch.autograd" for each in frames
            )
            if not in_backward:
                self._producers.add_op("raise", [], place)
        index = self._autograd.last_reached if in_backward else len(nodes) - 1
        assert index is not None
        operands = raised.operands if raised else []
        self._seen.stale_versions = _stale_versions(error)
        self._seen.blocking_setting = _blocking_setting(error)
        line = _main_line(error)
        is_torchs = (
            raised is not None and raised.is_torchs_text and raised.error == _identify(error)
        )
        return Failure(
            node=index,
            error=one_line(error, _without_values(line) if is_torchs else ""),
            in_backward=in_backward,
            operands=[
                f"{nodes[i].name} {text} on {device}".lstrip() for (i, _), text, device in operands
            ],
            operand_devices={device for _, _, device in operands},
            logged_error=one_line(error, line),
        )


def _identify(error: BaseException) -> tuple[int, str]:
    return id(error), type(error).__name__


def _causes(error: BaseException) -> list[tuple[int, str]]:
    causes = []
    current: BaseException | None = error
    while current is not None and _identify(current) not in causes:
        causes.append(_identify(current))
        current = current.__cause__ or current.__context__
    return causes


def _stale_versions(error: Exception) -> tuple[int, int] | None:
    """Return the versions, as saved and as found, if autograd says a tensor was overwritten."""
    found = _STALE.search(str(error))
    return (int(found[2]), int(found[1])) if found else None


def _blocking_setting(error: Exception) -> str:
    """Return the setting that would raise a device's error at its op, if it may have come late."""
    text = str(error)
    if "out of memory" in text or not _MAY_BE_LATE.search(text):
        return ""
    hint = _BLOCKING_SETTING.search(text)
    name, value = hint.groups() if hint else ("CUDA_LAUNCH_BLOCKING", "1")
    return "" if os.environ.get(name) == value else f"{name}={value}"


def _main_line(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]  # that puts the cause last
    return line.partition(" Hint: enable anomaly detection")[0].rstrip(": ")


def _is_torchs_text(pending: PendingOp, error: Exception) -> bool:
    """Tell whether torch worded the error of an op, with no text that it was given.

    An op may also run the user's code, such as a hook, whose errors can quote anything.
    """
    frames = traceback.walk_tb(error.__traceback__)
    if pending.op.is_custom or not all(is_library(x.f_code.co_filename) for x, _ in frames):
        return False
    given = (first_line(x) for x in (*pending.args, *pending.kwargs.values()) if isinstance(x, str))
    return not any(each in str(error) for each in given if each)


def _without_values(line: str) -> str:
    """Cut one of torch's messages at a printed tensor, and write each number as `?`."""
    return _NUMBER.sub("?", line.partition("tensor(")[0].rstrip(": "))
