"""The tree of boxes that a graph is drawn in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Iterator, NamedTuple, Sequence, Union

from .._data.graph import SLOTS, BoxKind, Kind, Node


@dataclass(eq=False, **SLOTS)
class Box:
    """A scope of the drawing, with what lies directly in it."""

    label: str
    kind: BoxKind
    children: list[Box | int] = field(default_factory=list)  # boxes and node indices
    module: str | None = None
    holds_model: bool = False  # it is, or contains, one of the model's modules


Child = Union[Box, int]


class Waypoint(NamedTuple):
    """A box that may be shared with other children."""

    label: str
    kind: BoxKind
    module: str | None = None


class Routed(NamedTuple):
    """A child, and the boxes that should lie between it and the scope it ran in."""

    route: tuple[Waypoint, ...]
    child: Child


def leaves(child: Child) -> list[int]:
    if isinstance(child, int):
        return [child]
    return [each for box in boxes_under(child) for each in box.children if isinstance(each, int)]


def boxes_under(box: Box) -> Iterator[Box]:
    pending = [box]
    while pending:
        current = pending.pop()
        yield current
        pending += [child for child in reversed(current.children) if isinstance(child, Box)]


def holds_model(child: Child) -> bool:
    return isinstance(child, Box) and child.holds_model


def held_tensor_of(nodes: Sequence[Node], op: Node) -> int | None:
    """Return the buffer or attribute that is this op's only input, such as a cached mask."""
    if len(op.inputs) != 1:
        return None
    index = op.inputs[0][0]
    is_held = nodes[index].kind is Kind.CONSTANT and not nodes[index].source
    return index if is_held else None
