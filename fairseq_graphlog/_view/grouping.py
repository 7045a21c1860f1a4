"""Finds the children that can share a box without suggesting a path that the ops don't have.

A closed box reads as if all that enters it reached all that leaves it. So a group grows only by
steps after which that is still so.
"""

from __future__ import annotations

import math
from typing import Iterable, Sequence

from .._data.graph import Child, Node
from .._data.recording import nodes_under
from .._data.walk import Readers


class Grouping:
    """Groups of children, which go by their positions. At first, each is a group of its own.

    Of `children`, which are in the order of their edges, only those in `free` may be joined.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        readers: Readers,
        children: Sequence[Child],
        free: Iterable[int],
    ) -> None:
        self._count = len(children)
        self._members = {at: [at] for at in free}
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
