"""Explains an exception in the step."""

from __future__ import annotations

from .._graph import Finding, Kind, Status
from .._tape import Failure, Tape
from .wording import culprit, finding_at, shortened


def explain_failure(tape: Tape, failure: Failure) -> Finding:
    node = tape.nodes[failure.node]
    node.status = Status.FAILED
    place = culprit(tape, failure.node, failure.in_backward)
    if node.op == "raise":
        subject = f"{place.module or 'the step'} raised at {place.source}"
    else:
        subject = f"{'the backward pass of ' if failure.in_backward else ''}{place.text} failed"
    parts = [f"{subject}: {failure.error.rstrip('.')}"]
    if failure.operands:
        parts.append(f"Its inputs: {shortened(failure.operands)}")
    if len(failure.operand_devices) > 1 or "device" in failure.error or "meta" in failure.error:
        parts += _strays(tape, {source for source, _ in node.inputs})
    return finding_at(Status.FAILED, place, ". ".join(parts))


def _strays(tape: Tape, operands: set[int]) -> list[str]:
    """Name the parameters and buffers that are on another device than the rest."""
    strays = [
        (index not in operands, node.parameter or f"{node.module}.{node.name}".lstrip("."), node)
        for index, node in enumerate(tape.nodes)
        if node.kind in (Kind.PARAMETER, Kind.CONSTANT) and node.module is not None
        if tape.home_device and node.device != tape.home_device
    ]
    strays.sort(key=lambda stray: (stray[0], stray[2].parameter is None))
    names = [f"{name} is on {node.device}" for _, name, node in strays]
    return [f"The rest is on {tape.home_device}, but {shortened(names)}"] if names else []
