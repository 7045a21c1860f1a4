"""Names the tensors that enter and leave a box. A stub is a part that stands for one of them."""

from __future__ import annotations

import collections
from typing import Iterable

from ..._data.graph import Box, BoxKind, Child, Edge, Kind, Shape, enclosing
from ..._data.walk import reachable
from .arrows import Flow
from .parts import LAYOUT_OPS, Part, Parts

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
        label = label or next(variables, "")
        label = label or f"output of {self._name(self._producer(edge[0], around[0]), around)}"
        detail = f"to {', '.join(names)}" if names else ""
        return Part(label, Kind.OUTPUT, detail, tensors=self._shapes([edge]))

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
