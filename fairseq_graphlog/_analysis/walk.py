"""Small questions about a tape."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from .._graph import Kind, Node
from .._tape import Call, Tape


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


def consumers_of(nodes: Sequence[Node]) -> list[list[int]]:
    consumers: list[list[int]] = [[] for _ in nodes]
    for index, node in enumerate(nodes):
        for source, _ in node.inputs:
            consumers[source].append(index)
    return consumers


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


def assign_modules(tape: Tape) -> None:
    """Give each op its innermost module, and drop the calls in which nothing ran."""
    _assign(tape, tape.root, None)


def _assign(tape: Tape, call: Call, module: str | None) -> None:
    if call.module is not None and module is None and not call.through_forward:
        # A helper such as get_normalized_probs is the criterion's work, not the model's.
        uses_weights = any(parameters_of(tape.nodes, index) for index in nodes_under(call))
        if not uses_weights and not any(c.through_forward and c.module for c in calls_under(call)):
            call.module = None
    if call.module is not None:
        module = call.module
    kept = []
    for child in call.children:
        if isinstance(child, int):
            tape.nodes[child].module = module
        else:
            _assign(tape, child, module)
        if isinstance(child, int) or child.children:
            kept.append(child)
    call.children = kept
