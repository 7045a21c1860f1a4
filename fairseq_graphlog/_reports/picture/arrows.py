"""The arrows between the parts of a figure, and the *stubs* at which they enter and leave it."""

from __future__ import annotations

import collections
from typing import Dict, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

from ..._data.graph import RETURNED, Box, BoxKind, Child, Edge, Kind, Shape, enclosing
from ..._data.walk import reachable
from .layers import NOWHERE, Twin, drawn_node
from .parts import LAYOUT_OPS, Part, Parts, result_label

# By all arrows together. Graphviz's time grows with about the square of it, as in a dense block.
_MAX_SKIPPED_ROWS = 700
_NEAR = 3  # rows, as a residual skips


class Arrow(NamedTuple):
    """What flows from one part to another."""

    shape: Shape
    leads_back: bool = False  # to the next pass of a loop
    is_mask: bool = False

    @property
    def style(self) -> str:
        return "back" if self.leads_back else "mask" if self.is_mask else ""


Arrows = Dict[Tuple[Part, Part], Arrow]


class Flow:
    """What each node reads, seen through the ops that are not drawn."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._nodes = parts.graph.nodes
        # For a reader and its source, the `identity` that their edge is drawn through.
        self._detours: dict[tuple[int, int], int] = {}
        for index, node in enumerate(self._nodes):
            if node.op == "identity" and node.kind is Kind.OP and node.inputs:
                self._add_detours(index, node.inputs[0][0])
        # The output that names each of the model's results. The criterion reads it from there.
        ends = ((i, node) for i, node in enumerate(self._nodes) if node.kind is Kind.OUTPUT)
        self.results = {e: i for i, node in ends if node.op == RETURNED for e in node.inputs}
        self.readers: list[list[tuple[int, int]]] = [[] for _ in self._nodes]  # each with a slot
        for index in range(len(self._nodes)):
            for source, slot in self.inputs(index):
                self.readers[source].append((index, slot))

    def inputs(self, reader: int) -> list[Edge]:
        """Return the edges into a node, as they are drawn."""
        detours, edges = self._detours, self._nodes[reader].inputs
        return [(detours[reader, s], 0) if (reader, s) in detours else (s, n) for s, n in edges]

    def arrows(
        self, shown: Mapping[int, Part], twins: Mapping[int, Twin], outputs: Mapping[Edge, Part]
    ) -> Arrows:
        """Return the arrows of a figure. `shown` has the closed part that each node is drawn in."""
        arrows: Arrows = {}
        for target in sorted({*(index for index in shown if shown[index].nodes), *twins}):
            for source, arrow in self._sources(
                target, self._nodes[target].inputs, shown, twins=twins
            ):
                start, end = map(shown.get, _drawn_ends(source, target, twins))
                if start is None or end is None:
                    continue
                is_weight = self._nodes[source].kind in (Kind.PARAMETER, Kind.CONSTANT)
                if is_weight and start.kind not in (Kind.PARAMETER, Kind.CONSTANT):
                    continue  # a tied weight, which the label names
                if start is not end or (source == target and start.kind is Kind.OP):
                    back = source >= target and not is_weight and bool(start.nodes)
                    back = back and self._nodes[source].kind is not Kind.OUTPUT
                    shape = None if is_weight else arrow.shape
                    add_arrow(arrows, (start, end), Arrow(shape, back, arrow.is_mask))
        for edge, stub in outputs.items():
            for source, arrow in self._sources(NOWHERE, [edge], shown, twins=twins):
                if start := shown.get(drawn_node(source, twins)):
                    add_arrow(arrows, (start, stub), arrow)
        return arrows

    def _sources(
        self,
        target: int,
        edges: Sequence[Edge],
        shown: Mapping[int, Part],
        *,
        twins: Mapping[int, Twin],
    ) -> Iterator[tuple[int, Arrow]]:
        """Yield the nearest drawn nodes that these edges come from, with what arrives from each."""
        pending: list[tuple[int, Sequence[Edge], Arrow | None]] = [(target, edges, None)]
        visited = set()
        while pending:
            reader, edges, arriving = pending.pop()
            for source, slot in edges:
                node = self._nodes[source]
                is_mask = node.dtypes[slot : slot + 1] == ("bool",)
                arrow = arriving or Arrow(node.shape_of(slot))
                arrow = arrow._replace(is_mask=True) if is_mask else arrow
                result = self.results.get((source, slot), -1)
                source = self._detours.get((reader, source), source)
                is_outside = self._nodes[reader].module is None and source < reader != result
                source = result if is_outside and result in shown else source
                drawn = drawn_node(source, twins)
                if drawn in shown or drawn not in self._parts.hidden:
                    yield source, arrow
                elif source not in visited:
                    visited.add(source)
                    pending.append((source, self._nodes[source].inputs, arrow))

    def _add_detours(self, identity: int, source: int) -> None:
        """Draw all that the next module reads of a tensor from the `identity` that returned it.

        If the caller kept the tensor too, the graph gives that node only the next reader.
        """
        readers, parents = self._parts.readers, self._parts.parents
        caller = parents.get(parents[identity], parents[identity])
        around = enclosing(parents, min(readers[identity], default=identity))
        scope = next((box for box in around if parents.get(box) is caller), None)
        for reader in readers[source]:
            if reader > identity and scope and scope in enclosing(parents, reader):
                self._detours[reader, source] = identity


def _drawn_ends(source: int, target: int, twins: Mapping[int, Twin]) -> tuple[int, int]:
    """Move both ends of an edge into the first layer of their stacks."""
    while target in twins:
        if source in twins[target].stack:
            return NOWHERE, NOWHERE  # within a later layer, or from the one before, as "× N" says
        target = twins[target].node
    return drawn_node(source, twins), target


def add_arrow(arrows: Arrows, ends: tuple[Part, Part], arrow: Arrow) -> None:
    """Add an arrow. Of several tensors between two parts, it shows activations before a mask."""
    both = arrows.get(ends, arrow), arrow
    arrows[ends] = min(both, key=lambda x: (x.leads_back, x.is_mask, -len(x.shape or ())))


def bypass(arrows: Arrows, parts: Iterable[Part]) -> None:
    """Lead the arrows straight past each of these parts, unless it joins two paths."""
    starts: dict[Part, dict[Part, None]] = collections.defaultdict(dict)
    ends: dict[Part, dict[Part, None]] = collections.defaultdict(dict)
    for start, end in arrows:
        starts[end][start] = ends[start][end] = None
    minor = dict.fromkeys(parts)
    for part in minor:
        into = {start: arrows[start, part] for start in starts[part]}
        out = {end: arrows[part, end] for end in ends[part]}
        values = sum(not arrow.is_mask for arrow in into.values())
        joins = values > 1 and not all(arrow.is_mask for arrow in out.values())
        if joins or any(arrow.leads_back for arrow in (*into.values(), *out.values())):
            continue
        for end in out:
            del arrows[part, end], starts[end][part]
        for start, before in into.items():
            del arrows[start, part], ends[start][part]
            if (
                before.is_mask
                and values
                and any(arrows[start, end].is_mask and end not in minor for end in ends[start])
            ):
                continue  # the mask shows elsewhere
            for end, after in out.items():
                is_mask = before.is_mask or after.is_mask
                shape = before.shape if before.is_mask and values else after.shape
                add_arrow(arrows, (start, end), after._replace(shape=shape, is_mask=is_mask))
                starts[end][start] = ends[start][end] = None


def thin_out(arrows: Arrows) -> int:
    """If there are too many to lay out, drop the long arrows that a path implies; count them."""
    spans = skipped_rows(arrows)
    if sum(spans.values()) <= _MAX_SKIPPED_ROWS:
        return 0
    bit = {part: 1 << n for n, part in enumerate({part: None for ends in spans for part in ends})}
    reached: dict[Part, int] = collections.defaultdict(int)  # each as a set of bits
    beyond: dict[Part, int] = collections.defaultdict(int)  # two arrows on, or more
    for start, end in reversed(spans):
        beyond[start] |= reached[end]
        reached[start] |= reached[end] | bit[end]
    implied = [(a, b) for (a, b), span in spans.items() if span > _NEAR and beyond[a] & bit[b]]
    for ends in implied:
        del arrows[ends]
    return len(implied)


def skipped_rows(arrows: Arrows) -> dict[tuple[Part, Part], int]:
    """Return how many rows each forward arrow passes, from the top of the figure down."""
    row = rows(arrows)
    forward = [ends for ends, arrow in arrows.items() if not arrow.leads_back]
    forward.sort(key=lambda ends: row[ends[0]])
    return {(start, end): max(row[end] - row[start] - 1, 0) for start, end in forward}


def rows(arrows: Arrows) -> dict[Part, int]:
    """Estimate in which row Graphviz will put each part."""
    ends_of = collections.defaultdict(list)
    waiting: collections.Counter[Part] = collections.Counter()
    for (start, end), arrow in arrows.items():
        if not arrow.leads_back:
            ends_of[start].append(end)
            waiting[end] += 1
    order = [part for part in ends_of if not waiting[part]]
    row: dict[Part, int] = collections.defaultdict(int)
    for start in order:
        for end in ends_of[start]:
            row[end] = max(row[end], row[start] + 1)
            waiting[end] -= 1
            if not waiting[end]:
                order.append(end)
    for part in reversed(order):  # each sinks to just above its first reader
        row[part] = min((row[end] - 1 for end in ends_of[part]), default=row[part])
    return row


_MOST_READERS = 2  # that an output's stub names; more would not fit on its one line


class Stubs:
    """Makes the stubs of one graph's boxes."""

    def __init__(self, parts: Parts, flow: Flow) -> None:
        self._parts, self._flow = parts, flow
        self._nodes = parts.graph.nodes
        # For a node, the first calls of modules that were given it, and under which names.
        self._passed: dict[int, dict[Box, list[str]]] = collections.defaultdict(dict)
        for module, box in sorted(parts.first_calls.items()):  # outer ones first
            for name, index in parts.graph.modules[module].inputs.items():
                self._passed[index].setdefault(box, []).append(name)

    def inputs(self, top: Part) -> dict[int, Part]:
        """Return a stub for each node outside a box whose values the box reads."""
        inside = set(top.nodes)
        edges: dict[int, dict[Edge, None]] = collections.defaultdict(dict)
        for index in top.nodes:
            for edge in self._flow.inputs(index):
                if edge[0] not in inside and self._nodes[edge[0]].kind in (Kind.OP, Kind.INPUT):
                    edges[edge[0]][edge] = None
        around = self._around(top)
        return {source: self._input(tuple(edges[source]), around) for source in edges}

    def outputs(self, top: Part) -> dict[Edge, Part]:
        """Return a stub for each tensor of a box that is read outside it."""
        inside = set(top.nodes)
        readers = collections.defaultdict(list)
        for index in top.nodes:
            for reader, slot in self._flow.readers[index]:
                if reader not in inside and self._nodes[index].kind is Kind.OP:
                    readers[index, slot].append(reader)
        around = self._around(top)
        return {edge: self._output(edge, readers[edge], around) for edge in readers}

    def _input(self, edges: tuple[Edge, ...], around: list[Box]) -> Part:
        source = edges[0][0]
        producer = self._producer(source)
        node, origin = self._nodes[producer], self._name(producer, around)
        argument = self._argument(source, around)
        if not argument and edges[0] in self._flow.results and len(edges) == 1:
            argument = self._parts[self._flow.results[edges[0]]].label
        argument = argument or self._returned(edges[0], self._visible(source, around))
        if self._parts[producer].is_back_edge:
            label, detail = node.name or argument or "state", "from the previous pass"
        elif argument:
            label, detail = argument, f"from {origin}" if argument != origin else ""
        elif node.kind is not Kind.OP:
            label, detail = origin, ""
        else:
            is_module = self._parts[self._visible(producer, around)].module is not None
            line = "" if is_module else node.source.rpartition("/")[2]
            label, detail = f"output of {origin}", line
        return Part(label, Kind.INPUT, detail, tensors=self._shapes(edges))

    def _output(self, edge: Edge, readers: list[int], around: list[Box]) -> Part:
        def onward(index: int) -> Iterable[int]:
            return self._parts.readers[index] if self._only_passes_on(index) else ()

        ends = [i for i in sorted(reachable(readers, onward)) if not self._only_passes_on(i)]
        results = [i for i in ends if self._nodes[i].kind is Kind.OUTPUT]
        label = ", ".join(self._parts[i].label for i in results)
        back_edges = [i for i in ends if self._parts[i].is_back_edge]
        names = ["the next pass"] if back_edges else []
        names += {
            self._name(i, around): None for i in ends if i not in results and i not in back_edges
        }
        if len(names) > _MOST_READERS:
            names[_MOST_READERS:] = [f"{len(names) - _MOST_READERS} more"]
        inner = [i for i, slot in self._flow.readers[edge[0]] if slot == edge[1]]
        variables = (
            self._nodes[i].name for i in (*back_edges, *inner) if self._parts[i].is_back_edge
        )
        label = label or next(variables, "") or self._returned(edge, around[0])
        label = label or f"output of {self._name(self._producer(edge[0], around[0]), around)}"
        detail = f"to {', '.join(names)}" if names else ""
        return Part(label, Kind.OUTPUT, detail, tensors=self._shapes([edge]))

    def _returned(self, edge: Edge, box: Child) -> str:
        """Return the name under which a module's first call returned a tensor, or ""."""
        module = None if isinstance(box, int) else box.module
        results = {} if module is None else self._parts.graph.modules[module].outputs
        return next((result_label(name) for name in results if results[name] == edge), "")

    def _shapes(self, edges: Iterable[Edge]) -> dict[Edge, Shape]:
        return {(i, n): self._nodes[i].shape_of(n) for i, n in edges}

    def _around(self, top: Part) -> list[Box]:
        """Return the graph's own box that has all of a part's nodes, and the boxes around it."""
        parents = self._parts.parents
        if top.box in parents:
            return [top.box, *enclosing(parents, top.box)]
        last = set(enclosing(parents, top.nodes[-1]))  # a group, which is not in the graph
        return [box for box in enclosing(parents, top.nodes[0]) if box in last]

    def _argument(self, source: int, around: list[Box]) -> str:
        """Return what the nearest module around calls a tensor, or else one just inside."""
        node = self._nodes[source]
        passed = self._passed[source]
        if node.op == "identity" and node.inputs:  # the same tensor, from before an idle module
            passed = {**self._passed[node.inputs[0][0]], **passed}
        if len(node.shapes) > 1:  # which of its outputs a module was given is not known
            return ", ".join(passed.get(around[0], ()))
        boxes = [box for box in around if box in passed]
        if not boxes and around[0].kind is not BoxKind.MODULE and node.kind is Kind.OP:
            boxes = [box for box in passed if around[0] in enclosing(self._parts.parents, box)]
            if self._parts[self._visible(self._producer(source), around)].module is not None:
                return ""  # a module's name says more than an inner `input` does
        return ", ".join(passed[boxes[0]]) if boxes else ""

    def _only_passes_on(self, index: int) -> bool:
        node = self._nodes[index]
        is_minor = node.op in LAYOUT_OPS or node.op == "identity"
        return is_minor and len(node.inputs) == 1 and node.inputs[0][0] < index

    def _producer(self, index: int, within: Box | None = None) -> int:
        """Follow a tensor back through the ops that only reshape it, and that `within` hides."""
        parents, hidden = self._parts.parents, self._parts.hidden
        while self._only_passes_on(index):
            source = self._nodes[index].inputs[0][0]
            if within and not (index in hidden and within in enclosing(parents, source)):
                break
            index = source
        return index

    def _visible(self, index: int, around: list[Box]) -> Child:
        """Return the outermost module or function that has a node and is not one of `around`."""
        boxes = [box for box in enclosing(self._parts.parents, index) if box not in around]
        for kind in (BoxKind.MODULE, BoxKind.FUNCTION, BoxKind.GROUP):
            if found := [box for box in boxes if box.kind is kind]:
                return found[-1]
        return index

    def _name(self, index: int, around: list[Box]) -> str:
        """Name a node as it is seen from a box: a module without the path that both share."""
        part = self._parts[self._visible(index, around)]
        if part.module is None:
            return part.label
        shared = next((b.module for b in around if part.module.startswith(f"{b.module}.")), "")
        name = part.module[len(shared) + 1 :] if shared else part.module
        return part.module if name[:1].isdecimal() else name
