"""`failed`: the step raised an exception."""

from __future__ import annotations

from typing import Iterator

from .._data.findings import Diagnosis
from .._data.graph import Kind
from .._data.recording import Recording
from .wording import culprit, diagnosis, shortened

_ROOM = 8, 400  # for a list of tensors: how many, and in how many characters


def check(recording: Recording) -> Iterator[Diagnosis]:
    failure = recording.failure
    if failure is None:
        return
    node = recording.nodes[failure.node]
    place = culprit(recording, failure.node, failure.in_backward)
    if node.op == "raise":
        subject = f"{place.module or 'the step'} raised at {place.location}"
    else:
        subject = f"{'the backward pass of ' if failure.in_backward else ''}{place.text} failed"
    parts = [f"{subject}: {failure.error.rstrip('.')}"]
    if failure.operands:
        parts.append(f"Its inputs: {shortened(failure.operands, *_ROOM)}")
    devices = failure.operand_devices or {recording.nodes[i].device for i, _ in node.inputs}
    if devices - {recording.home_device}:
        parts += _strays(recording, {source for source, _ in node.inputs})
    yield diagnosis(recording, "failed", place, ". ".join(parts), causes=[failure.node])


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
