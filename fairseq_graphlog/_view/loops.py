"""Finds the loops among each call's children, and folds the passes of each into one.

A *pass* is one iteration. A stretch of ops is a loop if it repeats with the same weights. A *state*
is a tensor that one pass makes and a later one reads. It gets a *back edge* in the folded loop.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import itertools
from typing import Callable, FrozenSet, Hashable, Sequence, Tuple, Union

from .._data.graph import NEXT_PASS, Edge, Kind, Node, Status
from .._data.identity import KeyMaker, OpKey, align_all
from .._data.metrics import merge_into
from .._data.recording import Call, RecordedNode, Recording, nodes_under
from .._data.walk import parameters_of
from .grouping import Link, adds_false_path
from .outputs import merge_results

# These are choices. Two calls of one module, as for a pair of images, read better apart. A search,
# which feeds the model its own output with autograd off, is a loop however soon it ends.
_MIN_PASSES, _MIN_SEARCH_PASSES = 3, 2
# Up to this many passes can be read one by one, so only a recurrence folds, and only if that adds
# no false path.
_SHORT_LOOP = 8

Item = Union[Call, int]
# What an op or a call has in common with itself in other passes: its site in the code, and its
# weights, which are the parameters and the outermost modules that it uses.
Token = Tuple[int, FrozenSet[Hashable]]
_NO_WEIGHTS: frozenset[Hashable] = frozenset()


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
        self._is_inference = not any(
            node.requires_grad and node.kind is Kind.OP for node in self._nodes
        )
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
        """Point each edge at the first pass, by a back edge if it comes from an earlier pass."""
        nodes, kept_as = self._nodes, self._kept_as
        if not kept_as:
            return
        count, back_edges = len(nodes), self._add_back_edges()
        for index in range(count):
            if index in kept_as:
                continue
            edges: dict[Edge, None] = {}
            sources = set()
            for member in (index, *self._members.get(index, ())):
                for edge in nodes[member].inputs:
                    source, slot = back_edges.get((member, edge)) or edge
                    source = kept_as.get(source, source)
                    # Each pass may read another output of one op, as of an `unbind`.
                    if member == index or source not in sources:
                        sources.add(source)
                        edges[source, slot if slot < len(nodes[source].shapes) else 0] = None
            self._recording.edit(index).inputs = list(edges)

    def _add_back_edges(self) -> dict[tuple[int, Edge], Edge]:
        """Add a node for each state. Return it for each op and edge that it replaces.

        TensorBoard drops an edge from a node to itself, and a closed box would hide a cycle inside
        it. So each back edge is a node, directly in its loop's box.
        """
        nodes, variables = self._nodes, self._recording.observations.variables
        states: dict[tuple[Edge, Call], list[tuple[int, Edge]]] = collections.defaultdict(list)
        for (reader, (source, slot)), loop in self._carried.items():
            while loop in self._kept_loops:
                loop = self._kept_loops[loop]
            kept = self._kept_as.get(source, source)
            edge = kept, slot if slot < len(nodes[kept].shapes) else 0
            states[edge, loop].append((reader, (source, slot)))
        back_edges = {}
        namesakes = collections.defaultdict(list)
        for edge, loop in sorted(states, key=lambda state: state[0]):
            reads = states[edge, loop]
            node = _back_edge(nodes, edge, self._modules[loop])
            variable = next((variables[each] for _, each in reads if each in variables), "")
            node.name = variable or node.name
            back_edges.update(dict.fromkeys(reads, (len(nodes), 0)))
            loop.children.append(len(nodes))
            nodes.append(node)
            users = (nodes[index].module for index in (edge[0], *(each for each, _ in reads)))
            owner = next((each for each in users if each and each != node.module), "")
            namesakes[loop, variable].append((node, owner))
        for (_, variable), alike in namesakes.items():
            if variable:
                _name_after_layers(alike)
        return back_edges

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
                weights = frozenset(parameters_of(self._nodes, item)) or _NO_WEIGHTS
                token = self._nodes[item].site, weights
            elif item.module is not None:
                token = item.site, frozenset([item.module])
            else:
                inside = (self._token(each)[1] for each in item.children)
                token = item.site, _NO_WEIGHTS.union(*inside)
            self._tokens[item] = token
        return token

    def _fold(self, items: list[Item], function: str | None = None) -> list[Item]:
        """Fold the loops among a call's children. Outside `forward`, `function` is its name."""
        may_search = function is not None and self._is_inference
        if len(items) < (_MIN_SEARCH_PASSES if may_search else _MIN_PASSES):
            return items
        nodes = self._nodes
        sites = {nodes[item].site if isinstance(item, int) else item.site for item in items}
        if len(sites) == len(items):
            return items
        tokens = [*map(self._token, items)]
        if len(set(tokens)) == len(tokens):  # as for layers that each have their own weights
            return items
        finder = _Passes(tokens)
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
            if self._may_fold(passes, is_search):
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
        numbered = _pass_of_each_op(passes).items()
        pass_of = {op: n for index, n in numbered for op in (index, *members.get(index, ()))}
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
        for first, *others in _align_passes(self._nodes, passes, self._token):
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

    def _may_fold(self, passes: Sequence[Sequence[Item]], is_search: bool) -> bool:
        if len(passes) > _SHORT_LOOP:
            return True
        if self._are_separate_uses(passes):
            return False
        return is_search or not self._folding_adds_false_path(passes)

    def _steps(self, passes: Sequence[Sequence[Item]]) -> list[list[int]]:
        """Return the ops that each node of the folded loop would stand for."""
        steps = []
        for same in _align_passes(self._nodes, passes, self._token):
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

    def _folding_adds_false_path(self, passes: Sequence[Sequence[Item]]) -> bool:
        """Tell whether a reader of the folded loop would seem to have a source that it lacks."""
        nodes, readers = self._nodes, self._recording.readers
        step_of = {index: step for step, ops in enumerate(self._steps(passes)) for index in ops}
        pass_of = _pass_of_each_op(passes)
        # A recurrence reads the outputs of an `unbind` as one sequence. Other passes may not.
        is_recurrent = any(
            pass_of.get(source, number) < number
            for index, number in pass_of.items()
            for source, _ in nodes[index].inputs
        )
        links: list[Link] = []
        for index in sorted(step_of):
            for source, slot in nodes[index].inputs:
                if source in step_of:
                    links.append((source, index))
                elif nodes[source].kind in (Kind.OP, Kind.INPUT):
                    kept = self._kept_as.get(source, source)
                    links.append(((kept, 0 if is_recurrent else slot), index))
            links += [(index, reader) for reader in readers[index] if reader not in step_of]
        return adds_false_path(links, step_of)


def _pass_of_each_op(passes: Sequence[Sequence[Item]]) -> dict[int, int]:
    return {i: n for n, each in enumerate(passes) for item in each for i in nodes_under(item)}


def _back_edge(nodes: Sequence[RecordedNode], edge: Edge, module: str | None) -> RecordedNode:
    """Return the node that hands an output to the next pass of a loop in this module.

    It is named after the buffer that the op writes to, or else after the op and the op's module.
    """
    index, slot = edge
    op = nodes[index]
    name = op.op if len(op.shapes) < 2 else f"{op.op}[{slot}]"
    if op.writes and op.inputs and (written := nodes[op.inputs[0][0]]).is_used_weight:
        name = written.name
    inner = (op.module or "")[len(module or "") :].strip(".")
    status = Status.NOT_FINITE if op.status is Status.NAN else op.status
    return RecordedNode(
        NEXT_PASS,
        name=f"{inner}.{name}" if inner else name,
        inputs=[edge],
        shapes=op.shapes[slot : slot + 1],
        dtypes=op.dtypes[slot : slot + 1],
        device=op.device,
        module=module,
        source=op.source,
        location=op.location,
        status=status if status in (Status.FROZEN, Status.NOT_FINITE) else Status.OK,
    )


def _name_after_layers(states: Sequence[tuple[RecordedNode, str]]) -> None:
    """Tell states of one name apart by the modules that hold them: `layers.0.attn.prev_key`."""
    paths = [owner.split(".") for _, owner in states]
    shared = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths))))
    for (node, owner), path in zip(states, paths):
        if owner and any(other != path for other in paths):
            node.name = ".".join([*path[max(shared - 1, 0) :], node.name])


class _Passes:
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
        fewest = _MIN_SEARCH_PASSES if may_be_two and common else _MIN_PASSES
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
            self._unions[span] = _NO_WEIGHTS.union(*used)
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


def _align_passes(
    nodes: Sequence[Node], passes: Sequence[Sequence[Item]], token_of: Callable[[Item], Token]
) -> list[list[Item]]:
    """Group the items that are the same op or call in different passes."""
    tokens = [tuple(map(token_of, items)) for items in passes]
    variants = dict(zip(tokens, passes))  # most passes are alike, and aligning them all is slow
    if len(variants) == 1:
        return [list(same) for same in zip(*passes)]
    aligned = align_all(_keys(nodes, items, each) for each, items in variants.items())
    groups: list[list[Item]] = [[] for _ in aligned]
    group_at = {place: group for each, group in zip(aligned, groups) for place in each.items()}
    numbers = {each: number for number, each in enumerate(variants)}
    for items, number in zip(passes, map(numbers.__getitem__, tokens)):
        for at, item in enumerate(items):
            group_at[number, at].append(item)
    return groups


def _keys(nodes: Sequence[Node], items: Sequence[Item], tokens: Sequence[Token]) -> list[OpKey]:
    maker = KeyMaker()
    return [
        maker.key(nodes[item].module, nodes[item].op, token)
        if isinstance(item, int)
        else maker.key(item.module, item.name, token)
        for item, token in zip(items, tokens)
    ]
