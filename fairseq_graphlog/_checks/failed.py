"""`failed`: the step raised an exception."""

from __future__ import annotations

from typing import Iterator

from .._data.findings import Diagnosis
from .._data.graph import Kind
from .._data.observations import Overwrite
from .._data.recording import Recording
from .wording import Culprit, culprit, diagnosis, shortened

_ROOM = 8, 400  # for a list of tensors: how many, and in how many characters


def check(recording: Recording) -> Iterator[Diagnosis]:
    failure = recording.failure
    if failure is None:
        return
    node = recording.nodes[failure.node]
    place = culprit(recording, failure.node, failure.in_backward)
    seen = recording.observations
    if seen.blocking_setting:
        where = place.location if node.op == "raise" else place.text
        message = (
            f"the step failed: {failure.error.rstrip('.')}. The device reports errors late, so the"
            f" cause may be any op up to {where}. Run it with {seen.blocking_setting} to name it"
        )
        yield diagnosis(recording, "failed", Culprit(""), message, causes=[failure.node])
        return
    if node.op == "raise":
        subject = f"{place.module or 'the step'} raised at {place.location}"
    else:
        subject = f"{'the backward pass of ' if failure.in_backward else ''}{place.text} failed"
    parts = [f"{subject}: {failure.error.rstrip('.')}"]
    causes = [failure.node]
    if seen.overwrite is not None:
        parts.append(_overwritten(recording, seen.overwrite))
        if seen.overwrite.node is not None and seen.overwrite.node != failure.node:
            causes.append(seen.overwrite.node)
    if failure.operands:
        parts.append(f"Its inputs: {shortened(failure.operands, *_ROOM)}")
    devices = failure.operand_devices or {recording.nodes[i].device for i, _ in node.inputs}
    if devices - {recording.home_device}:
        parts += _strays(recording, {source for source, _ in node.inputs})
    yield diagnosis(recording, "failed", place, ". ".join(parts), causes=causes)


def _overwritten(recording: Recording, write: Overwrite) -> str:
    if write.node is None:
        return (
            f"The optimizer's step at {write.location} changed a weight that it needs."
            " Run this backward pass before that step, or the forward pass after it"
        )
    writer = culprit(recording, write.node, in_backward=False)
    return (
        f"{writer.text} wrote in place to a tensor that it needs."
        " Use the form that makes a new tensor, or write to a `clone()`"
    )


def _strays(recording: Recording, operands: set[int]) -> list[str]:
    """Name the parameters and buffers that are on another device than the rest."""
    strays = [
        (index not in operands, node.parameter or f"{node.module}.{node.name}".lstrip("."), node)
        for index, node in enumerate(recording.nodes)
        if node.kind in (Kind.PARAMETER, Kind.CONSTANT) and node.module is not None
        if recording.home_device and node.device != recording.home_device
    ]
    strays.sort(key=lambda stray: (stray[0], stray[2].parameter is None))
    names = [f"{name} is on {node.device}" for _, name, node in strays]
    listed = shortened(names, *_ROOM)
    return [f"The rest is on {recording.home_device}, but {listed}"] if names else []
