"""What makes two ops the same op, and the pairing of the ops of several runs."""

from __future__ import annotations

import collections
from typing import Hashable, Iterable, NamedTuple, Optional, Sequence, Tuple

from .graph import Node

Match = Tuple[Optional[int], Optional[int]]  # an index into each of two sequences, or None


class OpKey(NamedTuple):
    """Identifies an op. It is the same in two recordings of the same code."""

    module: str | None
    op: str
    position: Hashable  # in the source: see `Node.position`
    occurrence: int  # how many earlier ops of this run share the other three fields


class KeyMaker:
    """Makes the keys of one run's ops, which it must be given in the order they ran."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, int] = collections.defaultdict(int)

    def key(self, module: str | None, op: str, position: Hashable) -> OpKey:
        occurrence = self._counts[module, op, position]
        self._counts[module, op, position] += 1
        return OpKey(module, op, position, occurrence)


def op_keys(nodes: Iterable[Node]) -> list[OpKey]:
    """Return the key of each node."""
    maker = KeyMaker()
    return [maker.key(node.module, node.op, node.position) for node in nodes]


def align(a: Sequence[OpKey], b: Sequence[OpKey]) -> list[Match]:
    """Pair the equal keys of two runs. Each op is in one match, with None if the other lacks it."""
    return [(group.get(0), group.get(1)) for group in align_all([a, b])]


def align_all(runs: Iterable[Sequence[OpKey]]) -> list[dict[int, int]]:
    """Group the equal keys of any number of runs. A group maps a run's number to the op's index.

    The order is the first run's. An op that a later run adds follows the op that it followed there.
    """
    groups: dict[OpKey, dict[int, int]] = {}
    following: dict[OpKey | None, OpKey | None] = {None: None}  # a linked list that starts at None
    for number, keys in enumerate(runs):
        previous = None
        for index, key in enumerate(keys):
            if key not in groups:
                groups[key] = {}
                following[key], following[previous] = following[previous], key
            groups[key][number] = index
            previous = key
    ordered = []
    current = following[None]
    while current is not None:
        ordered.append(groups[current])
        current = following[current]
    return ordered
