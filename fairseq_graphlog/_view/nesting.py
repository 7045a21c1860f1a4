"""Gathers children into shared boxes, such as `layers`, without ever drawing a false cycle."""

from __future__ import annotations

import collections
import heapq
import itertools
from dataclasses import dataclass, field
from typing import Sequence

from .._data.graph import SLOTS, BoxKind, Node
from .boxes import Box, Child, Routed, Waypoint, holds_model, leaves


@dataclass(eq=False, **SLOTS)
class _Group:
    """The children that will share a box, or one child on its own."""

    waypoint: Waypoint | None
    members: list[int] = field(default_factory=list)
    feeds: set[_Group] = field(default_factory=set)
    bit: int = 0  # its own, if later children may join it
    upstream: int = 0  # the bits of the groups that lead to it


def dependencies(nodes: Sequence[Node], children: Sequence[Child]) -> list[set[int]]:
    """Return, for each child, the earlier children that it reads. A loop's way back is not one."""
    contents = [leaves(child) for child in children]
    position_of = {index: position for position, each in enumerate(contents) for index in each}
    return [
        {
            position_of[source]
            for index in each
            for source, _ in nodes[index].inputs
            if position_of.get(source, position) < position
        }
        for position, each in enumerate(contents)
    ]


def nest(nodes: Sequence[Node], items: list[Routed]) -> list[Child]:
    """Return a scope's children in an order in which every edge leads forwards."""
    if not any(item.route for item in items):
        return [item.child for item in items]
    reads = dependencies(nodes, [item.child for item in items])
    groups = _gather(items, reads)
    waypoints = [group.waypoint for group in groups if group.waypoint is not None]
    counts = collections.Counter(
        waypoint for waypoint in waypoints if waypoint.kind is BoxKind.CONTAINER
    )
    split = [waypoint for waypoint, count in counts.items() if count > 1]
    for waypoint in split:
        items = _keep_whole(items, waypoint) if len(split) == 1 else _dissolve(items, waypoint)
    if split:
        return nest(nodes, items)
    return [_build(nodes, group, items) for group in _in_order(groups)]


def _gather(items: list[Routed], reads: list[set[int]]) -> list[_Group]:
    """Let each child join the latest box of its route, unless a path would leave and re-enter."""
    groups: list[_Group] = []
    group_of: list[_Group] = []
    latest: dict[str, _Group] = {}
    wanted = {route[0].label for route, _ in items if route}
    bits = (1 << number for number in itertools.count())
    for position, (route, child) in enumerate(items):
        sources = {group_of[each] for each in reads[position]}
        group = latest.get(route[0].label) if route else None
        if group is None or any(each.upstream & group.bit for each in sources):
            group = _Group(route[0] if route else None)
            groups.append(group)
            if route:
                latest[route[0].label], group.bit = group, next(bits)
            elif isinstance(child, Box) and child.kind is BoxKind.MODULE and child.label in wanted:
                # A head that is called later may join its owner.
                latest[child.label], group.bit = group, next(bits)
        group.members.append(position)
        group_of.append(group)
        for source in sources:
            if source is not group:
                source.feeds.add(group)
                _pass_down(group, source.upstream | source.bit)
    return groups


def _pass_down(start: _Group, upstream: int) -> None:
    pending = [start]
    while pending:
        group = pending.pop()
        if upstream & ~group.upstream:
            group.upstream |= upstream
            pending += group.feeds


def _keep_whole(items: list[Routed], waypoint: Waypoint) -> list[Routed]:
    """Take the plain ops between a container's members, such as residual adds, into it."""
    members = [position for position, item in enumerate(items) if item.route[:1] == (waypoint,)]
    first, last = members[0], members[-1]
    between = [item for item in items[first:last] if item.route[:1] != (waypoint,)]
    if not between or any(holds_model(item.child) for item in between):
        return _dissolve(items, waypoint)
    inside = [
        item if item.route[:1] == (waypoint,) else Routed((waypoint, *item.route), item.child)
        for item in items[first : last + 1]
    ]
    return [*items[:first], *inside, *items[last + 1 :]]


def _dissolve(items: list[Routed], waypoint: Waypoint) -> list[Routed]:
    """Spell a container into its members' labels: `convs.0`, `norms.0`, `convs.1`."""
    dissolved = []
    for route, child in items:
        if route[:1] == (waypoint,):
            route = route[1:]
            if route:
                route = (route[0]._replace(label=f"{waypoint.label}.{route[0].label}"), *route[1:])
            elif isinstance(child, Box) and child.kind is BoxKind.MODULE:
                child.label = f"{waypoint.label}.{child.label}"
        dissolved.append(Routed(route, child))
    return dissolved


def _in_order(groups: list[_Group]) -> list[_Group]:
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


def _build(nodes: Sequence[Node], group: _Group, items: list[Routed]) -> Child:
    members = [items[position] for position in group.members]
    inside = [Routed(route[1:], child) for route, child in members]
    if group.waypoint is not None:
        box = Box(
            group.waypoint.label, group.waypoint.kind, nest(nodes, inside), group.waypoint.module
        )
        box.holds_model = any(holds_model(item.child) for item in members)
        return box
    owner = members[0].child
    if isinstance(owner, Box) and len(members) > 1:
        owner.children = nest(nodes, [*(Routed((), each) for each in owner.children), *inside[1:]])
    return owner
