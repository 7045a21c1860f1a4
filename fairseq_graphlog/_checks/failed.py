"""`failed`: the step raised an exception."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

from .._data.graph import Kind
from .._data.observations import Overwrite
from .._data.recording import Failure, Recording
from .dataflow import sources_of
from .problems import Culprit, Problem, check, culprit, shortened

_MAX_TENSORS, _MAX_WIDTH = 8, 400  # in a list of tensors


@check("failed", subject=None)
def failed(recording: Recording) -> Iterable[Problem]:
    failure = recording.failure
    if failure is None:
        return []
    logged = _describe(recording, failure, failure.logged_error or failure.error)
    return [replace(_describe(recording, failure, failure.error), logged=[logged])]


def _describe(recording: Recording, failure: Failure, error: str) -> Problem:
    seen = recording.observations
    node, causes = recording.nodes[failure.node], [failure.node]
    place, error = culprit(recording, failure.node, failure.in_backward), error.rstrip(".")
    if seen.blocking_setting:
        where = place.location if node.op == "raise" else place.text
        message = (
            f"the step failed: {error}. The device reports errors late, so the cause may be any op"
            f" up to {where}. Rerun with {seen.blocking_setting} to find that op"
        )
        return Problem(Culprit(""), message, causes)
    if node.op == "raise":
        parts = [f"{place.module or 'the step'} raised at {place.location}: {error}"]
    else:
        subject = f"the backward pass of {place.text}" if failure.in_backward else place.text
        parts = [f"{subject} failed: {error}"]
    if seen.overwrite is not None:
        parts.append(_describe_overwrite(recording, seen.overwrite))
        if seen.overwrite.node is not None and seen.overwrite.node != failure.node:
            causes.append(seen.overwrite.node)
    if failure.operands:
        parts.append(f"Its inputs: {shortened(failure.operands, _MAX_TENSORS, _MAX_WIDTH)}")
    home, operands = recording.home_device, set(sources_of(node))
    devices = failure.operand_devices or {recording.nodes[i].device for i in operands}
    if home and devices - {home} and (strays := _on_other_devices(recording, operands)):
        parts.append(f"The rest is on {home}, but {shortened(strays, _MAX_TENSORS, _MAX_WIDTH)}")
    return Problem(place, ". ".join(parts), causes)


def _describe_overwrite(recording: Recording, write: Overwrite) -> str:
    if write.node is None:
        return (
            f"The optimizer's step at {write.location} changed a weight that this backward pass"
            " needs. Run the backward pass before that step, or the forward pass after it"
        )
    return (
        f"{culprit(recording, write.node).text} wrote in place to a tensor that this backward pass"
        " needs. Use the out-of-place op, or write to a `clone()`"
    )


def _on_other_devices(recording: Recording, operands: set[int]) -> list[str]:
    """List the parameters and buffers that are not on the model's device, the operands first."""
    strays = [
        (index not in operands, node.parameter or f"{node.module}.{node.name}".lstrip("."), node)
        for index, node in enumerate(recording.nodes)
        if node.kind in (Kind.PARAMETER, Kind.CONSTANT) and node.module is not None
        if node.device != recording.home_device
    ]
    strays.sort(key=lambda stray: (stray[0], stray[2].parameter is None))
    return [f"{name} is on {node.device}" for _, name, node in strays]
