"""Finds the op at which a step raised."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from .._data.arguments import Arguments
from .._data.graph import Edge, format_shape
from .._data.recording import Call, Failure, RecordedNode, Recording
from .._data.text import one_line
from .dataflow.autograd import AutogradWatch
from .dataflow.producers import Producers
from .ops import PendingOp
from .scopes.stack import CallStack
from .tensors import shape_of, short_name

_STALE = re.compile(
    r"modified by an inplace operation.* is at version (\d+); expected version (\d+)"
)
# An accelerator's queue runs behind Python. Its libraries fail too once a kernel has, with no hint.
_MAY_BE_LATE = re.compile(r"asynchronously reported|(CUDA|cuDNN) error: (?!.*(ALLOC|SUPPORTED))")
_BLOCKING_SETTING = re.compile(r"consider passing (\w+)=(\d+)")


class _Raised(NamedTuple):
    """An op that raised. It is drawn only if the step does not catch the error."""

    error: tuple[int, str]  # the error itself would keep its frames' tensors alive
    call: Call
    node: RecordedNode | None  # None for the backward pass
    operands: list[tuple[Edge, str, str]]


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
            node.arguments = arguments
            node.device = short_name(tensors[0].device) if tensors else ""
        operands = [
            (edge, f"{short_name(t.dtype)} {format_shape(shape_of(t))}", short_name(t.device))
            for edge, t in zip(edges, tensors)
        ]
        self._last = _Raised(_identify(error), place.call, node, operands)

    def conclude(self, error: Exception, stack: CallStack) -> Failure:
        """Describe the error that ended the step, and add a node for where it was raised."""
        nodes, traceback = self._nodes, error.__traceback__
        raised = self._last if self._last and self._last.error in _causes(error) else None
        in_backward = raised is not None and raised.node is None
        if raised is not None and raised.node is not None:
            raised.call.children.append(len(nodes))
            nodes.append(raised.node)
        elif raised is None and traceback is not None:
            while traceback.tb_next is not None:
                traceback = traceback.tb_next
            place = stack.locate(traceback.tb_frame)
            in_backward = not place.is_watched and self._autograd.last_reached is not None
            if not in_backward:
                self._producers.add_op("raise", [], place)
        index = self._autograd.last_reached if in_backward else len(nodes) - 1
        assert index is not None
        operands = raised.operands if raised else []
        self._seen.stale_versions = _stale_versions(error)
        self._seen.blocking_setting = _blocking_setting(error)
        return Failure(
            index,
            _message(error),
            in_backward,
            [_operand(nodes[edge[0]], text, device) for edge, text, device in operands],
            {device for _, _, device in operands},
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


def _operand(source: RecordedNode, text: str, device: str) -> str:
    return f"{source.name} {text} on {device}".lstrip()


def _message(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    # TorchScript puts the cause last. Printed tensors would put values into the graph.
    line = lines[-1] if "TorchScript" in lines[0] else lines[0]
    line = line.partition("tensor(")[0].partition(" Hint: enable anomaly detection")[0]
    return one_line(error, line.rstrip(": "))
