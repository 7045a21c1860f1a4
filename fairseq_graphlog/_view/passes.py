"""Finds the passes of a loop among a call's children, and pairs the ops of those passes."""

from __future__ import annotations

import bisect
from typing import Callable, FrozenSet, Hashable, Sequence, Tuple, Union

from .._data.graph import Node
from .._data.identity import KeyMaker, OpKey, align_all
from .._data.recording import Call

Item = Union[Call, int]
_MIN_PASSES = 3
NO_WEIGHTS: frozenset[Hashable] = frozenset()
# What an op or a call has in common with itself in other passes: its site in the code, and its
# weights, which are the parameters and the outermost modules that it uses.
Token = Tuple[int, FrozenSet[Hashable]]


class Passes:
    """Finds the loops in a row of tokens: stretches that repeat with the same weights."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self._tokens = tokens
        self._weighted = [position for position, (_, used) in enumerate(tokens) if used]
        self._recurs_at: list[int | None] = [None] * len(tokens)
        self._unions: dict[tuple[int, int], frozenset[Hashable]] = {}
        next_seen: dict[Token, int] = {}
        for position in reversed(range(len(tokens))):
            self._recurs_at[position] = next_seen.get(tokens[position])
            next_seen[tokens[position]] = position

    def starting_at(self, first: int, may_be_two: bool) -> list[int]:
        """Return where each pass starts, then where the last ends; or [] if they are too few."""
        bounds = [first]
        second = self._recurs_at[first]
        if second is None or (not may_be_two and self._recurs_at[second] is None):
            return []
        common = widest = self.weights(first, second)
        fewest = 2 if may_be_two and common else _MIN_PASSES
        while (end := self._recurs_at[bounds[-1]]) is not None:
            weights = self.weights(bounds[-1], end)
            if weights != widest:
                # A pass may skip or add a step, but other weights make another layer.
                if common.isdisjoint(weights) or not (weights <= widest or weights >= widest):
                    break
                common, widest = common & weights, widest | weights
            bounds.append(end)
        while len(bounds) >= fewest:
            end = self._end_of_last_pass(first, bounds[-1])
            if common <= self.weights(bounds[-1], end):
                return [*bounds, end]
            bounds.pop()
        return []

    def weights(self, start: int, end: int) -> frozenset[Hashable]:
        """Return all the weights that the tokens from `start` up to `end` use."""
        span = bisect.bisect_left(self._weighted, start), bisect.bisect_left(self._weighted, end)
        if span not in self._unions:
            used = (self._tokens[each][1] for each in self._weighted[span[0] : span[1]])
            self._unions[span] = NO_WEIGHTS.union(*used)
        return self._unions[span]

    def _end_of_last_pass(self, first: int, start: int) -> int:
        """Return where the last pass ends, which is after the last token that is the loop's.

        That pass may take a branch that no other did, as a search does at its length limit. New
        tokens without weights count as such a branch if one that the pass still lacks follows.
        """
        tokens = self._tokens
        known = set(tokens[first:start])
        lacking = known - {tokens[start]}
        end = start + 1
        for position in range(end, len(tokens)):
            _, weights = token = tokens[position]
            if token == tokens[first]:
                break
            if token in lacking or (token in known and position == end):
                lacking.discard(token)
                end = position + 1
            elif token in known or weights or position - end >= len(known):
                break
        return end


def align_passes(
    nodes: Sequence[Node], passes: Sequence[Sequence[Item]], token_of: Callable[[Item], Token]
) -> list[list[Item]]:
    """Group the items that are the same op or call in different passes."""
    tokens = [tuple(map(token_of, items)) for items in passes]
    if tokens.count(tokens[0]) == len(tokens):  # the usual case, and much quicker
        return [list(same) for same in zip(*passes)]
    aligned = align_all(_keys(nodes, *each) for each in zip(passes, tokens))
    return [[passes[number][at] for number, at in group.items()] for group in aligned]


def _keys(nodes: Sequence[Node], items: Sequence[Item], tokens: Sequence[Token]) -> list[OpKey]:
    maker = KeyMaker()
    return [
        maker.key(nodes[item].module, nodes[item].op, token)
        if isinstance(item, int)
        else maker.key(item.module, item.name, token)
        for item, token in zip(items, tokens)
    ]
