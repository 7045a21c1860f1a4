"""Finds the runs of like layers that a figure draws once."""

from __future__ import annotations

import dataclasses
from typing import Hashable, NamedTuple

from ..._data.graph import BoxKind, Kind
from .parts import Part, Tree, stem

NOWHERE = -1  # the twin of a node that the first layer does not have
_LONGEST_PERIOD = 20  # parts to a layer that is spread over lists: convs.0, norms.0, relu


class Twin(NamedTuple):
    """What stands in for a node of a layer that is not drawn."""

    node: int  # in the first layer
    stack: frozenset[int]  # the nodes of all the layers


class Stacker:
    """Stacks the parts of one figure's boxes."""

    def __init__(self, tree: Tree) -> None:
        self.twins: dict[int, Twin] = {}
        self._tree = tree
        self._nodes = tree.graph.nodes

    def stack(self, parts: list[Part], depth: int) -> list[Part]:
        """Keep the first of each run of numbered layers that look alike down to `depth`."""
        if sum(part.is_numbered for part in parts) < 2:
            return [dataclasses.replace(part) for part in parts]
        forms = [self._form(part, depth) for part in parts]
        stacked, start = [], 0
        while start < len(parts):
            runs = (self._run(parts, forms, start, n + 1) for n in range(_LONGEST_PERIOD))
            layers, side_by_side = max(runs, key=lambda run: len(run[0]))
            stacked.append(self._merge(layers, side_by_side))
            start += sum(map(len, layers))
        return stacked

    def _run(
        self, parts: list[Part], forms: list[Hashable], start: int, period: int
    ) -> tuple[list[list[Part]], bool]:
        """Return the layers from `start` on that form a chain, or that all stand apart."""
        layers = [parts[start : start + period]]
        numbered = [offset for offset, part in enumerate(layers[0]) if part.is_numbered]
        if not numbered:
            return layers, False
        number_of = {index: 0 for part in layers[0] for index in part.nodes}
        side_by_side = False
        for at in range(start + period, len(parts), period):
            if forms[at : at + period] != forms[start : start + period]:
                break
            inside = {index for part in parts[at : at + period] for index in part.nodes}
            read = {number_of[each] for each in self._sources(inside) if each in number_of}
            side_by_side = not read if len(layers) == 1 else side_by_side
            if read != (set() if side_by_side else {len(layers) - 1}):
                break
            number_of.update(dict.fromkeys(inside, len(layers)))
            layers.append(parts[at : at + period])
        is_stack = is_series([layer[numbered[0]].label for layer in layers])
        return (layers, side_by_side) if is_stack else (layers[:1], False)

    def _sources(self, inside: set[int]) -> set[int]:
        found: set[int] = set()
        pending = list(inside)
        while pending:
            for source, _ in self._nodes[pending.pop()].inputs:
                is_value = self._nodes[source].kind is Kind.OP
                if is_value and source not in inside and source not in found:
                    found.add(source)
                    pending += [source] * self._lies_between(source)
        return found

    def _lies_between(self, index: int) -> bool:
        """Tell whether an op is hidden, and outside the layers."""
        box = self._tree.scopes[self._nodes[index].name.rpartition("/")[0]]
        return index in self._tree.skipped and not box.is_numbered

    def _merge(self, layers: list[list[Part]], side_by_side: bool) -> Part:
        if len(layers) == 1:
            return dataclasses.replace(layers[0][0])
        members = frozenset(index for layer in layers for part in layer for index in part.nodes)
        merged: list[Part] = []
        for first, *others in zip(*layers):
            by_name = {self._nodes[index].name[len(first.name) :]: index for index in first.nodes}
            for other in others:
                for index in other.nodes:
                    twin = self._twin(self._nodes[index].name[len(other.name) :], by_name)
                    self.twins[index] = Twin(twin, members)
            labels = [part.label for part in (first, *others)]
            label = numbering(labels) if first.is_numbered and len(set(labels)) > 1 else first.label
            merged.append(dataclasses.replace(first, label=label))
        if len(merged) == 1:
            (stack,) = merged
            stack.copies = [part for (part,) in layers]
        else:
            stack = _together(merged)
            stack.copies = [_together(layer) for layer in layers]
        stack.side_by_side = side_by_side
        return stack

    def _twin(self, name: str, by_name: dict[str, int]) -> int:
        """Return the op of that name, or else the last in the nearest box that both have."""
        scope = name
        while scope and name not in by_name:
            scope = scope.rpartition("/")[0]
            for other, index in reversed(by_name.items()):
                is_drawn = self._nodes[index].kind is Kind.OP and index not in self._tree.skipped
                if is_drawn and other.startswith(f"{scope}/"):
                    return index
        return by_name.get(name, NOWHERE)

    def _form(self, part: Part, depth: int) -> Hashable:
        """Describe a part by its class and weights, and by its insides down to `depth`."""
        nodes = [self._nodes[index] for index in part.nodes]
        weights = sorted(str(node.shapes) for node in nodes if node.kind is Kind.PARAMETER)
        inside = [(each.label, self._form(each, depth - 1)) for each in part.parts if depth > 0]
        look: Hashable
        if part.is_numbered:
            look = stem(part.label), part.detail, "numbered"
        else:
            look = part.label, part.detail if part.module else ""
        return look, part.status, bool(part.causes), tuple(weights), tuple(inside)


def is_series(names: list[str]) -> bool:
    """Two members of a list are one, but `fc1` and `fc2` may just be two names."""
    return len(names) > (1 if names[0].rpartition(".")[2].isdecimal() else 2)


def numbering(names: list[str]) -> str:
    """Spell `convs.0` to `convs.5` as `convs.0–5`, and every other one as `convs.0, 2, 4`."""
    numbers = [int(name[len(stem(name)) :]) for name in names]
    if numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return f"{names[0]}–{numbers[-1]}"
    later = numbers[1:] if len(numbers) < 5 else [numbers[1], "…", numbers[-1]]
    return ", ".join([names[0], *map(str, later)])


def _together(parts: list[Part]) -> Part:
    return Part(
        "",
        BoxKind.LOOP,
        nodes=[index for part in parts for index in part.nodes],
        parts=parts,
        causes=tuple({number: None for part in parts for number in part.causes}),
        parameters=sum(part.parameters for part in parts),
        flops=sum(part.flops for part in parts),
    )
