"""A graph as a tree of the parts that a drawing may show."""

from __future__ import annotations

import collections
import math
import string
from dataclasses import dataclass, field
from typing import Iterable, Iterator

from ..._data.errors import InputError
from ..._data.findings import WARNING
from ..._data.graph import BoxKind, GraphData, Kind, Node, Status, lineage
from ..._data.metrics import FLOPS
from ..._view.totals import add_up

_LAYOUT_ONLY = frozenset(
    {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "transpose", "permute"}
    | {"t", "T", "mT", "contiguous", "squeeze", "unsqueeze", "expand", "expand_as", "clone"}
    | {"to", "type", "type_as", "float", "half", "int", "long", "bool", "identity", "getitem"}
)
_PACKING = frozenset({"cat", "concat", "stack", "chunk", "split"})


@dataclass(eq=False)
class Part:
    """An op, some weights, an input or output, or a box with its parts."""

    label: str
    kind: BoxKind | Kind
    name: str = ""  # of its node or its scope
    detail: str = ""
    module: str | None = None  # the one that it stands for
    nodes: list[int] = field(default_factory=list)  # all that it contains
    parts: list[Part] = field(default_factory=list)
    status: Status = Status.OK
    causes: tuple[int, ...] = ()  # the warnings that blame it or something in it
    parameters: int = 0
    flops: int = 0
    tied_to: tuple[str, ...] = ()
    # Only a figure's own copies of the parts have these.
    is_open: bool = False
    is_minor: bool = False  # left out unless it joins two paths
    copies: list[Part] = field(default_factory=list)  # all that it stands for, if several
    side_by_side: bool = False  # its copies don't feed each other

    @property
    def is_numbered(self) -> bool:
        return self.module is not None and stem(self.label) != self.label

    @property
    def is_lender(self) -> bool:
        """Tell whether it is a module that is never called, but whose weights are read."""
        return self.kind is Kind.PARAMETER and self.module is not None

    def walk(self) -> Iterator[Part]:
        """Yield this part, and all that show inside it."""
        yield self
        for part in self.parts if self.is_open else ():
            yield from part.walk()


class Tree:
    """All the parts of a graph. Figures share it, and don't change it."""

    def __init__(self, graph: GraphData) -> None:
        self.graph = graph
        self.totals = add_up(graph).modules
        self.scopes = {"": Part("", BoxKind.MODULE, module="")}
        self.skipped: set[int] = set()  # ops that arrows pass through
        self.readers: dict[int, list[int]] = collections.defaultdict(list)
        for index, node in enumerate(graph.nodes):
            for source, _ in node.inputs:
                self.readers[source].append(index)
            self._place(index, node)
        for box in reversed(self.scopes.values()):  # children before their parents
            self._describe(box)
            box.parts = self._visible(box)

    def box_of(self, module: str) -> Part:
        boxes = {box.module: box for box in reversed(self.scopes.values())}
        if module in boxes:
            return boxes[module]
        parent = next(each for each in lineage(module) if each in boxes)
        advice = f"try --module {parent}" if parent else "leave out --module"
        raise InputError(f"module {module!r} has no box of its own in this graph; {advice}")

    def is_worth_opening(self, box: Part) -> bool:
        """A module of one op says all there is while it is closed."""
        work = [part for part in box.parts if part.kind is not Kind.PARAMETER or part.is_lender]
        return len(work) > 1 or any(part.parts for part in work)

    def _ops(self, part: Part) -> list[int]:
        return [index for index in part.nodes if self.graph.nodes[index].kind is Kind.OP]

    def _place(self, index: int, node: Node) -> None:
        *path, label = node.name.split("/")
        if node.kind in (Kind.INPUT, Kind.OUTPUT):  # each is drawn where it is used
            path, label = [], "/".join([*path[1:], label])
        parent = self.scopes[""]
        parent.nodes.append(index)
        for step in path:
            name = f"{parent.name}/{step}" if parent.name else step
            if name not in self.scopes:
                box = self.graph.boxes[name]
                title = box.label.replace(" x", " × ") if box.kind is BoxKind.LOOP else box.label
                self.scopes[name] = Part(title, box.kind, name, module=box.module)
                parent.parts.append(self.scopes[name])
            parent = self.scopes[name]
            parent.nodes.append(index)
        label = node.op if node.kind is Kind.OP else label
        module = node.module if node.kind is Kind.MODULE else None
        parent.parts.append(Part(label, node.kind, node.name, node.arguments.text, module, [index]))

    def _visible(self, box: Part) -> list[Part]:
        parts, weights = [], []
        for part in box.parts:
            if part.kind is Kind.PARAMETER:
                weights += part.nodes
                continue
            if isinstance(part.kind, Kind):
                self._describe(part)
            if part.causes or not self._is_noise(part):
                parts.append(part)
            elif part.kind is not Kind.CONSTANT:
                self.skipped.update(self._ops(part))
        return [*map(self._describe, self._weights(box, weights)), *parts]

    def _is_noise(self, part: Part) -> bool:
        nodes = self.graph.nodes
        if part.kind is not Kind.OP:
            return part.kind in (BoxKind.BOOKKEEPING, Kind.CONSTANT)
        (index,) = part.nodes
        op, kinds = nodes[index].op, [nodes[source].kind for source, _ in nodes[index].inputs]
        if set(kinds) == {Kind.PARAMETER}:  # as when attention packs three biases into one
            return op in _PACKING or op in _LAYOUT_ONLY
        only_rearranges = op in _LAYOUT_ONLY and kinds in ([Kind.OP], [Kind.INPUT])
        is_spare = index not in self.readers and Kind.PARAMETER not in kinds
        return not kinds or only_rearranges or is_spare

    def _weights(self, box: Part, weights: list[int]) -> Iterator[Part]:
        """Gather weights by the module that lent them, or else by the op that reads them."""
        groups: dict[tuple[str | None, int], list[int]] = collections.defaultdict(list)
        nodes = self.graph.nodes
        for index in sorted(weights, key=lambda index: nodes[index].parameter or ""):
            owner = nodes[index].module
            is_lent = owner in self.totals and self.totals[owner].last_position < 0
            if is_lent and owner != box.module:
                groups[owner, -1].append(index)
            else:
                groups[None, min(self.readers.get(index, [-1]))].append(index)
        for (lender, _), group in groups.items():
            names = [lender] if lender else [nodes[i].name.rpartition("/")[2] for i in group]
            label = ", ".join(name.rpartition(".")[2] if lender else name for name in names)
            part = Part(label, Kind.PARAMETER, nodes[group[0]].name, module=lender, nodes=group)
            part.parameters = sum(
                math.prod(s) for i in group for s in nodes[i].shapes if s is not None
            )
            yield part

    def _describe(self, part: Part) -> Part:
        nodes = [self.graph.nodes[index] for index in part.nodes]
        blamed = {number for node in nodes for number in node.causes}
        part.causes = tuple(n for n in sorted(blamed) if self.graph.findings[n].level == WARNING)
        part.status = shared_status(node.status for node in nodes if node.kind is not Kind.CONSTANT)
        part.flops = int(sum(node.metrics.get(FLOPS.name, 0) for node in nodes))
        if part.module is not None:
            totals = self.totals[part.module]
            part.parameters, part.tied_to = totals.parameters, totals.tied_to
            if part.kind is not BoxKind.CONTAINER:
                part.detail = self.graph.modules[part.module].type
        return part


def stem(name: str) -> str:
    """Return a layer's name without its number."""
    return name.rstrip(string.digits)


def shared_status(statuses: Iterable[Status]) -> Status:
    """Return the worst fault, or else what all have in common."""
    found = set(statuses)
    worst = max(found, key=lambda status: status.rank, default=Status.OK)
    if worst.is_fault or found == {Status.NOT_RUN}:
        return worst
    return Status.FROZEN if found - {Status.NOT_RUN} == {Status.FROZEN} else Status.OK
