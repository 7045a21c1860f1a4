"""Folds the passes of a loop into one, so long as they use the same weights."""

from __future__ import annotations

import collections
from typing import Hashable, Sequence, Union

from .._data.graph import Kind
from .._data.metrics import merge_into
from .._data.recording import Call, Recording
from .._data.walk import nodes_under, parameters_of
from .way_back import draw_ways_back

_Item = Union[Call, int]

_MIN_PASSES = 3
# Up to this length only a recurrence folds, and only if that suggests no path that was not there.
_SHORT_LOOP = 8
_NOTHING: frozenset[Hashable] = frozenset()


def fold_loops(recording: Recording) -> None:
    folder = _Folder(recording)
    folder.visit(recording.root)
    draw_ways_back(recording, folder.redirect_edges())


class _Folder:
    """Merges the ops of later passes into those of the first."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._nodes = recording.nodes
        self._merged_into: dict[int, int] = {}
        self._weights: dict[_Item, frozenset[Hashable]] = {}
        self._members: dict[int, list[int]] = {}  # the ops that a folded node stands for

    def visit(self, call: Call) -> None:
        for child in call.children:
            if isinstance(child, Call):
                self.visit(child)
        call.children = self._fold(call.children)

    def redirect_edges(self) -> dict[int, list[int]]:
        """Point each edge at the first pass. Return the outputs that each op hands to itself."""
        carried: dict[int, list[int]] = {}
        if not self._merged_into:
            return carried
        nodes = self._nodes
        kept_as = {other: index for index, members in self._members.items() for other in members}
        for index, node in enumerate(nodes):
            if index in kept_as:
                continue
            edges = {(kept_as.get(source, source), slot): None for source, slot in node.inputs}
            sources = {source for source, _ in edges}
            for member in self._members.get(index, ()):
                for source, slot in nodes[member].inputs:
                    source = kept_as.get(source, source)
                    if source not in sources or source == index:
                        sources.add(source)
                        edges[source, slot] = None
            fitted = [(s, slot if slot < len(nodes[s].shapes) else 0) for s, slot in edges]
            node.inputs = [edge for edge in fitted if edge[0] != index]
            if index in sources:
                carried[index] = sorted({slot for source, slot in fitted if source == index})
        return carried

    def _find(self, index: int) -> int:
        while index in self._merged_into:
            index = self._merged_into[index]
        return index

    def _weights_of(self, item: _Item) -> frozenset[Hashable]:
        """Return the outermost modules, and the parameters, that an item uses."""
        weights = self._weights.get(item)
        if weights is None:
            if isinstance(item, int):
                weights = frozenset(parameters_of(self._nodes, item)) or _NOTHING
            elif item.module is not None:
                weights = frozenset([item.module])
            else:
                weights = _NOTHING.union(*map(self._weights_of, item.children))
            self._weights[item] = weights
        return weights

    def _token(self, item: _Item) -> Hashable:
        site = self._nodes[item].site if isinstance(item, int) else item.site
        return site, self._weights_of(item)

    def _fold(self, items: list[_Item]) -> list[_Item]:
        if len(items) < _MIN_PASSES:
            return items
        tokens = [self._token(item) for item in items]
        recurs_at: list[int | None] = [None] * len(items)
        next_seen: dict[Hashable, int] = {}
        for position in reversed(range(len(items))):
            recurs_at[position] = next_seen.get(tokens[position])
            next_seen[tokens[position]] = position
        if len(next_seen) == len(items):
            return items
        folded: list[_Item] = []
        position = 0
        while position < len(items):
            bounds = self._find_passes(items, tokens, recurs_at, position)
            if len(bounds) <= _MIN_PASSES:
                folded.append(items[position])
                position += 1
                continue
            passes = [self._fold(items[start:end]) for start, end in zip(bounds, bounds[1:])]
            is_long = len(passes) > _SHORT_LOOP
            if is_long or (not self._are_separate_uses(passes) and self._adds_no_path(passes)):
                site = hash((tokens[position], "loop"))
                folded.append(Call("loop", site, self._merge(passes), passes=len(passes)))
            else:
                folded += [item for each in passes for item in each]
            position = bounds[-1]
        return folded

    def _find_passes(
        self, items: list[_Item], tokens: list[Hashable], recurs_at: list[int | None], first: int
    ) -> list[int]:
        """Return where each pass of a loop that begins at `first` starts, and where it ends."""
        bounds = [first]
        second = recurs_at[first]
        if second is None or recurs_at[second] is None:
            return bounds
        common = widest = _NOTHING
        while (end := recurs_at[bounds[-1]]) is not None:
            weights = _NOTHING.union(*map(self._weights_of, items[bounds[-1] : end]))
            if len(bounds) == 1:
                common = widest = weights
            elif weights != widest:
                # A pass may skip or add a step, but other weights make another layer.
                if not (common & weights and (weights <= widest or weights >= widest)):
                    break
                common, widest = common & weights, widest | weights
            bounds.append(end)
        # Nothing marks the end of the last pass: it goes on while its ops are the loop's.
        while len(bounds) >= _MIN_PASSES:
            known = set(tokens[first : bounds[-1]])
            end = bounds[-1] + 1
            while end < len(items) and tokens[end] in known and tokens[end] != tokens[first]:
                end += 1
            if common <= _NOTHING.union(*map(self._weights_of, items[bounds[-1] : end])):
                return [*bounds, end]
            bounds.pop()
        return [first]

    def _match(self, passes: Sequence[Sequence[_Item]]) -> list[list[_Item]]:
        """Group the items that are the same step of different passes."""
        steps: dict[Hashable, list[_Item]] = {}
        for each in passes:
            seen: collections.Counter[Hashable] = collections.Counter()
            for item in each:
                token = self._token(item)
                steps.setdefault((token, seen[token]), []).append(item)
                seen[token] += 1
        return list(steps.values())

    def _merge(self, passes: Sequence[Sequence[_Item]]) -> list[_Item]:
        merged = []
        for first, *others in self._match(passes):
            if isinstance(first, Call):
                calls = [first, *(each for each in others if isinstance(each, Call))]
                first.children = self._merge([each.children for each in calls])
                first.passes = max(each.passes for each in calls)
            else:
                for other in others:
                    assert isinstance(other, int)
                    self._absorb(first, other)
            merged.append(first)
        return merged

    def _absorb(self, index: int, other_index: int) -> None:
        node, other = self._nodes[index], self._nodes[other_index]
        self._merged_into[other_index] = index
        members = self._members.setdefault(index, [])
        members += [other_index, *self._members.pop(other_index, ())]
        node.repeats += other.repeats
        merge_into(node.metrics, other.metrics, self._recording.metrics)
        node.uncounted |= other.uncounted
        node.inferred |= other.inferred
        if other.causes:
            node.causes = tuple(dict.fromkeys(node.causes + other.causes))
        if other.status.rank > node.status.rank:
            node.status = other.status

    def _steps(self, passes: Sequence[Sequence[_Item]]) -> list[list[int]]:
        """Return the ops that each node of the folded loop would stand for."""
        steps = []
        for same in self._match(passes):
            calls = [each.children for each in same if isinstance(each, Call)]
            if calls:
                steps += self._steps(calls)
            else:
                ops = [index for each in same for index in nodes_under(each)]
                steps.append(ops + [m for index in ops for m in self._members.get(index, ())])
        return steps

    def _are_separate_uses(self, passes: Sequence[Sequence[_Item]]) -> bool:
        """Tell whether the passes apply weights, but never to what an earlier pass's made."""
        first_pass: dict[int, int] = {}  # for each op, the first pass whose weights led to it
        for number, each in enumerate(passes):
            for index in (index for item in each for index in nodes_under(item)):
                members = [index, *self._members.get(index, ())]
                sources = {self._find(s) for m in members for s, _ in self._nodes[m].inputs}
                origins = [first_pass[source] for source in sources if source in first_pass]
                if parameters_of(self._nodes, index) and not self._nodes[index].is_summary:
                    if min(origins, default=number) < number:
                        return False
                    origins.append(number)
                if origins:
                    first_pass[index] = min(origins)
        return bool(first_pass)

    def _adds_no_path(self, passes: Sequence[Sequence[_Item]]) -> bool:
        """Tell whether each reader of the loop would keep exactly the sources that it has."""
        nodes = self._nodes
        consumers = self._recording.consumers
        step_of = {index: step for step, ops in enumerate(self._steps(passes)) for index in ops}
        bits: dict[int, int] = {}
        true: dict[int, int] = {}  # each op's outside sources, as a bit mask
        folded: dict[int, int] = collections.defaultdict(int)
        links = set()
        for index in sorted(step_of):
            true[index] = 0
            for source, _ in nodes[index].inputs:
                if source in step_of:
                    true[index] |= true[source]
                    links.add((step_of[source], step_of[index]))
                elif nodes[source].kind in (Kind.OP, Kind.INPUT):
                    true[index] |= 1 << bits.setdefault(self._find(source), len(bits))
            folded[step_of[index]] |= true[index]
        while any(folded[source] & ~folded[target] for source, target in links):
            for source, target in sorted(links):
                folded[target] |= folded[source]
        readers = {c for index in step_of for c in consumers[index] if c not in step_of}
        for reader in readers:
            actual = suggested = 0
            for source, _ in nodes[reader].inputs:
                if source in step_of:
                    actual |= true[source]
                    suggested |= folded[step_of[source]]
            if actual != suggested:
                return False
        return True
