"""What a picture shows: its parts, and the arrows between them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator, NamedTuple

from ..._data.errors import InputError
from ..._data.graph import GraphData, Kind, Shape, Status, lineage
from .parts import Opener, Part, parts_by_scope, usual_depth


class Arrow(NamedTuple):
    shape: Shape
    leads_back: bool  # to the next pass of a loop


@dataclass
class Figure:
    parts: list[Part]
    arrows: dict[tuple[Part, Part], Arrow]


def compose(graph: GraphData, depth: int | None, module: str | None = None) -> Figure:
    top = parts_by_scope(graph)[_scope_of(graph, module) if module else ""]
    opener = Opener(graph)
    opener.open(top, depth or usual_depth(top))
    top.label = module or ""
    shown = {index: leaf for leaf in top.leaves() for index in leaf.nodes}
    parts = [top, *_add_surroundings(graph, top, shown)] if module else top.parts

    def stand_in(index: int) -> int:
        while index in opener.twins:
            index = opener.twins[index]
        return index

    arrows: dict[tuple[Part, Part], Arrow] = {}
    for target in range(len(graph.nodes)):
        end = shown.get(stand_in(target))
        for source, shape in _sources(graph, target, opener) if end is not None else ():
            start = shown.get(stand_in(source))
            if start is None or end is None or start is end or not (start.nodes or end.nodes):
                continue
            if source < target and stand_in(source) >= stand_in(target) and target in opener.twins:
                continue  # from one layer of a stack to the next, which "× N" says
            known = arrows.get((start, end))
            # Of several tensors on one arrow, the activations say more than their mask.
            if known is None or len(shape or ()) > len(known.shape or ()):
                arrows[start, end] = Arrow(shape, source > target)
    _drop_loose_ends(parts, {part for ends in arrows for part in ends})
    return Figure(parts, arrows)


def _sources(graph: GraphData, index: int, opener: Opener) -> Iterator[tuple[int, Shape]]:
    """Yield what a node reads, with the shape in which it arrives."""
    nodes = graph.nodes
    pending = [(s, (*nodes[s].shapes[slot : slot + 1], None)[0]) for s, slot in nodes[index].inputs]
    visited = set()
    while pending:
        source, shape = pending.pop()
        twin = opener.twins.get(source, source)
        if twin in opener.skipped and source not in visited:
            visited.add(source)
            pending += [(earlier, shape) for earlier, _ in nodes[source].inputs]
        elif nodes[source].kind in (Kind.OP, Kind.INPUT) or nodes[source].status is Status.NAN:
            yield source, shape


def _drop_loose_ends(parts: list[Part], connected: set[Part]) -> None:
    """Leave out the ops and inputs that no arrow touches, such as a batch's `id`."""
    for part in parts:
        if part.is_open:
            _drop_loose_ends(part.parts, connected)
            part.is_open = bool(part.parts)
    parts[:] = [
        part
        for part in parts
        if part in connected or part.kind not in (Kind.OP, Kind.INPUT) or part.status.is_fault
    ]


def _scope_of(graph: GraphData, module: str) -> str:
    for name, box in graph.boxes.items():
        if box.module == module:
            return name
    boxed = {"", *(box.module for box in graph.boxes.values())}
    parent = next(each for each in lineage(module) if each in boxed)
    advice = f"try --module {parent}" if parent else "leave out --module"
    raise InputError(f"module {module!r} has no box of its own in this graph; {advice}")


def _add_surroundings(graph: GraphData, top: Part, shown: dict[int, Part]) -> list[Part]:
    """Return stubs for what flows into and out of one module."""
    inside = set(top.nodes)
    stubs = []
    leaving = Part("output", Kind.OUTPUT)
    for index, node in enumerate(graph.nodes):
        for source, _ in node.inputs:
            origin = graph.nodes[source]
            if origin.kind not in (Kind.OP, Kind.INPUT):
                continue
            if source in inside and index not in inside:
                shown[index] = leaving
            elif index in inside and source not in inside and source not in shown:
                label = origin.name.partition("/")[2] if origin.kind is Kind.INPUT else "input"
                detail = "" if origin.kind is Kind.INPUT else f"from {origin.name}"
                shown[source] = Part(label, Kind.INPUT, detail=detail)
                stubs.append(shown[source])
    return [*stubs, leaving] if leaving in shown.values() else stubs
