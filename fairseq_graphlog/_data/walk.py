"""Walks along the edges of a graph. Nodes go by their indices."""

from __future__ import annotations

from typing import Callable, Iterable, Sequence, TypeVar

from .graph import Kind, Node

_T = TypeVar("_T")
Readers = Sequence[Sequence[int]]


def reachable(seeds: Iterable[_T], neighbours: Callable[[_T], Iterable[_T]]) -> set[_T]:
    """Return the seeds, and all that `neighbours` leads to from them in any number of steps."""
    reached = set(seeds)
    pending = list(reached)
    while pending:
        for each in neighbours(pending.pop()):
            if each not in reached:
                reached.add(each)
                pending.append(each)
    return reached


def upstream_of(
    nodes: Sequence[Node], seeds: Iterable[int], where: Callable[[int], object] | None = None
) -> set[int]:
    """Return the seeds and the nodes that lead to them, visiting only those that pass `where`."""
    reached = set(seeds)
    pending = list(reached)
    while pending:  # as `reachable`, but twice as fast, and every graph takes this walk
        for source, _ in nodes[pending.pop()].inputs:
            if source not in reached and (where is None or where(source)):
                reached.add(source)
                pending.append(source)
    return reached


def downstream_of(
    readers: Readers, seeds: Iterable[int], where: Callable[[int], object] | None = None
) -> set[int]:
    """Return the seeds and the nodes that they lead to, visiting only those that pass `where`."""
    if where is None:
        return reachable(seeds, readers.__getitem__)
    return reachable(seeds, lambda index: filter(where, readers[index]))


def readers_of(nodes: Sequence[Node]) -> list[list[int]]:
    """Return, for each node, the nodes that read it: in rising order, and once for each edge."""
    readers: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        for source, _ in node.inputs:
            readers[source].append(index)
    return readers


def parameters_of(nodes: Sequence[Node], index: int) -> list[int]:
    """Return the parameters that a node reads directly."""
    return [source for source, _ in nodes[index].inputs if nodes[source].kind is Kind.PARAMETER]
