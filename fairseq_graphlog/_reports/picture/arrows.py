"""The arrows between the parts of a figure."""

from __future__ import annotations

import collections
from typing import Dict, Iterable, Iterator, Mapping, NamedTuple, Tuple

from ..._data.graph import Kind, Shape
from .parts import Part, Tree
from .stacking import NOWHERE, Twin

_LONGEST_IN_ALL = 700  # rows that arrows skip; Graphviz takes about the square of it
_NEAR = 3  # rows, as a residual skips


class Arrow(NamedTuple):
    """What flows from one part to another."""

    shape: Shape
    leads_back: bool = False  # to the next pass of a loop
    is_mask: bool = False


Arrows = Dict[Tuple[Part, Part], Arrow]


class Flow:
    """What each node reads, seen through the ops that are not drawn."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._nodes = tree.graph.nodes
        self._detours: dict[tuple[int, int], int] = {}  # from a reader and its source
        for index, node in enumerate(self._nodes):
            if node.op == "identity" and node.kind is Kind.OP and node.inputs:
                self._lead_through(index, node.inputs[0][0])

    def arrows(self, shown: Mapping[int, Part], twins: Mapping[int, Twin]) -> Arrows:
        arrows: Arrows = {}
        for target in sorted({*shown, *twins}):
            for source, arrow in self._sources(target, shown, twins):
                start, end = map(shown.get, _stand_ins(source, target, twins))
                if start is None or end is None or not (start.nodes or end.nodes):
                    continue
                is_weight = self._nodes[source].kind in (Kind.PARAMETER, Kind.CONSTANT)
                if is_weight and start.kind not in (Kind.PARAMETER, Kind.CONSTANT):
                    continue  # a tied weight, which the label names
                if start is not end or (source == target and start.kind is Kind.OP):
                    back = source >= target and not is_weight and bool(start.nodes and end.nodes)
                    shape = None if is_weight else arrow.shape
                    add(arrows, start, end, Arrow(shape, back, arrow.is_mask))
        return arrows

    def _sources(
        self, target: int, shown: Mapping[int, Part], twins: Mapping[int, Twin]
    ) -> Iterator[tuple[int, Arrow]]:
        pending: list[tuple[int, Arrow | None]] = [(target, None)]
        visited = set()
        while pending:
            reader, arriving = pending.pop()
            for source, slot in self._nodes[reader].inputs:
                node = self._nodes[source]
                is_mask = node.dtypes[slot : slot + 1] == ("bool",)
                arrow = arriving or Arrow((*node.shapes[slot : slot + 1], None)[0], False, False)
                arrow = arrow._replace(is_mask=True) if is_mask else arrow
                source = self._detours.get((reader, source), source)
                drawn = source
                while drawn in twins:
                    drawn = twins[drawn].node
                if drawn in shown or drawn not in self._tree.skipped:
                    yield source, arrow
                elif source not in visited:
                    visited.add(source)
                    pending.append((source, arrow))

    def _lead_through(self, identity: int, source: int) -> None:
        """An idle module hands its input back, so the graph gives it only the next reader."""
        readers = self._tree.readers
        module, _, _ = self._nodes[identity].name.rpartition("/")
        caller = module.rpartition("/")[0]
        prefix = f"{caller}/" if caller else ""
        is_local = self._nodes[source].kind is Kind.OP and self._nodes[source].name.startswith(
            prefix
        )
        if not (is_local and min(readers[source]) == identity):
            # The caller may have kept the input for a residual. The next module was given one.
            name = self._nodes[min(readers.get(identity, [identity]))].name
            prefix += name[len(prefix) :].partition("/")[0] + "/"
        for reader in readers[source]:
            if reader > identity and self._nodes[reader].name.startswith(prefix):
                self._detours[reader, source] = identity


def _stand_ins(source: int, target: int, twins: Mapping[int, Twin]) -> tuple[int, int]:
    while target in twins:
        if source in twins[target].stack:
            return NOWHERE, NOWHERE  # within a later layer, or from the one before, as "× N" says
        target = twins[target].node
    while source in twins:
        source = twins[source].node
    return source, target


def add(arrows: Arrows, start: Part, end: Part, arrow: Arrow) -> None:
    """Of several tensors on one arrow, the activations say more than their mask."""
    known = arrows.get((start, end), arrow)
    arrows[start, end] = max(
        known,
        arrow,
        key=lambda each: (not each.leads_back, not each.is_mask, len(each.shape or ())),
    )


def dissolve(arrows: Arrows, parts: Iterable[Part]) -> None:
    """Lead arrows straight through those of the parts that join no two paths."""
    starts: dict[Part, dict[Part, None]] = collections.defaultdict(dict)
    ends: dict[Part, dict[Part, None]] = collections.defaultdict(dict)
    for start, end in arrows:
        starts[end][start] = ends[start][end] = None
    for part in parts:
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
            if before.is_mask and values and ends[start]:
                continue  # the mask shows elsewhere
            for end, after in out.items():
                add(arrows, start, end, after._replace(is_mask=before.is_mask or after.is_mask))
                starts[end][start] = ends[start][end] = None


def thin_out(arrows: Arrows) -> int:
    """If there are too many to lay out, drop the long arrows that a path implies; count them."""
    spans = skipped_rows(arrows)
    if sum(spans.values()) <= _LONGEST_IN_ALL:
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
    """Foresee roughly in which row Graphviz will put each part."""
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
            order += [end] * (not waiting[end])
    for part in reversed(order):  # each sinks to just above its first reader
        row[part] = min((row[end] - 1 for end in ends_of[part]), default=row[part])
    return row
