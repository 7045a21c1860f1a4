"""Folds the passes of a loop into one, if they use the same weights."""

from __future__ import annotations

import collections
import dataclasses
from typing import Sequence

from .._data.graph import Edge, Kind
from .._data.metrics import merge_into
from .._data.recording import Call, RecordedNode, Recording, nodes_under
from .._data.walk import parameters_of
from .generation import merge_results
from .passes import NO_WEIGHTS, Item, Passes, Token, align_passes
from .way_back import add_way_back

# Up to this many passes only a recurrence folds, and only if that draws no false path.
# A search, which feeds the model its own output with autograd off, folds from two passes up.
_SHORT_LOOP = 8


def fold_loops(recording: Recording) -> None:
    """Replace each loop in a draft by one call, whose ops stand for those of all its passes."""
    folder = _Folder(recording)
    folder.visit(recording.root)
    folder.redirect_results()
    folder.redirect_edges()
    merge_results(recording, folder.has_search)


class _Folder:
    """Merges the ops of later passes into those of the first."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._nodes = recording.nodes
        self._tokens: dict[Item, Token] = {}
        # The later ops that a folded node stands for.
        self._members: dict[int, list[int]] = collections.defaultdict(list)
        self._kept_as: dict[int, int] = {}  # the other way round
        # For an op and its edge from an earlier pass, the loop. For a loop, the one that it joined.
        self._carried: dict[tuple[int, Edge], Call] = {}
        self._kept_loops: dict[Call, Call] = {}
        self._modules: dict[Call, str | None] = {}  # that each loop ran in
        self._module: str | None = None
        self._is_inference = not any(node.tracked and node.kind is Kind.OP for node in self._nodes)
        self.has_search = False

    def visit(self, call: Call, in_forward: bool = False) -> None:
        """Fold the loops in a call, the innermost first."""
        in_forward |= call.module is not None and call.through_forward
        outer = self._module
        self._module = outer if call.module is None else call.module
        for child in call.children:
            if isinstance(child, Call):
                self.visit(child, in_forward)
        if len(call.children) > 1:
            call.children = self._fold(call.children, None if in_forward else call.name.strip("_"))
        self._module = outer

    def redirect_edges(self) -> None:
        """Point each edge at the first pass, by a way back if it comes from an earlier pass."""
        nodes, kept_as = self._nodes, self._kept_as
        if not kept_as:
            return
        count, ways = len(nodes), self._add_ways_back()
        for index in range(count):
            if index in kept_as:
                continue
            edges: dict[Edge, None] = {}
            sources = set()
            for member in (index, *self._members.get(index, ())):
                for edge in nodes[member].inputs:
                    source, slot = ways.get((member, edge)) or edge
                    source = kept_as.get(source, source)
                    # Each pass may read another output of one op, as of an `unbind`.
                    if member == index or source not in sources:
                        sources.add(source)
                        edges[source, slot if slot < len(nodes[source].shapes) else 0] = None
            self._recording.edit(index).inputs = list(edges)

    def _add_ways_back(self) -> dict[tuple[int, Edge], Edge]:
        """Add a node for each carried tensor. Return it for each op and edge that it replaces."""
        states: dict[tuple[Edge, Call], list[tuple[int, Edge]]] = collections.defaultdict(list)
        for (reader, (source, slot)), loop in self._carried.items():
            while loop in self._kept_loops:
                loop = self._kept_loops[loop]
            kept = self._kept_as.get(source, source)
            edge = kept, slot if slot < len(self._nodes[kept].shapes) else 0
            states[edge, loop].append((reader, (source, slot)))
        ways, variables = {}, self._recording.observations.variables
        for edge, loop in sorted(states, key=lambda state: state[0]):
            reads = states[edge, loop]
            name = next((variables[each] for _, each in reads if each in variables), "")
            way = add_way_back(self._recording, loop, self._modules[loop], edge, name)
            ways.update(dict.fromkeys(reads, (way, 0)))
        return ways

    def redirect_results(self) -> None:
        """Point what each module returned at the first pass."""
        modules, kept_as = self._recording.modules, self._kept_as
        for name, info in modules.items() if kept_as else ():
            if info.outputs:
                outputs = {key: (kept_as.get(i, i), n) for key, (i, n) in info.outputs.items()}
                modules[name] = dataclasses.replace(info, outputs=outputs)

    def _token(self, item: Item) -> Token:
        token = self._tokens.get(item)
        if token is None:
            if isinstance(item, int):
                weights = frozenset(parameters_of(self._nodes, item)) or NO_WEIGHTS
                token = self._nodes[item].site, weights
            elif item.module is not None:
                token = item.site, frozenset([item.module])
            else:
                inside = (self._token(each)[1] for each in item.children)
                token = item.site, NO_WEIGHTS.union(*inside)
            self._tokens[item] = token
        return token

    def _fold(self, items: list[Item], function: str | None = None) -> list[Item]:
        """Fold the loops among a call's children. Outside `forward`, `function` is its name."""
        may_search = function is not None and self._is_inference
        nodes = self._nodes
        sites = {nodes[item].site if isinstance(item, int) else item.site for item in items}
        if len(sites) == len(items):
            return items
        tokens = [*map(self._token, items)]
        finder = Passes(tokens)
        folded: list[Item] = []
        position = 0
        while position < len(items):
            bounds = finder.starting_at(position, may_be_two=may_search)
            if not bounds:
                folded.append(items[position])
                position += 1
                continue
            passes = [self._fold(items[start:end]) for start, end in zip(bounds, bounds[1:])]
            runs_model = bool(finder.weights(position, bounds[-1]))
            is_search = may_search and runs_model
            if len(passes) > _SHORT_LOOP or (
                not self._are_separate_uses(passes) and (is_search or self._adds_no_path(passes))
            ):
                name = f"{function} loop" if function and runs_model else "loop"
                site = hash((tokens[position], "loop"))
                folded.append(self._loop(Call(name, site, passes=len(passes)), passes))
                self.has_search |= is_search
            else:
                folded += [item for each in passes for item in each]
            position = bounds[-1]
        return folded

    def _loop(self, loop: Call, passes: Sequence[Sequence[Item]]) -> Call:
        """Fill a loop with its merged passes, and note the edges from one to a later one."""
        nodes, kept_as, members = self._nodes, self._kept_as, self._members
        pass_of = {}
        for number, each in enumerate(passes):
            for index in nodes_under(Call("", children=list(each))):
                pass_of[index] = number
                if index in members:
                    pass_of.update(dict.fromkeys(members[index], number))
        loop.children, self._modules[loop] = self._merge(passes), self._module
        order = {index: position for position, index in enumerate(nodes_under(loop))}
        for reader, number in pass_of.items():
            for edge in nodes[reader].inputs:
                if pass_of.get(edge[0], number) < number:
                    source = kept_as.get(edge[0], edge[0])
                    # What one pass computes and the later ones reuse, as a cache, is no state.
                    ran_once = pass_of[members.get(source, [source])[-1]] == pass_of[source]
                    if not ran_once or order[source] >= order[kept_as.get(reader, reader)]:
                        self._carried[reader, edge] = loop
        return loop

    def _merge(self, passes: Sequence[Sequence[Item]]) -> list[Item]:
        """Return one pass that has each op of any pass once."""
        merged = []
        for first, *others in align_passes(self._nodes, passes, self._token):
            if isinstance(first, Call):
                calls = [first, *(each for each in others if isinstance(each, Call))]
                first.children = self._merge([each.children for each in calls])
                if first.passes:
                    first.passes = max(each.passes for each in calls)
                    self._kept_loops.update(dict.fromkeys(calls[1:], first))
            else:
                node = self._recording.edit(first)
                for other in others:
                    assert isinstance(other, int)
                    self._absorb(node, first, other)
            merged.append(first)
        return merged

    def _absorb(self, node: RecordedNode, index: int, other_index: int) -> None:
        """Let a node also stand for the same op of a later pass."""
        other = self._nodes[other_index]
        for member in (other_index, *self._members.pop(other_index, ())):
            self._members[index].append(member)
            self._kept_as[member] = index
        node.repeats += other.repeats
        merge_into(node.metrics, other.metrics, self._recording.metrics)
        node.uncounted |= other.uncounted
        node.inferred |= other.inferred
        if other.causes:
            node.causes = tuple(dict.fromkeys(node.causes + other.causes))
        if other.status is not node.status and other.status.rank > node.status.rank:
            node.status = other.status

    def _steps(self, passes: Sequence[Sequence[Item]]) -> list[list[int]]:
        """Return the ops that each node of the folded loop would stand for."""
        steps = []
        for same in align_passes(self._nodes, passes, self._token):
            calls = [each.children for each in same if isinstance(each, Call)]
            if calls:
                steps += self._steps(calls)
            else:
                ops = [index for each in same for index in nodes_under(each)]
                steps.append(ops + [m for index in ops for m in self._members.get(index, ())])
        return steps

    def _are_separate_uses(self, passes: Sequence[Sequence[Item]]) -> bool:
        """Tell whether the passes use weights, but never on what an earlier pass's weights made."""
        kept_as = self._kept_as
        first_pass: dict[int, int] = {}  # for each op, the first pass whose weights led to it
        for number, each in enumerate(passes):
            for index in (index for item in each for index in nodes_under(item)):
                members = [index, *self._members.get(index, ())]
                sources = {kept_as.get(s, s) for m in members for s, _ in self._nodes[m].inputs}
                origins = [first_pass[source] for source in sources if source in first_pass]
                if parameters_of(self._nodes, index) and not self._nodes[index].is_summary:
                    if min(origins, default=number) < number:
                        return False
                    origins.append(number)
                if origins:
                    first_pass[index] = min(origins)
        return bool(first_pass)

    def _adds_no_path(self, passes: Sequence[Sequence[Item]]) -> bool:
        """Tell whether each reader of the loop would keep exactly the sources that it has."""
        nodes, kept_as, readers_of = self._nodes, self._kept_as, self._recording.readers
        step_of = {index: step for step, ops in enumerate(self._steps(passes)) for index in ops}
        bits: dict[int, int] = {}
        # The sources outside the loop that reach each op, and each folded node, as bit masks.
        real: dict[int, int] = {}
        folded: dict[int, int] = collections.defaultdict(int)
        links = set()
        for index in sorted(step_of):
            real[index] = 0
            for source, _ in nodes[index].inputs:
                if source in step_of:
                    real[index] |= real[source]
                    links.add((step_of[source], step_of[index]))
                elif nodes[source].kind in (Kind.OP, Kind.INPUT):
                    real[index] |= 1 << bits.setdefault(kept_as.get(source, source), len(bits))
            folded[step_of[index]] |= real[index]
        while any(folded[source] & ~folded[target] for source, target in links):
            for source, target in sorted(links):
                folded[target] |= folded[source]
        readers = {i for index in step_of for i in readers_of[index] if i not in step_of}
        for reader in readers:
            actual = suggested = 0
            for source, _ in nodes[reader].inputs:
                if source in step_of:
                    actual |= real[source]
                    suggested |= folded[step_of[source]]
            if actual != suggested:
                return False
        return True
