"""Finds repeated layers, and replaces each run of them in a figure by a *stack*.

A stack is drawn as its first layer, marked `layers.0–5 × 6`. The page's table folds rows likewise.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Callable, Container, Hashable, Iterator, Mapping, NamedTuple, Sequence

from ..._data.graph import BoxKind, Kind, enclosing
from ..._data.identity import KeyMaker, OpKey, align
from ..._data.messages import name_range, without_numbers
from ..._data.walk import downstream_of, upstream_of
from ..._view.grouping import Link, adds_false_path
from .parts import Part, Parts, stem

_LONGEST_LAYER = 20  # items, if it is spread over several lists: convs.0, norms.0, relu
NOWHERE = -1  # the twin of a node that has no counterpart in the first layer


class Item(NamedTuple):
    """One of several siblings. Two are alike if only the numbers that end their names differ."""

    name: str  # "" if it is not a module
    contents: Hashable

    @property
    def is_numbered(self) -> bool:
        return stem(self.name) != self.name

    @property
    def signature(self) -> Hashable:
        return stem(self.name), self.is_numbered, self.contents


def find_stacks(
    items: Sequence[Item], keep: Callable[[Iterator[range]], list[range]] = list
) -> Iterator[list[range]]:
    """Cut a row of items into stacks of like layers. A layer is a range of positions in the row.

    An item that does not repeat is a stack of one. `keep` may end a stack early.
    """
    signatures = [item.signature for item in items]

    def like_layers(start: int, size: int) -> Iterator[range]:
        for at in range(start, len(items), size):
            if signatures[at : at + size] != signatures[start : start + size]:
                return
            yield range(at, at + size)

    start = 0
    while start < len(items):
        best = [range(start, start + 1)]
        for size in range(1, min(_LONGEST_LAYER, (len(items) - start) // 2) + 1):
            if (len(items) - start) // size <= len(best):  # no more layers of this size would fit
                break
            numbered = (item.name for item in items[start : start + size] if item.is_numbered)
            if name := next(numbered, ""):
                # Two members of a list are a stack, but `fc1` and `fc2` may just be two names.
                fewest = 2 if name.rpartition(".")[2].isdecimal() else 3
                layers = keep(like_layers(start, size))
                if len(layers) >= max(fewest, len(best) + 1):
                    best = layers
        yield best
        start = best[-1].stop


class Twin(NamedTuple):
    """The node of a stack's first layer that is drawn in place of a later layer's node."""

    node: int
    stack: frozenset[int]  # the nodes of all the layers


def drawn_node(index: int, twins: Mapping[int, Twin]) -> int:
    """Return the node that is drawn in a node's place. Stacks may lie inside stacks."""
    while index in twins:
        index = twins[index].node
    return index


class Stacker:
    """Stacks the layers of one figure, and collects the twins of the nodes that this hides."""

    def __init__(self, parts: Parts) -> None:
        self.twins: dict[int, Twin] = {}
        self.like_ends: list[set[int]] = []  # inputs, outputs or back edges to be drawn as one
        self._parts = parts
        self._nodes = parts.graph.nodes

    def stack(self, parts: list[Part], depth: int) -> list[Part]:
        """Return copies of the parts, with one for each run of layers alike down to `depth`."""
        if sum(part.is_numbered for part in parts) < 2:
            return [dataclasses.replace(part) for part in parts]
        items = [self._item(part, depth) for part in parts]
        stacks = find_stacks(
            items,
            lambda layers: self._without_false_paths(parts, self._evenly_wired(parts, layers)),
        )
        return [self._merge([parts[each.start : each.stop] for each in stack]) for stack in stacks]

    def _item(self, part: Part, depth: int) -> Item:
        """Describe a part by its class, status and weights, and its own parts down to `depth`."""
        nodes = [self._nodes[index] for index in part.nodes]
        weights = sorted(str(node.shapes) for node in nodes if node.kind is Kind.PARAMETER)
        inside = [(each.label, self._item(each, depth - 1)) for each in part.parts if depth > 0]
        title = part.detail if part.module else part.label
        warnings = bool(part.causes), part.marks, part.own_marks
        contents = title, part.status, warnings, tuple(weights), tuple(inside)
        return Item(part.label if part.module else "", contents)

    def _evenly_wired(self, parts: list[Part], layers: Iterator[range]) -> list[range]:
        """Take layers while each reads only the one before it, or while none reads another."""
        taken: list[range] = []
        layer_of: dict[int, int] = {}
        is_chain = False
        for number, layer in enumerate(layers):
            nodes = _nodes_of(parts[layer.start : layer.stop])
            if taken:
                read = {layer_of[each] for each in self._sources(nodes) if each in layer_of}
                is_chain = bool(read) if number == 1 else is_chain
                if read != ({number - 1} if is_chain else set()):
                    break
            layer_of.update(dict.fromkeys(nodes, number))
            taken.append(layer)
        return taken

    def _without_false_paths(self, parts: list[Part], layers: list[range]) -> list[range]:
        """Take as many layers as one box can stand for, if their like ends are drawn as one too."""
        if len(layers) < 2:
            return layers
        row = parts[layers[0].start : layers[-1].stop]
        place = {index: part for part in row for index in part.nodes}
        ends = [self._ends(part, place) for part in row]
        for count in range(len(layers), 1, -1):
            members = row[: count * len(layers[0])]
            if not adds_false_path(_links(members, ends, self._end_key), dict.fromkeys(members)):
                return layers[:count]
        return layers[:1]

    def _note_like_ends(self, row: list[Part]) -> None:
        """Note the like ends of a stack, if it would suggest a false path while they are apart."""
        place = {index: part for part in row for index in part.nodes}
        ends = [self._ends(part, place) for part in row]
        if adds_false_path(_links(row, ends, lambda index: index), dict.fromkeys(row)):
            alike = collections.defaultdict(set)
            for sources, readers in ends:
                for index in (sources | readers).difference(place):
                    alike[self._end_key(index)].add(index)
            self.like_ends += [each for each in alike.values() if len(each) > 1]

    def _ends(self, part: Part, row: Container[int]) -> tuple[set[int], set[int]]:
        """Return what a part reads and what reads it, through the hidden ops outside its row."""
        nodes, parts = self._nodes, self._parts

        def is_passed(index: int) -> bool:
            return index in parts.hidden and index not in row

        def is_in_other_box(index: int) -> bool:  # which gets the arrow while it is closed
            boxes = set(enclosing(parts.parents, index))
            boxes.difference_update(enclosing(parts.parents, part.nodes[0]))
            return any(box.kind is not BoxKind.BOOKKEEPING for box in boxes)

        ops = [index for index in part.nodes if not nodes[index].is_used_weight]
        read = {s for index in upstream_of(nodes, ops, is_passed) for s, _ in nodes[index].inputs}
        readers = {
            r for i in downstream_of(parts.readers, ops, is_passed) for r in parts.readers[i]
        }
        sources = {i for i in read if not (is_passed(i) or nodes[i].is_used_weight)}
        return sources, {i for i in readers if not is_passed(i) or is_in_other_box(i)}

    def _end_key(self, index: int) -> Hashable:
        """Return what like inputs, outputs or back edges share: their name without its numbers."""
        node = self._nodes[index]
        return (node.kind, without_numbers(self._parts[index].label)) if node.name else index

    def _sources(self, layer: list[int]) -> set[int]:
        """Return the ops that a layer reads, directly or through hidden ops between layers."""
        nodes, parts = self._nodes, self._parts
        readers = upstream_of(
            nodes, layer, lambda i: i in parts.hidden and not parts[parts.parents[i]].is_numbered
        )
        return {s for index in readers for s, _ in nodes[index].inputs if nodes[s].kind is Kind.OP}

    def _merge(self, layers: list[list[Part]]) -> Part:
        if len(layers) == 1:
            return dataclasses.replace(layers[0][0])
        self._note_like_ends([part for layer in layers for part in layer])
        members = frozenset(index for layer in layers for index in _nodes_of(layer))
        merged = []
        for first, *others in zip(*layers):
            self.twins.update((i, Twin(twin, members)) for i, twin in self._pairs(first, others))
            label = name_range([part.label for part in (first, *others)])
            merged.append(dataclasses.replace(first, label=label))
        stack = self._as_one(merged)
        stack.copies = [self._as_one(layer) for layer in layers]
        stack.side_by_side = self._sources(_nodes_of(layers[1])).isdisjoint(_nodes_of(layers[0]))
        return stack

    def _as_one(self, parts: list[Part]) -> Part:
        """Return the only part, or else a frame around all of them."""
        if len(parts) == 1:
            return parts[0]
        frame = Part("", BoxKind.LOOP, nodes=_nodes_of(parts), parts=parts)
        frame.causes = tuple({number: None for part in parts for number in part.causes})
        frame.marks = tuple({number: None for part in parts for number in part.marks})
        self._parts.set_totals(frame)
        return frame

    def _pairs(self, first: Part, others: list[Part]) -> Iterator[tuple[int, int]]:
        """Yield each node of the other parts with its twin in the first.

        If the first lacks that op, the twin is its last op in the nearest box that both have.
        """
        places, keys = self._keyed(first)
        last_op: dict[Hashable, int] = {}
        for index, place in zip(first.nodes, places):
            if self._nodes[index].kind is Kind.OP and index not in self._parts.hidden:
                last_op.update(dict.fromkeys(_outwards(place), index))
        for other in others:
            other_places, other_keys = self._keyed(other)
            for twin, own in align(keys, other_keys):
                if own is not None and twin is not None:
                    yield other.nodes[own], first.nodes[twin]
                elif own is not None:
                    nearest = (last_op[x] for x in _outwards(other_places[own]) if x in last_op)
                    yield other.nodes[own], next(nearest, NOWHERE)

    def _keyed(self, part: Part) -> tuple[list[tuple[str, ...]], list[OpKey]]:
        """Return the labels of the boxes around each node inside a part, and the nodes' keys.

        Like layers differ in their modules' names and may differ in their source lines, so those
        labels serve as an op's position.
        """
        parents, maker = part.box.parents() if part.box else {}, KeyMaker()
        places = [tuple(box.label for box in enclosing(parents, i))[:-1] for i in part.nodes]
        return places, [maker.key(None, self._nodes[i].op, p) for i, p in zip(part.nodes, places)]


def _links(
    row: list[Part], ends: list[tuple[set[int], set[int]]], key: Callable[[int], Hashable]
) -> list[Link]:
    """Return the links of parts with these sources and readers. `key` names those outside."""
    place = {index: part for part in row for index in part.nodes}
    links: list[Link] = []
    for part, (sources, readers) in zip(row, ends):
        links += [(place.get(index) or key(index), part) for index in sources]
        links += [(part, key(index)) for index in readers if index not in place]
    return links


def _outwards(place: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return a place, and then the place of each box around it."""
    return [place[start:] for start in range(len(place) + 1)]


def _nodes_of(parts: list[Part]) -> list[int]:
    return [index for part in parts for index in part.nodes]
