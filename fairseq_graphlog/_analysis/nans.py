"""Finds the op that made a NaN, or failing that an infinity, from clean inputs."""

from __future__ import annotations

from typing import Iterable

from .._graph import Finding, Kind, Status
from .._tape import Level, Role, Tape
from .walk import consumers_of
from .wording import culprit, finding_at

_WORDS = {Level.NAN: "a NaN", Level.INFINITE: "an infinity"}


def explain_nan(tape: Tape) -> Finding | None:
    """Follow what reached the loss or a gradient; a NaN that was masked away does no harm."""
    worst = max(
        (node.gradient_level or Level.ZERO for node in tape.nodes if node.kind is Kind.PARAMETER),
        default=Level.ZERO,
    )
    losses = [index for index, _ in tape.losses]
    if tape.failure is not None:  # a check in the model may have met the NaN first
        origin = _forward_origin(tape, range(len(tape.nodes)), Level.NAN)
        is_made = origin is not None and tape.nodes[origin].role is not Role.UNINITIALISED
        return _forward_finding(tape, origin, Level.NAN) if origin is not None and is_made else None
    for level in (Level.NAN, Level.INFINITE):
        origin = _forward_origin(tape, losses, level)
        if origin is not None:
            return _forward_finding(tape, origin, level)
        if worst >= level:
            return _backward_finding(tape, level)
    return None


def _forward_origin(tape: Tape, seeds: Iterable[int], level: Level) -> int | None:
    nodes = tape.nodes

    def is_spoiled(index: int) -> bool:
        return (nodes[index].value_level or Level.ZERO) >= level

    spoiled = set(filter(is_spoiled, seeds))
    pending = list(spoiled)
    origins = []
    while pending:
        index = pending.pop()
        sources = {source for source, _ in nodes[index].inputs if is_spoiled(source)}
        if not sources:
            origins.append(index)
        pending += sources - spoiled
        spoiled |= sources

    # Fresh memory may hold anything and a mask holds -inf, so blame those last.
    def order(index: int) -> tuple[bool, int]:
        return nodes[index].role is Role.UNINITIALISED or "fill" in nodes[index].op, index

    return min(origins, key=order, default=None)


def _forward_finding(tape: Tape, index: int, level: Level) -> Finding:
    node = tape.nodes[index]
    node.status = Status.NAN
    if node.kind is Kind.OP:
        place = culprit(tape, index, in_backward=False)
        message = f"{place.text} made {_WORDS[level]} from clean inputs in the forward pass"
        if node.role is Role.UNINITIALISED:
            message = f"{place.text} left {_WORDS[level]} in memory that was never written"
        elif level is Level.NAN:
            infinity = _forward_origin(tape, (source for source, _ in node.inputs), Level.INFINITE)
            if infinity is not None:
                origin = culprit(tape, infinity, in_backward=False).text
                message = (
                    f"{place.text} made a NaN in the forward pass, from the infinity of {origin}"
                )
        return finding_at(Status.NAN, place, message)
    reader = next(iter(consumers_of(tape.nodes)[index]), index)
    place = culprit(tape, reader, in_backward=False)
    name = node.parameter or "/".join(node.path) or node.name
    message = f"the {node.op} {name} already held {_WORDS[level]} when {place.text} read it"
    return finding_at(Status.NAN, place, message)


def _backward_finding(tape: Tape, level: Level) -> Finding:
    nodes = tape.nodes
    index = _backward_origin(tape, level)
    if index is None:  # it arose inside a checkpoint, whose weights get their gradients unseen
        spoiled = {i for i, node in enumerate(nodes) if (node.gradient_level or 0) >= level}
        readers = (i for i, node in enumerate(nodes) if any(s in spoiled for s, _ in node.inputs))
        index = max(readers, default=tape.losses[0][0])
    operands = [source for source, _ in nodes[index].inputs]
    origin = _forward_origin(tape, [index, *operands], level) if level is Level.NAN else None
    if origin is not None:  # masked on its way to the loss, but not on the way back
        return _forward_finding(tape, origin, level)
    nodes[index].status = Status.NAN
    place = culprit(tape, index)
    message = f"{place.text} made {_WORDS[level]} from clean gradients in the backward pass"
    if level is Level.NAN and nodes[index].gradient_level is Level.INFINITE:
        infinity = _forward_origin(tape, (loss for loss, _ in tape.losses), Level.INFINITE)
        infinity = _backward_origin(tape, Level.INFINITE) if infinity is None else infinity
        if infinity is not None:
            origin_text = culprit(tape, infinity).text
            message = (
                f"{place.text} made a NaN in the backward pass, from the infinity of {origin_text}"
            )
    return finding_at(Status.NAN, place, message)


def _backward_origin(tape: Tape, level: Level) -> int | None:
    steps = (step for step in tape.backward_steps if step.produced >= level > step.received)
    return next((step.node for step in steps), None)
