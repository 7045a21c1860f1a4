"""Chooses what a picture shows: the boxes down to a depth, with equal layers stacked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Hashable, Iterator

from .._graph import BoxKind, GraphData, Kind, Node, Shape, Status, lineage

_UNCOUNTED = (BoxKind.CONTAINER, BoxKind.LOOP)  # opening these costs no depth


class UnknownModuleError(Exception):
    """The message says why, in one line."""


@dataclass(eq=False)
class Part:
    """A node, a closed box, or an open box with its parts."""

    label: str
    kind: BoxKind | Kind
    detail: str = ""
    parts: list[Part] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)  # all that it contains
    is_open: bool = False
    copies: int = 1
    status: Status = Status.OK

    def leaves(self) -> Iterator[Part]:
        if not self.is_open:
            yield self
        for part in self.parts if self.is_open else ():
            yield from part.leaves()


@dataclass
class Figure:
    parts: list[Part]
    edges: dict[tuple[Part, Part], Shape]


def compose(graph: GraphData, depth: int, module: str | None = None) -> Figure:
    scopes = _scopes(graph)
    top = scopes[_scope_of(graph, module) if module else ""]
    twins: dict[int, int] = {}  # from a node of a stacked layer to the same in the first layer
    _open(graph, top, depth, twins)
    shown = {index: leaf for leaf in top.leaves() for index in leaf.nodes}
    parts = [top] if module else top.parts
    if module:
        parts += _surroundings(graph, set(top.nodes), shown)
    edges: dict[tuple[Part, Part], Shape] = {}
    for index, node in enumerate(graph.nodes):
        for source, slot in node.inputs:
            ends = [shown.get(_first_twin(each, twins)) for each in (source, index)]
            is_hidden = graph.nodes[source].kind in (Kind.PARAMETER, Kind.CONSTANT)
            if is_hidden or ends[0] is None or ends[1] is None or ends[0] is ends[1]:
                continue
            joins_stubs = not (ends[0].nodes or ends[1].nodes)
            if joins_stubs or _links_copies(source, index, twins):
                continue
            shapes = graph.nodes[source].shapes
            shape = shapes[slot] if slot < len(shapes) else None
            known = edges.get((ends[0], ends[1]))
            # Of several tensors on one arrow, the activations say more than their mask.
            is_richer = known is None or (shape is not None and len(shape) > len(known))
            edges[ends[0], ends[1]] = shape if is_richer else known
    return Figure(parts, edges)


def _scopes(graph: GraphData) -> dict[str, Part]:
    scopes = {"": Part("", BoxKind.MODULE)}
    for index, node in enumerate(graph.nodes):
        *path, label = node.name.split("/")
        parent = scopes[""]
        parent.nodes.append(index)
        for length in range(1, len(path) + 1):
            name = "/".join(path[:length])
            if name not in scopes:
                box = graph.boxes[name]
                info = graph.modules.get(box.module) if box.module is not None else None
                detail = info.type if info and box.kind is BoxKind.MODULE else ""
                scopes[name] = Part(box.label.replace("loop x", "loop × "), box.kind, detail)
                parent.parts.append(scopes[name])
            parent = scopes[name]
            parent.nodes.append(index)
        label = label.partition("#")[0] if node.kind is Kind.OP else label
        parent.parts.append(Part(label, node.kind, node.arguments, nodes=[index]))
    return scopes


def _scope_of(graph: GraphData, module: str) -> str:
    for name, box in graph.boxes.items():
        if box.module == module:
            return name
    if module not in graph.modules:
        parent = next(each for each in lineage(module) if each in graph.modules)
        known = [name for name in graph.modules if name and name.rpartition(".")[0] == parent]
        hint = f"; {parent or 'the model'} has {', '.join(known[:12])}" if known else ""
        raise UnknownModuleError(f"unknown module {module!r}{hint}")
    boxed = {"", *(box.module for box in graph.boxes.values())}
    parent = next(each for each in lineage(module) if each in boxed)
    advice = f"try --module {parent}" if parent else "leave out --module"
    raise UnknownModuleError(f"module {module!r} has no box of its own in this graph; {advice}")


def _open(graph: GraphData, box: Part, depth: int, twins: dict[int, int]) -> None:
    box.is_open = True
    box.parts = _stack(graph, [part for part in box.parts if _is_shown(graph, part)], twins)
    for part in box.parts:
        ops = [graph.nodes[index] for index in part.nodes]
        is_batch = all(node.kind in (Kind.INPUT, Kind.OUTPUT) for node in ops)
        remaining = depth - (part.kind not in _UNCOUNTED and not is_batch)
        work = sum(node.kind is Kind.OP for node in ops)
        is_worth_opening = work > 1 or is_batch or part.kind in _UNCOUNTED
        if part.parts and remaining > 0 and is_worth_opening:
            _open(graph, part, remaining, twins)
            part.is_open = bool(part.parts)
        part.status = _status(ops)


def _is_shown(graph: GraphData, part: Part) -> bool:
    if part.kind is Kind.PARAMETER:
        return graph.nodes[part.nodes[0]].status is Status.NOT_RUN
    return part.kind not in (BoxKind.BOOKKEEPING, Kind.CONSTANT)


def _status(nodes: list[Node]) -> Status:
    statuses = {node.status for node in nodes if node.kind is not Kind.CONSTANT}
    worst = max(statuses, key=lambda status: status.rank, default=Status.OK)
    if worst.is_fault or statuses == {Status.NOT_RUN}:
        return worst
    return Status.FROZEN if statuses - {Status.NOT_RUN} == {Status.FROZEN} else Status.OK


def _stack(graph: GraphData, parts: list[Part], twins: dict[int, int]) -> list[Part]:
    """Keep the first of each run of numbered layers that are built alike and follow each other."""
    kept: list[Part] = []
    first_label = ""
    for previous, part in zip([None, *parts], parts):
        if previous is None or not _is_next_copy(graph, previous, part):
            kept.append(part)
            first_label = part.label
            continue
        first = kept[-1]
        twins.update(zip(_structure(graph, part), _structure(graph, first)))
        first.copies += 1
        first.label = f"{first_label}–{part.label.rpartition('.')[2]}"
    return kept


def _is_next_copy(graph: GraphData, previous: Part, part: Part) -> bool:
    number = part.label.rpartition(".")[2]
    if not (part.kind is previous.kind is BoxKind.MODULE and number.isdigit()):
        return False
    if part.detail != previous.detail or _form(graph, part) != _form(graph, previous):
        return False
    before = set(previous.nodes)
    sources = {source for index in part.nodes for source, _ in graph.nodes[index].inputs}
    return not sources.isdisjoint(before) or not sources


def _structure(graph: GraphData, part: Part) -> list[int]:
    return [index for index in part.nodes if graph.nodes[index].kind is not Kind.CONSTANT]


def _form(graph: GraphData, part: Part) -> list[Hashable]:
    nodes = [graph.nodes[index] for index in _structure(graph, part)]
    return [(node.op, node.shapes[:1], node.status, node.repeats) for node in nodes]


def _first_twin(index: int, twins: dict[int, int]) -> int:
    while index in twins:
        index = twins[index]
    return index


def _links_copies(source: int, target: int, twins: dict[int, int]) -> bool:
    """Tell whether an edge leads from one layer of a stack to another, which "× N" says."""
    return _first_twin(source, twins) >= _first_twin(target, twins) and source < target


def _surroundings(graph: GraphData, inside: set[int], shown: dict[int, Part]) -> list[Part]:
    """Return stubs for what flows into and out of one module."""
    stubs = []
    leaving = Part("output", Kind.OUTPUT)
    for index, node in enumerate(graph.nodes):
        for source, _ in node.inputs:
            origin = graph.nodes[source]
            is_data = origin.kind in (Kind.OP, Kind.INPUT)
            if index in shown and index in inside and source not in inside and is_data:
                if source not in shown:
                    label = origin.name.rpartition("/")[2]
                    from_module = origin.kind is Kind.OP and origin.module
                    shown[source] = Part(f"from {origin.module}" if from_module else label, Kind.INPUT)
                    stubs.append(shown[source])
            elif source in inside and index not in inside and is_data:
                shown[index] = leaving
    return stubs + [leaving] * (leaving in shown.values())
