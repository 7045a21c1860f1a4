"""Small questions about a recording."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from .graph import Kind, Node
from .recording import Call


def nodes_under(item: Call | int) -> list[int]:
    """Return the indices of the ops in a call, in the order they ran."""
    if isinstance(item, int):
        return [item]
    found = []
    pending = item.children[::-1]
    while pending:
        child = pending.pop()
        if isinstance(child, int):
            found.append(child)
        else:
            pending += child.children[::-1]
    return found


def calls_under(call: Call) -> Iterator[Call]:
    pending = [call]
    while pending:
        current = pending.pop()
        yield current
        pending += [child for child in reversed(current.children) if isinstance(child, Call)]


def upstream_of(nodes: Sequence[Node], seeds: Iterable[int]) -> set[int]:
    """Return the seeds and every node with a path to one of them."""
    reached = set(seeds)
    pending = list(reached)
    while pending:
        for source, _ in nodes[pending.pop()].inputs:
            if source not in reached:
                reached.add(source)
                pending.append(source)
    return reached


def parameters_of(nodes: Sequence[Node], index: int) -> list[int]:
    return [source for source, _ in nodes[index].inputs if nodes[source].kind is Kind.PARAMETER]
