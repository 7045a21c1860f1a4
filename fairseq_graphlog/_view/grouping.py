"""Decides what may be drawn as one, and finds the groups of children that may.

A closed box reads as if all that enters it reached all that leaves it. Where the ops inside have no
such path, the box suggests a *false path*. `adds_false_path` is the test of that, for folded loops,
for stacks of layers, and for the tensors that leave a figure. `Grouping` finds groups that pass it.
"""

from __future__ import annotations

import collections
import heapq
import itertools
import math
import operator
from dataclasses import dataclass, field
from typing import Any, Hashable, Iterable, Mapping, NamedTuple, Sequence, Tuple

from .._data.graph import SLOTS, Box, BoxKind, Child, Node, has_modules
from .._data.recording import nodes_under
from .._data.walk import Readers, reachable

Link = Tuple[Hashable, Hashable]  # values flow from the first to the second


def adds_false_path(links: Sequence[Link], drawn_as: Mapping[Any, Hashable]) -> bool:
    """Tell whether drawing several members as one would give a reader a source that it lacks.

    `drawn_as` maps each member to what stands for it. Each link starts or ends at a member. Its
    other end, if that is no member, is a source or a reader.
    """
    apart = {member: member for member in drawn_as}
    return _sources_of_readers(links, drawn_as) != _sources_of_readers(links, apart)


def mixes_paths(nodes: Sequence[Node], readers: Readers, child: Child) -> bool:
    """Tell whether a closed box suggests a false path."""
    ops = dict.fromkeys(() if isinstance(child, int) else nodes_under(child), "box")
    links: list[Link] = [
        (s, i) for i in ops for s, _ in nodes[i].inputs if not nodes[s].is_used_weight
    ]
    links += [(index, reader) for index in ops for reader in readers[index] if reader not in ops]
    return adds_false_path(links, ops)


def _sources_of_readers(
    links: Sequence[Link], drawn_as: Mapping[Any, Hashable]
) -> dict[Hashable, int]:
    """Return the sources that lead to each reader, as a set of bits."""
    numbers: dict[Hashable, int] = {}
    reaching: dict[Hashable, int] = collections.defaultdict(int)
    inner, leaving = [], []
    for start, end in links:
        if start not in drawn_as:
            reaching[drawn_as[end]] |= 1 << numbers.setdefault(start, len(numbers))
        elif end in drawn_as:
            inner.append((drawn_as[start], drawn_as[end]))
        else:
            leaving.append((drawn_as[start], end))
    while any(reaching[start] & ~reaching[end] for start, end in inner):  # they may form cycles
        for start, end in inner:
            reaching[end] |= reaching[start]
    found: dict[Hashable, int] = collections.defaultdict(int)
    for start, reader in leaving:
        found[reader] |= reaching[start]
    return found


class Grouping:
    """Groups of children, which go by their positions. At first, each is a group of its own.

    Of `children`, which are in the order of their edges, all may be joined, or those in `free`.

    A group joins another only if it brings no new source, or else no new reader. Such a step keeps
    `adds_false_path` false, and takes no walk through the two groups.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        readers: Readers,
        children: Sequence[Child],
        *,
        free: Iterable[int] | None = None,
    ) -> None:
        self._count = len(children)
        self._members = {at: [at] for at in (range(self._count) if free is None else free)}
        self._nodes = {at: nodes_under(children[at]) for at in self._members}
        self._place = place = {index: at for at, inside in self._nodes.items() for index in inside}
        # The nodes outside each group that it reads, and that read it.
        self._sources: dict[int, set[int]] = {}
        self._readers: dict[int, set[int]] = {}
        for at, inside in self._nodes.items():
            ops = [index for index in inside if not nodes[index].is_used_weight]
            read = {s for index in ops for s, _ in nodes[index].inputs if place.get(s) != at}
            self._sources[at] = {source for source in read if not nodes[source].is_used_weight}
            self._readers[at] = {r for index in ops for r in readers[index] if place.get(r) != at}

    def groups(self) -> list[list[int]]:
        """Return the positions in each group, ordered so that the edges still lead forwards."""
        joined = {each for members in self._members.values() for each in members[1:]}
        return [
            sorted(self._members.get(at, [at])) for at in range(self._count) if at not in joined
        ]

    def join(self, size: float = math.inf, side_by_side: bool = False) -> Grouping:
        """Join groups that feed each other, and if asked those that don't, up to a size."""
        count = -1
        while count != len(self._members):
            count = len(self._members)
            for links, backwards in ((self._sources, False), (self._readers, True)):
                self._join_along(links, backwards, size)
                if side_by_side:
                    self._join_alike(links, backwards, size)
        return self

    def _join_along(self, links: dict[int, set[int]], backwards: bool, size: float) -> None:
        """Join each group to its last source, if that has its other sources too. Or the reverse."""
        place = self._place
        for at in sorted(self._members, reverse=backwards):
            near = [place[index] for index in links[at] if index in place]
            if near:
                other = min(near) if backwards else max(near)
                if all(place.get(index) == other for index in links[at] - links[other]):
                    self._merge(other, at, size)

    def _join_alike(self, links: dict[int, set[int]], backwards: bool, size: float) -> None:
        """Join the groups that have the same sources, or the same readers."""
        first: dict[frozenset[int], int] = {}
        for at in sorted(self._members, reverse=backwards):
            key = frozenset(links[at])
            if key not in first or not self._merge(first[key], at, size):
                first[key] = at

    def _merge(self, kept: int, gone: int, size: float) -> bool:
        if len(self._members[kept]) + len(self._members[gone]) > size:
            return False
        self._members[kept] += self._members.pop(gone)
        moved = self._nodes.pop(gone)
        self._nodes[kept] += moved
        self._place.update(dict.fromkeys(moved, kept))
        for links in (self._sources, self._readers):
            links[kept].difference_update(moved)
            links[kept].update(i for i in links.pop(gone) if self._place.get(i) != kept)
        return True


class SharedBox(NamedTuple):
    """A box that no call stands for, and that several children may ask to be put in."""

    label: str
    kind: BoxKind
    module: str | None = None
    number: int = 0  # tells apart boxes with one label

    @property
    def key(self) -> tuple[str, int]:
        return self.label, self.number


class Entry(NamedTuple):
    """A child, and the boxes that should lie between it and the box that it ran in."""

    route: tuple[SharedBox, ...]
    child: Child


@dataclass(eq=False, **SLOTS)
class _Group:
    """The children that will share a box, or one child on its own."""

    shared: SharedBox | None
    members: list[int] = field(default_factory=list)
    feeds: set[_Group] = field(default_factory=set)
    bit: int = 0  # its own, if later children may join it
    upstream: int = 0  # the bits of the groups that lead to it


def dependencies(nodes: Sequence[Node], children: Sequence[Child]) -> list[set[int]]:
    """Return, for each child, the earlier children that it reads, other than for their weights."""
    position_of: dict[int, int] = {}  # of the nodes in the earlier children
    found = []
    for position, child in enumerate(children):
        inside, reads = nodes_under(child), set()
        for index in inside:
            for source, _ in nodes[index].inputs:
                if source in position_of and not nodes[source].is_used_weight:
                    reads.add(position_of[source])
        position_of.update(dict.fromkeys(inside, position))
        found.append(reads)
    return found


def nest(nodes: Sequence[Node], items: list[Entry]) -> list[Child]:
    """Put the entries into their shared boxes, in an order in which every edge leads forwards."""
    children = [item.child for item in items]
    if not any(map(operator.attrgetter("route"), items)):
        return children
    groups = _gather(items, None if _are_together(items) else dependencies(nodes, children))
    counts = collections.Counter(group.shared for group in groups)
    split = [box for box, n in counts.items() if n > 1 and box and box.kind is BoxKind.CONTAINER]
    for shared in split:
        items = _keep_whole(items, shared) if len(split) == 1 else dissolve(items, shared)
    if split:
        return nest(nodes, items)
    return [_build(nodes, group, items) for group in _in_order(groups)]


def _are_together(items: list[Entry]) -> bool:
    """Tell whether each box's members are neighbours already, so that edges don't matter."""
    labels = (
        route[0].key if route else (child.label, 0) if isinstance(child, Box) else child
        for route, child in items
    )
    counts = collections.Counter(label for label, _ in itertools.groupby(labels))
    return all(counts[route[0].key] == 1 for route, _ in items if route)


def _gather(items: list[Entry], reads: list[set[int]] | None) -> list[_Group]:
    """Let each child join the latest box of its route, unless that would make a cycle."""
    groups: list[_Group] = []
    group_of: list[_Group] = []
    latest: dict[tuple[str, int], _Group] = {}
    wanted = {route[0].label for route, _ in items if route}
    bits = (1 << number for number in itertools.count())
    for position, (route, child) in enumerate(items):
        sources = {group_of[each] for each in reads[position]} if reads else set()
        group = latest.get(route[0].key) if route else None
        if group is None or any(each.upstream & group.bit for each in sources):
            group = _Group(route[0] if route else None)
            groups.append(group)
            if route:
                latest[route[0].key], group.bit = group, next(bits)
            elif isinstance(child, Box) and child.kind is BoxKind.MODULE and child.label in wanted:
                # A head that is called later may join its owner.
                latest[child.label, 0], group.bit = group, next(bits)
        group.members.append(position)
        group_of.append(group)
        for source in sources:
            if source is not group:
                source.feeds.add(group)
                _mark_downstream(group, source.upstream | source.bit)
    return groups


def _mark_downstream(start: _Group, upstream: int) -> None:
    """Add these bits to a group's `upstream`, and to that of each group that it leads to."""
    if upstream & ~start.upstream:
        for group in reachable([start], lambda g: [x for x in g.feeds if upstream & ~x.upstream]):
            group.upstream |= upstream


def _keep_whole(items: list[Entry], shared: SharedBox) -> list[Entry]:
    """Take the plain ops between a container's members, such as residual adds, into it."""
    members = [position for position, item in enumerate(items) if item.route[:1] == (shared,)]
    first, last = members[0], members[-1]
    between = [item for item in items[first:last] if item.route[:1] != (shared,)]
    if not between or any(has_modules(item.child) for item in between):
        return dissolve(items, shared)
    inside = [
        item if item.route[:1] == (shared,) else Entry((shared, *item.route), item.child)
        for item in items[first : last + 1]
    ]
    return [*items[:first], *inside, *items[last + 1 :]]


def dissolve(items: list[Entry], shared: SharedBox) -> list[Entry]:
    """Move a container's name into its members' labels: `convs.0`, `norms.0`, `convs.1`."""
    dissolved = []
    for route, child in items:
        if route[:1] == (shared,):
            route = route[1:]
            if route:
                route = (route[0]._replace(label=f"{shared.label}.{route[0].label}"), *route[1:])
            elif isinstance(child, Box) and child.kind is BoxKind.MODULE:
                child.label = f"{shared.label}.{child.label}"
        dissolved.append(Entry(route, child))
    return dissolved


def _in_order(groups: list[_Group]) -> list[_Group]:
    """Sort the groups topologically, and otherwise in the order in which they began to run."""
    waiting = collections.Counter(target for group in groups for target in group.feeds)
    ready = [(group.members[0], group) for group in groups if not waiting[group]]
    ordered = []
    while ready:
        _, group = heapq.heappop(ready)
        ordered.append(group)
        for target in group.feeds:
            waiting[target] -= 1
            if not waiting[target]:
                heapq.heappush(ready, (target.members[0], target))
    return ordered


def _build(nodes: Sequence[Node], group: _Group, items: list[Entry]) -> Child:
    members = [items[position] for position in group.members]
    inside = [Entry(route[1:], child) for route, child in members]
    if group.shared is not None:
        label, kind, module, _ = group.shared
        return Box(label, kind, nest(nodes, inside), module=module)
    owner = members[0].child
    if isinstance(owner, Box) and len(members) > 1:
        owner.children = nest(nodes, [*(Entry((), each) for each in owner.children), *inside[1:]])
    return owner
