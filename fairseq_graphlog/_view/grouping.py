"""Decides what may be drawn as one, and finds the groups of children that may.

A closed box reads as if all that enters it reached all that leaves it. Where the ops inside have no
such path, the box suggests a *false path*. `adds_false_path` is the test of that, for folded loops,
for stacks of layers, and for the tensors that leave a figure. `Grouping` finds groups that pass it.
"""

from __future__ import annotations

import collections
import math
from typing import Any, Hashable, Iterable, Mapping, Sequence, Tuple

from .._data.graph import Child, Node
from .._data.recording import nodes_under
from .._data.walk import Readers

Link = Tuple[Hashable, Hashable]  # values flow from the first to the second


def adds_false_path(links: Sequence[Link], drawn_as: Mapping[Any, Hashable]) -> bool:
    """Tell whether drawing several members as one would give a reader a source that it lacks.

    `drawn_as` maps each member to what stands for it. Each link starts or ends at a member. Its
    other end, if that is no member, is a source or a reader.
    """
    apart = {member: member for member in drawn_as}
    return _sources_of_readers(links, drawn_as) != _sources_of_readers(links, apart)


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
