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
        self._members = {position: [position] for position in free}
        # What each child reads and feeds: a position, or `~node` if that is not among the children.
        self._sources: dict[int, set[int]] = {at: set() for at in range(len(children))}
        self._readers: dict[int, set[int]] = {at: set() for at in range(len(children))}
        place = {index: at for at, child in enumerate(children) for index in nodes_under(child)}
        for index, at in place.items():
            if at not in self._members or nodes[index].is_used_weight:
                continue
            for source, _ in nodes[index].inputs:
                if place.get(source) != at and not nodes[source].is_used_weight:
                    self._sources[at].add(place.get(source, ~source))
            for reader in readers[index]:
                if place.get(reader) != at:
                    self._readers[at].add(place.get(reader, ~reader))

    def groups(self) -> list[list[int]]:
        """Return the positions in each group, ordered so that the edges still lead forwards."""
        return [sorted(self._members.get(at, [at])) for at in sorted(self._sources)]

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
        for at in sorted(self._members, reverse=backwards):
            inside = (each for each in links[at] if each >= 0)
            other = min(inside, default=-1) if backwards else max(inside, default=-1)
            if other in self._members and links[at] - {other} <= links[other]:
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
        for links, opposite in ((self._sources, self._readers), (self._readers, self._sources)):
            for each in links.pop(gone):
                links[kept].add(each)
                if each in self._members:
                    opposite[each].discard(gone)
                    opposite[each].add(kept)
        self._sources[kept] -= {kept, gone}
        self._readers[kept] -= {kept, gone}
        return True
