"""Describes each box and node of a graph as a part that a drawing may show."""

from __future__ import annotations

import collections
import math
import string
from dataclasses import dataclass, field
from typing import Iterable, Iterator, Mapping

from ..._data import families
from ..._data.findings import WARNING
from ..._data.graph import (
    RETURNED,
    Box,
    BoxKind,
    Child,
    Edge,
    GraphData,
    Kind,
    Shape,
    Status,
    lineage,
)
from ..._data.messages import InputError, numbers_in, without_numbers
from ..._data.metrics import FLOPS
from ..._data.walk import readers_of
from ..._view.marks import affected_by, marked_modules
from ..._view.totals import add_up, add_up_nodes
from ..crowding import grouped_children

LAYOUT_OPS = families.LAYOUT | families.INTEGER_CASTS | {"getitem"}
_PACKING_OPS = LAYOUT_OPS | families.JOINS | families.SPLITS


@dataclass(eq=False)
class Part:
    """An op, some weights, an input or output, or a box with its parts."""

    label: str
    kind: BoxKind | Kind
    detail: str = ""  # an op's arguments, or a module's class
    module: str | None = None  # the one that it stands for
    nodes: list[int] = field(default_factory=list)  # all that it contains
    box: Box | None = None
    parts: list[Part] = field(default_factory=list)
    status: Status = Status.OK
    causes: tuple[int, ...] = ()  # the warnings that blame it or something in it
    marks: tuple[int, ...] = ()  # the other warnings that are about it or a layer in it
    own_marks: tuple[int, ...] = ()  # those of them that are about itself
    # `Parts.set_totals` fills in these three.
    modules: list[str] = field(default_factory=list)  # all that its numbers cover
    parameters: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    tied_to: tuple[str, ...] = ()
    tensors: dict[Edge, Shape] = field(default_factory=dict)  # of a stub, which has no nodes
    call: int = 1  # which of its module's calls in one box it is
    is_back_edge: bool = False  # a state that a loop hands to its next pass
    # A figure sets these, on its own copies of the parts.
    is_open: bool = False
    is_minor: bool = False  # left out unless it joins two paths
    copies: list[Part] = field(default_factory=list)  # all that it stands for, if several
    side_by_side: bool = False  # its copies don't feed each other
    layers: int = 1  # how many stacked layers its numbers cover
    scope: str = ""  # the words for that, as in "each" or "in 6 layers"

    @property
    def flops(self) -> float:
        return self.metrics.get(FLOPS.name, 0)

    @property
    def is_root(self) -> bool:
        return self.kind is BoxKind.MODULE and self.module == ""

    @property
    def is_numbered(self) -> bool:
        """Tell whether it is a module such as `layers.3` or `fc1`."""
        return self.module is not None and stem(self.label) != self.label

    @property
    def is_uncalled_owner(self) -> bool:
        """Tell whether it is a module that is never called, but whose weights are read."""
        return self.kind is Kind.PARAMETER and self.module is not None

    @property
    def is_worth_opening(self) -> bool:
        """Tell whether it has more to show than one op and that op's weights."""
        work = [p for p in self.parts if p.kind is not Kind.PARAMETER or p.is_uncalled_owner]
        return len(work) > 1 or any(part.parts for part in work)

    def walk(self) -> Iterator[Part]:
        """Yield this part, and all that show inside it."""
        yield self
        for part in self.parts if self.is_open else ():
            yield from part.walk()


class Marks:
    """The warnings about each module and weight, by their positions among the findings.

    Outside a run, a warning that blames an op is left out: that op and the statuses show it.
    """

    def __init__(self, graph: GraphData) -> None:
        shown = set() if graph.run else {n for node in graph.nodes for n in node.causes}
        self.own: dict[str, set[int]] = collections.defaultdict(set)
        self.within: dict[str, set[int]] = collections.defaultdict(set)  # its own too
        for module, numbers in marked_modules(graph).items():
            self.own[module] = set(numbers) - shown
            for each in lineage(module):
                self.within[each] |= self.own[module]
        self.of_weights: dict[str | None, set[int]] = collections.defaultdict(set)
        for number, finding in enumerate(graph.findings):
            if finding.level == WARNING and number not in shown:
                for name in (finding.module, *affected_by(graph, finding)):
                    self.of_weights[name].add(number)


class Parts:
    """The part for each box and node of a graph. Figures share them, and don't change them."""

    def __init__(self, graph: GraphData) -> None:
        self.graph = graph
        self.breakdown = add_up(graph)
        self.totals = self.breakdown.modules
        self.marks = Marks(graph)
        self.readers = readers_of(graph.nodes)
        self.parents = graph.root.parents()
        self.hidden: set[int] = set()  # ops that are not drawn: arrows pass through them
        self._paths: collections.Counter[tuple[Kind, str]] = collections.Counter()
        self._parts: dict[Child, Part] = {i: self._node_part(i) for i in range(len(graph.nodes))}
        self._groups: dict[tuple[int, ...], Part] = {}  # by their nodes
        self.first_calls: dict[str, Box] = {}
        for box in reversed(graph.root.walk()):
            self._parts[box] = self._box_part(box)
            if box.module is not None:
                self.first_calls[box.module] = box
            calls: collections.Counter[str] = collections.Counter()
            for part in (each for each in self._parts[box].parts if each.kind is BoxKind.MODULE):
                calls[part.label] += 1
                part.call = calls[part.label]

    def __getitem__(self, child: Child) -> Part:
        """Return the part for a node, for a box, or for a group that is not in the graph."""
        if isinstance(child, int) or child in self._parts:
            return self._parts[child]
        group = self._box_part(child)
        return self._groups.setdefault(tuple(group.nodes), group)

    def output_shape(self, part: Part) -> Shape:
        """Return a module's main output or, of a later call, the one shape that leaves it."""
        module, nodes, inside = part.module or "", self.graph.nodes, set(part.nodes)
        if part.box is None or part.box is self.first_calls.get(module):
            return self.totals[module].shape
        readers = {each for index in inside for each in self.readers[index]} - inside
        edges = (edge for each in readers for edge in nodes[each].inputs if edge[0] in inside)
        made = (nodes[i].shapes[slot : slot + 1] for i, slot in edges if nodes[i].kind is Kind.OP)
        shapes = {shape for each in made for shape in each}
        return shapes.pop() if len(shapes) == 1 else None

    def of_module(self, module: str) -> Part:
        """Return the part for a module's first call."""
        boxes = self.first_calls
        if module in boxes:
            return self[boxes[module]]
        parent = next(each for each in lineage(module) if each in boxes)
        advice = f"try --module {parent}" if parent else "leave out --module"
        raise InputError(f"module {module!r} has no box of its own in this graph; {advice}")

    def grouped(self, part: Part, group_modules: bool = True) -> list[Part]:
        """Return the parts inside a part, grouped as TensorBoard's are if it is crowded."""
        if part.box is None:
            return part.parts
        children = grouped_children(self.graph, self.readers, part.box, group_modules=group_modules)
        return self._drawn([self[child] for child in children], part.module)

    def set_totals(self, part: Part, later: Mapping[int, list[int]] | None = None) -> None:
        """Give a part the numbers of all its copies.

        With `later`, which has the nodes of later layers that each drawn node stands for, they also
        cover its counterparts in the stacks around it.
        """
        nodes, copies = self.graph.nodes, part.copies or [part]
        members = {index for each in copies for index in each.nodes}
        modules = {each.module for each in copies if each.module is not None}
        if later:
            self._add_counterparts(part, later, members=members, modules=modules)
        part.modules = sorted(modules, key=numbers_in)
        is_box = bool(modules) or isinstance(part.kind, BoxKind)
        part.metrics = add_up_nodes(self.graph, sorted(members), part.modules, is_box=is_box)
        if modules:
            part.parameters = sum(self.totals[name].parameters for name in modules)
        elif part.box is None:  # weights, or a layer that is spread over several lists
            weights = (nodes[index] for index in members if nodes[index].kind is Kind.PARAMETER)
            shapes = (shape for each in weights for shape in each.shapes if shape is not None)
            part.parameters = sum(map(math.prod, shapes))

    def _add_counterparts(
        self, part: Part, later: Mapping[int, list[int]], *, members: set[int], modules: set[str]
    ) -> None:
        nodes, pattern = self.graph.nodes, without_numbers(part.module or "")
        for index in part.nodes:
            for other in later.get(index, ()):
                # An op that only later layers run has some other op for its twin.
                if part.module is None:
                    members.update([other] if nodes[other].op == nodes[index].op else ())
                    continue
                around = lineage(nodes[other].module or "")
                like = [name for name in around if without_numbers(name) == pattern]
                if like or nodes[other].module == nodes[index].module:
                    members.add(other)
                    modules.update(like)

    def _node_part(self, index: int) -> Part:
        node = self.graph.nodes[index]
        if node.is_back_edge:
            label = f"next {node.name or 'pass'}"  # up to release 0.2 it has no name
            return self._with_numbers(Part(label, node.kind, nodes=[index], is_back_edge=True))
        label = "/".join(node.path) or node.name or node.op
        label = result_label(label) if node.op == RETURNED else label
        if node.path:
            self._paths[node.kind, label] += 1
            if (count := self._paths[node.kind, label]) > 1:
                label += f"({count})"
        module = node.module if node.kind is Kind.MODULE else None
        part = Part(label, node.kind, node.arguments.text, module=module, nodes=[index])
        return self._with_numbers(part)

    def _box_part(self, box: Box) -> Part:
        label = box.label.replace(" x", " × ") if box.kind is BoxKind.LOOP else box.label
        inside = self._members(box)
        nodes = sorted(index for part in inside for index in part.nodes)
        parts = self._drawn(inside, box.module)
        part = Part(label, box.kind, module=box.module, nodes=nodes, box=box, parts=parts)
        if not part.is_worth_opening:  # so it says what it holds
            ops = (each.label for each in parts if each.kind is Kind.OP and each.label != label)
            part.detail = next(ops, "")
        return self._with_numbers(part)

    def _members(self, box: Box) -> list[Part]:
        """Return the parts for the graph's own boxes and nodes in a box, or in a group."""
        members = []
        for child in box.children:
            if isinstance(child, int) or child in self._parts:
                members.append(self._parts[child])
            else:
                members += self._members(child)
        return members

    def _drawn(self, inside: list[Part], module: str | None) -> list[Part]:
        """Return those of a box's parts that are drawn, with its parameters gathered first."""
        parts, weights = [], []
        for part in inside:
            if part.kind is Kind.PARAMETER:
                weights += part.nodes
            elif part.causes or part.marks or not self._is_noise(part):
                parts.append(part)
            else:
                self.hidden.update(i for i in part.nodes if self.graph.nodes[i].kind is Kind.OP)
        return [*map(self._with_numbers, self._weight_parts(weights, module)), *parts]

    def _is_noise(self, part: Part) -> bool:
        """Tell whether it is bookkeeping, a constant, or an op that says nothing of the model."""
        if part.kind is not Kind.OP:
            return part.kind in (BoxKind.BOOKKEEPING, Kind.CONSTANT)
        nodes, (index,) = self.graph.nodes, part.nodes
        op, kinds = nodes[index].op, [nodes[source].kind for source, _ in nodes[index].inputs]
        if set(kinds) == {Kind.PARAMETER}:  # as when attention packs three biases into one
            return op in _PACKING_OPS
        only_rearranges = op in LAYOUT_OPS and kinds in ([Kind.OP], [Kind.INPUT])
        is_unread = not self.readers[index] and Kind.PARAMETER not in kinds
        return not kinds or only_rearranges or is_unread

    def _weight_parts(self, weights: list[int], module: str | None) -> Iterator[Part]:
        """Gather weights by their owner if it is never called, or else by their first reader."""
        groups: dict[tuple[str | None, int], list[int]] = collections.defaultdict(list)
        nodes = self.graph.nodes
        for index in sorted(weights, key=lambda index: nodes[index].parameter or ""):
            owner = nodes[index].module
            if owner is not None and owner != module and self.totals[owner].last_position < 0:
                groups[owner, -1].append(index)
            else:
                groups[None, min(self.readers[index], default=-1)].append(index)
        for (owner, _), group in groups.items():
            label = owner.rpartition(".")[2] if owner else ", ".join(nodes[i].name for i in group)
            yield Part(label, Kind.PARAMETER, module=owner, nodes=group)

    def _with_numbers(self, part: Part) -> Part:
        """Fill in a part's status, causes and numbers, from its nodes and its module."""
        nodes = [self.graph.nodes[index] for index in part.nodes]
        blamed = {number for node in nodes for number in node.causes}
        part.causes = tuple(n for n in sorted(blamed) if self.graph.findings[n].level == WARNING)
        self._mark(part)
        part.status = _common_status(n.status for n in nodes if n.kind is not Kind.CONSTANT)
        self.set_totals(part)
        if part.module is not None:
            part.tied_to = self.totals[part.module].tied_to
            if part.kind is not BoxKind.CONTAINER:
                part.detail = self.graph.modules[part.module].type
        return part

    def _mark(self, part: Part) -> None:
        own, within = set(), {number for each in part.parts for number in each.marks}
        if part.module is not None:
            own = self.marks.own[part.module]
            within |= self.marks.within[part.module]
        elif part.kind is Kind.PARAMETER:
            weights = (self.graph.nodes[index].parameter for index in part.nodes)
            own = {number for name in weights for number in self.marks.of_weights[name]}
        part.own_marks = tuple(sorted(own.difference(part.causes)))
        part.marks = tuple(sorted((own | within).difference(part.causes)))


def _common_status(statuses: Iterable[Status]) -> Status:
    """Return the worst fault, or else what all have in common."""
    found = set(statuses)
    worst = max(found, key=lambda status: status.rank, default=Status.OK)
    if worst.is_fault or found == {Status.NOT_RUN}:
        return worst
    return Status.FROZEN if found - {Status.NOT_RUN} == {Status.FROZEN} else Status.OK


def result_label(name: str) -> str:
    """Return the label of what a module returned: `logits`, or `output 1 (attn)`."""
    return f"output {name}" if name[:1].isdecimal() else name


def stem(name: str) -> str:
    """Return a layer's name without its number."""
    return name.rstrip(string.digits)
