"""The boxes of a picture: opened down to a depth, with equal layers stacked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Hashable, Iterator

from ..._data.graph import BoxKind, GraphData, Kind, Status

_LAYOUT_ONLY = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "transpose", "permute"}
    | {"t", "T", "mT", "contiguous", "squeeze", "unsqueeze", "expand", "expand_as", "clone"}
    | {"to", "type", "type_as", "float", "half", "int", "long", "bool", "identity", "getitem"}
)
# A picture is of modules first, so boxes of plain ops open one level later.
_DEPTH_COST: dict[object, int] = {
    BoxKind.CONTAINER: 0,
    BoxKind.LOOP: 0,
    BoxKind.GROUP: 2,
    BoxKind.FUNCTION: 2,
}
_USUAL_DEPTHS = (2, 3, 4)


@dataclass(eq=False)
class Part:
    """A node, a closed box, or an open box with its parts."""

    label: str
    kind: BoxKind | Kind
    name: str = ""
    detail: str = ""
    parts: list[Part] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)  # all that it contains
    is_open: bool = False
    copies: int = 1
    status: Status = Status.OK

    def leaves(self) -> Iterator[Part]:
        if self.is_open:
            for part in self.parts:
                yield from part.leaves()
        else:
            yield self


def parts_by_scope(graph: GraphData) -> dict[str, Part]:
    scopes = {"": Part("", BoxKind.MODULE)}
    for index, node in enumerate(graph.nodes):
        *path, label = node.name.split("/")
        parent = scopes[""]
        parent.nodes.append(index)
        if node.kind in (Kind.INPUT, Kind.OUTPUT):  # each is drawn where it is used
            path, label = [], "/".join([*path[1:], label])
        for length in range(1, len(path) + 1):
            name = "/".join(path[:length])
            if name not in scopes:
                scopes[name] = _box(graph, name)
                parent.parts.append(scopes[name])
            parent = scopes[name]
            parent.nodes.append(index)
        label = node.op if node.kind is Kind.OP else label
        parent.parts.append(Part(label, node.kind, node.name, node.arguments, nodes=[index]))
    return scopes


def _box(graph: GraphData, name: str) -> Part:
    box = graph.boxes[name]
    info = graph.modules.get(box.module) if box.module is not None else None
    label = box.label.replace(" x", " × ") if box.kind is BoxKind.LOOP else box.label
    return Part(label, box.kind, name, info.type if info and box.kind is BoxKind.MODULE else "")


def usual_depth(box: Part) -> int:
    """Return the first depth at which the model's numbered layers come into view."""

    def shows_layers(part: Part, depth: int) -> bool:
        return depth > 0 and any(
            _is_numbered(each) or shows_layers(each, depth - _DEPTH_COST.get(each.kind, 1))
            for each in part.parts
        )

    return next((depth for depth in _USUAL_DEPTHS if shows_layers(box, depth)), _USUAL_DEPTHS[0])


def _is_numbered(part: Part) -> bool:
    return part.kind is BoxKind.MODULE and part.label.rpartition(".")[2].isdigit()


class Opener:
    def __init__(self, graph: GraphData) -> None:
        self.twins: dict[int, int] = {}  # from a node of a stacked layer to the first layer's
        self.skipped: set[int] = set()  # ops that only rearrange; arrows pass through them
        self._nodes = graph.nodes
        self._read = {source for node in graph.nodes for source, _ in node.inputs}

    def open(self, box: Part, depth: int) -> None:
        box.is_open = True
        box.parts = self._stack([part for part in box.parts if self._is_shown(part)], depth)
        for position, part in enumerate(box.parts):
            part.status = self._status(part)
            remaining = depth - _DEPTH_COST.get(part.kind, 1)
            if part.parts and remaining > 0 and self._is_worth_opening(part):
                self.open(part, remaining)
            if part.is_open and part.kind is BoxKind.CONTAINER and len(part.parts) == 1:
                part.parts[0].label = f"{part.label}.{part.parts[0].label}"
                box.parts[position] = part.parts[0]

    def _is_worth_opening(self, part: Part) -> bool:
        work = sum(self._nodes[index].kind is Kind.OP for index in part.nodes)
        return work > 1 or part.kind in (BoxKind.CONTAINER, BoxKind.LOOP)

    def _is_shown(self, part: Part) -> bool:
        node = self._nodes[part.nodes[0]]
        if part.kind is Kind.PARAMETER:
            return node.status in (Status.NOT_RUN, Status.NAN)
        if part.kind is Kind.OP and not node.status.is_fault:
            kinds = [self._nodes[source].kind for source, _ in node.inputs]
            only_rearranges = node.op in _LAYOUT_ONLY and kinds in ([Kind.OP], [Kind.INPUT])
            is_spare = part.nodes[0] not in self._read and Kind.PARAMETER not in kinds
            if not kinds or only_rearranges or is_spare:
                self.skipped.add(part.nodes[0])
                return False
        return part.kind not in (BoxKind.BOOKKEEPING, Kind.CONSTANT)

    def _status(self, part: Part) -> Status:
        nodes = [self._nodes[index] for index in part.nodes]
        statuses = {node.status for node in nodes if node.kind is not Kind.CONSTANT}
        worst = max(statuses, key=lambda status: status.rank, default=Status.OK)
        if worst.is_fault or statuses == {Status.NOT_RUN}:
            return worst
        return Status.FROZEN if statuses - {Status.NOT_RUN} == {Status.FROZEN} else Status.OK

    def _stack(self, parts: list[Part], depth: int) -> list[Part]:
        """Keep the first of each run of numbered layers that are alike and feed each other."""
        kept: list[Part] = []
        first_label = ""
        for previous, part in zip([None, *parts], parts):
            if previous is None or not self._is_next_copy(previous, part, max(depth - 1, 1)):
                kept.append(part)
                first_label = part.label
                continue
            first = kept[-1]
            by_name = {self._nodes[index].name[len(first.name) :]: index for index in first.nodes}
            for index in part.nodes:
                self.twins[index] = self._twin(self._nodes[index].name[len(part.name) :], by_name)
            first.copies += 1
            first.label = f"{first_label}–{part.label.rpartition('.')[2]}"
        return kept

    def _twin(self, name: str, by_name: dict[str, int]) -> int:
        """Return the op of that name, or else one in the nearest box that both layers have."""
        while name not in by_name:
            name = name.rpartition("/")[0]
            for other, index in by_name.items():
                if other.startswith(f"{name}/") and self._nodes[index].kind is not Kind.CONSTANT:
                    return index
        return by_name[name]

    def _is_next_copy(self, previous: Part, part: Part, depth: int) -> bool:
        if not (_is_numbered(part) and _is_numbered(previous)):
            return False
        sources = {source for index in part.nodes for source, _ in self._nodes[index].inputs}
        follows = not sources or not sources.isdisjoint(previous.nodes)
        return follows and self._form(part, depth) == self._form(previous, depth)

    def _form(self, part: Part, depth: int) -> Hashable:
        """Describe a part by its class and weights, and by its insides down to `depth`."""
        nodes = [self._nodes[index] for index in part.nodes]
        weights = sorted(str(node.shapes) for node in nodes if node.kind is Kind.PARAMETER)
        shown = [
            each for each in part.parts if isinstance(each.kind, BoxKind) or each.kind is Kind.OP
        ]
        inside = [
            (each.label, self._form(each, depth - 1))
            for each in shown
            if depth > 0 and each.kind is not BoxKind.BOOKKEEPING
        ]
        look = nodes[0].shapes[:1] if part.kind is Kind.OP else part.detail
        return look, self._status(part), tuple(weights), tuple(inside)
