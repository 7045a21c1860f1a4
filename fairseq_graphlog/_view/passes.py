"""Finds the passes of a loop among a call's children, and the steps that they share."""

from __future__ import annotations

import bisect
from typing import FrozenSet, Hashable, Sequence, Tuple, Union

from .._data.recording import Call

Item = Union[Call, int]
MIN_PASSES = 3
NO_WEIGHTS: frozenset[Hashable] = frozenset()
# Equal for the same step of different passes: the site of its code, and its weights, which are
# the outermost modules and the parameters that it uses.
Token = Tuple[int, FrozenSet[Hashable]]


class Passes:
    """Reads a row of tokens as loops whose passes use the same weights."""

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
        fewest = 2 if may_be_two and common else MIN_PASSES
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
        span = bisect.bisect_left(self._weighted, start), bisect.bisect_left(self._weighted, end)
        if span not in self._unions:
            used = (self._tokens[each][1] for each in self._weighted[span[0] : span[1]])
            self._unions[span] = NO_WEIGHTS.union(*used)
        return self._unions[span]

    def _end_of_last_pass(self, first: int, start: int) -> int:
        """Nothing marks it: the pass goes on while its steps are the loop's.

        It may take a branch that no other did, as a search does at its longest. Steps
        without weights are such a branch if a step that the pass still lacks follows them.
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


def matched(passes: Sequence[Sequence[tuple[Token, Item]]]) -> list[list[Item]]:
    """Group the items that are the same step. One that a later pass adds keeps its place."""
    steps: dict[Hashable, list[Item]] = {}
    follower: dict[Hashable, Hashable] = {None: None}
    for each in passes:
        seen: dict[Token, int] = {}
        previous: Hashable = None
        for token, item in each:
            count = seen[token] = seen.get(token, 0) + 1
            step = (token, count)
            if step in steps:
                steps[step].append(item)
            else:
                steps[step] = [item]
                follower[step], follower[previous] = follower[previous], step
            previous = step
    ordered = []
    previous = None
    while (previous := follower[previous]) is not None:
        ordered.append(steps[previous])
    return ordered
