"""Turns the tree of recorded calls into the tree of boxes."""

from __future__ import annotations

import collections
import functools
import itertools
from typing import Iterable

from .._data.graph import Box, BoxKind, Child, Kind, Status, has_modules, lineage
from .._data.recording import Call, RecordedNode, Recording, calls_under, nodes_under
from .._data.usage import nodes_of_kind
from .._data.walk import Readers, parameters_of, reachable, upstream_of
from .grouping import Entry, Grouping, SharedBox, dependencies, dissolve, mixes_paths, nest
from .outputs import LOSS, loss_outputs

_PREPARE = SharedBox("prepare", BoxKind.GROUP)
_CRITERION = SharedBox("criterion", BoxKind.GROUP)
_FINISH = SharedBox("finish", BoxKind.GROUP)
_BOOKKEEPING = SharedBox("bookkeeping", BoxKind.BOOKKEEPING)
_MIN_BOX_SIZE = 3  # a choice: a box around two things saves the reader nothing
_FAULTS = {status for status in Status if status.is_fault and status is not Status.NOT_FINITE}


def lay_out(recording: Recording) -> Box:
    """Return the root box. Of the nodes that are not ops, it has only those that did not run."""
    return _Layout(recording).root()


class _Layout:
    """Decides which calls get a box, and where the ops around the model go."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._nodes = recording.nodes
        self._useful = self._find_useful()
        self._idle = self._find_idle()

    def root(self) -> Box:
        items = self._items(self._recording.root) + self._idle.pop("", [])
        return Box("", BoxKind.MODULE, self._arrange_root(items), module="")

    def _find_useful(self) -> set[int]:
        """Return all nodes but the bookkeeping, which feeds no result, fault or use of weights."""
        nodes = self._nodes
        seeds = nodes_of_kind(self._recording, Kind.OUTPUT)
        if not seeds or self._recording.failure is not None:
            return set(range(len(nodes)))
        useful = upstream_of(nodes, seeds)  # most ops lead to a result, and need no closer look
        seeds = []
        for index in set(nodes_under(self._recording.root)) - useful:
            if nodes[index].status in _FAULTS:
                seeds.append(index)
            for source, _ in nodes[index].inputs:
                if nodes[source].parameter and nodes[source].status is not Status.NOT_RUN:
                    seeds.append(index)
                    break
        return useful | upstream_of(nodes, seeds, lambda index: index not in useful)

    def _find_idle(self) -> dict[str, list[Entry]]:
        """Return the unused parameters and modules, by the nearest module above them that ran."""
        recording = self._recording
        unused = collections.defaultdict(list)
        for index, node in enumerate(self._nodes):
            if node.status is Status.NOT_RUN and node.kind is Kind.PARAMETER:
                unused[node.module].append(index)
        if not unused and all(x.status is not Status.NOT_RUN for x in recording.modules.values()):
            return {}
        boxed = {call.module for call in calls_under(recording.root)} | {""}
        parents = {name.rpartition(".")[0] for name in recording.modules if name}
        idle: dict[str, list[Entry]] = collections.defaultdict(list)
        for name, info in recording.modules.items():
            if name not in unused and (info.status is not Status.NOT_RUN or name in parents):
                continue
            children = unused[name]
            host = next(each for each in lineage(name) if each in boxed)
            labels = tuple(name[len(host) :].strip(".").split("."))
            route = _containers(name, labels)
            if not children:
                idle[host].append(Entry(route, len(self._nodes)))
                self._nodes.append(RecordedNode(info.type, Kind.MODULE, labels[-1], module=name))
                self._nodes[-1].status = Status.NOT_RUN
            elif name == host and len(children) >= _MIN_BOX_SIZE:
                idle[host].append(Entry((), Box("not used", BoxKind.GROUP, [*children])))
            elif name == host:
                idle[host] += [Entry((), index) for index in children]
            elif name in parents:
                route += (SharedBox(labels[-1], BoxKind.CONTAINER, name),)
                idle[host] += [Entry(route, index) for index in children]
            else:
                box = Box(labels[-1], BoxKind.MODULE, [*children], module=name)
                idle[host].append(Entry(route, box))
        return idle

    def _items(self, call: Call) -> list[Entry]:
        """Return an entry for each op of a call, and for each box that its inner calls get."""
        items = []
        for child in call.children:
            if isinstance(child, int):
                items.append(Entry((), child))
            elif child.passes:
                label, inside = f"{child.name} x{child.passes}", self._loop_items(child)
                items.append(Entry((), Box(label, BoxKind.LOOP, self._arrange(inside))))
            elif child.module and child.route:
                idle = self._idle.pop(child.module, [])
                children = self._arrange(self._items(child) + idle)
                box = Box(child.route[-1], BoxKind.MODULE, children, module=child.module)
                items.append(Entry(_containers(child.module, child.route), box))
            else:
                items += self._function(child, is_method=call.module is not None)
        return items

    def _loop_items(self, loop: Call) -> list[Entry]:
        """Take apart each list whose members carry their own state, which its box would mix up."""
        nodes, items = self._nodes, self._items(loop)
        back_edges = (
            nodes[i] for i in loop.children if isinstance(i, int) and nodes[i].is_back_edge
        )
        carried = {each.inputs[0][0] for each in back_edges}
        lists = collections.Counter(
            route[0] for route, child in items if route and carried.intersection(nodes_under(child))
        )
        for shared, count in lists.items():
            if count > 1:
                items = dissolve(items, shared)
        return items

    def _function(self, call: Call, is_method: bool) -> list[Entry]:
        """Box a helper function, unless it is trivial or would hide modules."""
        items = self._items(call)
        is_small = len(items) < _MIN_BOX_SIZE and not call.is_unit
        is_small = is_small and not (is_method and self._writes_weights_in(call))
        is_entry = call.module is not None or (call.through_forward and not call.is_unit)
        if is_small or is_entry or any(has_modules(item.child) for item in items):
            return items
        if len({self._is_model(item.child) for item in items}) > 1:  # it crosses into the model
            return items
        return [Entry((), Box(call.name, BoxKind.FUNCTION, [item.child for item in items]))]

    def _writes_weights_in(self, call: Call) -> bool:
        """Tell whether a function writes weights into a tensor, as masking does.

        It keeps its box however small it is, since a bare `setitem` would not explain it.
        """
        nodes = self._nodes
        return any(nodes[i].writes and parameters_of(nodes, i) for i in nodes_under(call))

    def _is_model(self, child: Child) -> bool:
        nodes = self._nodes
        return has_modules(child) or any(nodes[i].module is not None for i in nodes_under(child))

    def _arrange(self, items: list[Entry]) -> list[Child]:
        """Return a box's children. A function that is all there is in a box gets no box itself."""
        if len(items) == 1 and not items[0].route:
            only = items[0].child
            if isinstance(only, int) or only.kind is not BoxKind.FUNCTION:
                return [only]
            return self._arrange([Entry((), child) for child in only.children])
        for item in items:
            if isinstance(item.child, Box) and item.child.kind is BoxKind.FUNCTION:
                item.child.children = self._arrange([Entry((), c) for c in item.child.children])
        return nest(self._nodes, self._set_bookkeeping_aside(items))

    def _arrange_root(self, items: list[Entry]) -> list[Child]:
        """Put the ops around the model in `prepare` if they feed it, and else in a last box."""
        is_model = [bool(item.route) or self._is_model(item.child) for item in items]
        if all(is_model):
            return self._arrange(items)
        feeding = set(itertools.compress(range(len(items)), is_model))
        end = max(feeding, default=-1) + 1  # what ran after the model cannot feed it
        if len(feeding) < end:
            reads = dependencies(self._nodes, [item.child for item in items[:end]])
            feeding = reachable(feeding, reads.__getitem__)
        body: list[Entry] = []
        rest, preparing = [], []
        for position, item in enumerate(items):
            if position not in feeding:
                rest.append(item)
                continue
            if not (is_model[position] or self._is_summary(item.child)):
                preparing.append(len(body))
            body.append(item)
        children = self._arrange(self._gathered(body, preparing, _PREPARE))
        joined = self._joined(rest) if body else set(range(len(rest)))
        if all(self._is_bookkeeping(rest[position]) for position in joined):
            joined = set()
        aside = [item for position, item in enumerate(rest) if position not in joined]
        rest = [item for position, item in enumerate(rest) if position in joined]
        if aside:
            children.append(Box(_BOOKKEEPING.label, _BOOKKEEPING.kind, self._arrange(aside)))
        if rest and len(losses := loss_outputs(self._recording)) > 1:
            children += self._arrange(self._by_loss(rest, losses))
        elif rest and self._has_loss(rest):
            children.append(Box(_CRITERION.label, _CRITERION.kind, self._arrange(rest)))
        elif rest:
            children += self._arrange(self._gathered(rest, range(len(rest)), _FINISH))
        return children

    def _by_loss(self, items: list[Entry], losses: list[int]) -> list[Entry]:
        """Give each loss a box for the ops that lead to it alone. One for all would join them."""
        upstream = [upstream_of(self._nodes, [each]) for each in losses]
        items, others = items.copy(), []
        for at, (_, child) in enumerate(items):
            fed = [n for n, ops in enumerate(upstream) if not ops.isdisjoint(nodes_under(child))]
            if len(fed) == 1:
                items[at] = Entry((_CRITERION._replace(number=fed[0]),), child)
            elif not fed:
                others.append(at)
        return self._gathered(items, others, _FINISH)

    def _gathered(self, items: list[Entry], among: Iterable[int], shared: SharedBox) -> list[Entry]:
        """Route these items into boxes, but not bookkeeping or a function with separate paths."""
        useful = (at for at in among if not self._is_bookkeeping(items[at]))
        whole = [x for x in useful if not mixes_paths(self._nodes, self._readers, items[x].child)]
        return self._routed(items, whole, shared)

    def _joined(self, items: list[Entry]) -> set[int]:
        """Return the positions of those that are joined to the rest of the graph, or are blamed.

        The ops that made the batch are not, since the model's arguments count as inputs.
        """
        nodes = self._nodes
        place = {index: at for at, item in enumerate(items) for index in nodes_under(item.child)}
        links: dict[int, set[int]] = collections.defaultdict(set)  # -1 is the rest of the graph
        for index, at in place.items():
            sources = (s for s, _ in nodes[index].inputs if nodes[s].kind is not Kind.CONSTANT)
            others = {place.get(source, -1) for source in sources}
            if nodes[index].causes or nodes[index].status in _FAULTS:
                others.add(-1)
            for other in others:
                links[at].add(other)
                links[other].add(at)
        for index in nodes_of_kind(self._recording, Kind.OUTPUT):
            links[-1].update(place.get(source, -1) for source, _ in nodes[index].inputs)
        return reachable([-1], links.__getitem__) - {-1}

    def _has_loss(self, rest: list[Entry]) -> bool:
        """Tell whether a loss was differentiated or named, or else whether it could have been."""
        recording = self._recording
        if recording.losses or any(n.kind is Kind.OUTPUT and n.path == LOSS for n in self._nodes):
            return True
        ended_early = recording.failure is not None or recording.cut_short_at is not None
        ops = (self._nodes[index] for item in rest for index in nodes_under(item.child))
        return any(op.requires_grad and (ended_early or op.shapes == ((),)) for op in ops)

    def _is_summary(self, child: Child) -> bool:
        return isinstance(child, int) and self._nodes[child].is_summary

    def _set_bookkeeping_aside(self, items: list[Entry]) -> list[Entry]:
        """Route the bookkeeping into a box, unless it is a single op or all there is."""
        aside = [item.child not in self._useful and self._is_bookkeeping(item) for item in items]
        if all(aside) or not any(aside):
            return items
        positions = list(itertools.compress(range(len(items)), aside))
        return self._routed(items, positions, _BOOKKEEPING)

    def _routed(self, items: list[Entry], positions: list[int], shared: SharedBox) -> list[Entry]:
        """Route these items into a box, or into several where one would suggest a false path."""
        children, items = [items[position].child for position in positions], items.copy()
        groups = [[0]] if children else []
        if len(children) > 1:
            groups = Grouping(self._nodes, self._readers, children).join(side_by_side=True).groups()
        for number, group in enumerate(groups):
            if sum(len(nodes_under(children[each])) for each in group) > 1:
                for each in group:
                    items[positions[each]] = Entry(
                        (shared._replace(number=number),), children[each]
                    )
        return items

    @functools.cached_property
    def _readers(self) -> Readers:
        """For each node, its readers among those that are drawn."""
        recording = self._recording
        readers: list[list[int]] = [[] for _ in self._nodes]
        for index in (*nodes_under(recording.root), *nodes_of_kind(recording, Kind.OUTPUT)):
            for source, _ in self._nodes[index].inputs:
                readers[source].append(index)
        return readers

    def _is_bookkeeping(self, item: Entry) -> bool:
        if item.route or has_modules(item.child):
            return False
        ops = nodes_under(item.child)
        return self._useful.isdisjoint(ops) and all(self._nodes[i].kind is Kind.OP for i in ops)


def _containers(module: str, route: tuple[str, ...]) -> tuple[SharedBox, ...]:
    """Return a shared box for each module between a caller and `module`, such as `layers`."""
    if len(route) == 1:
        return ()
    is_own_name = f".{module}".endswith("." + ".".join(route))
    owners = lineage(module)[1 : len(route)][::-1] if is_own_name else [None] * len(route)
    return tuple(
        SharedBox(label, BoxKind.CONTAINER, owner) for label, owner in zip(route[:-1], owners)
    )
