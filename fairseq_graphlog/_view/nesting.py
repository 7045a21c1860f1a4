"""Gathers children into shared boxes, such as `layers`, without ever drawing a false cycle."""

from __future__ import annotations

import collections
import heapq
import itertools
import operator
from dataclasses import dataclass, field
from typing import NamedTuple, Sequence

from .._data.graph import SLOTS, Box, BoxKind, Child, Node, has_modules
from .._data.recording import nodes_under
from .._data.walk import reachable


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
