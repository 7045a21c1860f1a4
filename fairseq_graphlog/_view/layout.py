"""Decides which box each op is drawn in."""

from __future__ import annotations

import collections

from .._data.graph import BoxKind, Kind, Status, lineage
from .._data.recording import Call, RecordedNode, Recording, calls_under, nodes_under
from .._data.walk import parameters_of, upstream_of
from .boxes import Box, Child, Routed, Waypoint, holds_model, leaves
from .generation import LOSS
from .nesting import dependencies, nest

_PREPARE = Waypoint("prepare", BoxKind.GROUP)
_BOOKKEEPING = Waypoint("bookkeeping", BoxKind.BOOKKEEPING)
_MIN_BOX_SIZE = 3


def lay_out(recording: Recording) -> Box:
    return _Layout(recording).top()


class _Layout:
    """Turns the tree of calls into the tree of boxes."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._nodes = recording.nodes
        self._drawn = nodes_under(recording.root)
        self._useful = self._find_useful()
        self._idle = self._find_idle()

    def top(self) -> Box:
        items = self._items(self._recording.root) + self._idle.pop("", [])
        return Box("", BoxKind.MODULE, self._arrange_top(items), module="")

    def _find_useful(self) -> set[int]:
        """Return all but the bookkeeping: ops that feed no result and use no weights."""
        nodes = self._nodes
        outputs = [index for index, node in enumerate(nodes) if node.kind is Kind.OUTPUT]
        if not outputs or self._recording.failure is not None:
            return set(range(len(nodes)))
        notable = [
            index
            for index in self._drawn
            if nodes[index].status.rank > Status.NOT_FINITE.rank
            or any(nodes[i].status is not Status.NOT_RUN for i in parameters_of(nodes, index))
        ]
        return upstream_of(nodes, outputs + notable)

    def _find_idle(self) -> dict[str, list[Routed]]:
        """Return what did not run, by the nearest module that has a box for it."""
        recording = self._recording
        boxed = {call.module for call in calls_under(recording.root)} | {""}
        parents = {name.rpartition(".")[0] for name in recording.modules if name}
        unused = collections.defaultdict(list)
        for index, node in enumerate(self._nodes):
            if node.kind is Kind.PARAMETER and node.status is Status.NOT_RUN:
                unused[node.module].append(index)
        idle: dict[str, list[Routed]] = collections.defaultdict(list)
        for name, info in recording.modules.items():
            children = unused.get(name, [])
            is_idle_leaf = info.status is Status.NOT_RUN and name not in parents
            if not children and not is_idle_leaf:
                continue
            host = next(each for each in lineage(name) if each in boxed)
            labels = tuple(name[len(host) :].strip(".").split("."))
            route = _containers(name, labels)
            if not children:
                idle[host].append(Routed(route, len(self._nodes)))
                node = RecordedNode(
                    info.type, Kind.MODULE, labels[-1], module=name, status=info.status
                )
                self._nodes.append(node)
            elif name == host and len(children) >= _MIN_BOX_SIZE:
                idle[host].append(Routed((), Box("not used", BoxKind.GROUP, [*children])))
            elif name == host:
                idle[host] += [Routed((), index) for index in children]
            elif name in parents:
                route += (Waypoint(labels[-1], BoxKind.CONTAINER, name),)
                idle[host] += [Routed(route, index) for index in children]
            else:
                box = Box(labels[-1], BoxKind.MODULE, [*children], name, holds_model=True)
                idle[host].append(Routed(route, box))
        return idle

    def _items(self, call: Call) -> list[Routed]:
        items = []
        for child in call.children:
            if isinstance(child, int):
                items.append(Routed((), child))
            elif child.passes:
                items.append(Routed((), self._loop(child)))
            elif child.module and child.route:
                items.append(self._module(child, child.module))
            else:
                items += self._function(child, is_method=call.module is not None)
        return items

    def _module(self, call: Call, name: str) -> Routed:
        idle = self._idle.pop(name, [])
        children = self._arrange(self._items(call) + idle)
        box = Box(call.route[-1], BoxKind.MODULE, children, name, holds_model=True)
        return Routed(_containers(name, call.route), box)

    def _loop(self, call: Call) -> Box:
        items = self._items(call)
        box = Box(f"{call.name} x{call.passes}", BoxKind.LOOP)
        box.holds_model = any(holds_model(item.child) for item in items)
        box.children = self._arrange(items)
        return box

    def _function(self, call: Call, is_method: bool) -> list[Routed]:
        """Box a helper function, unless it is trivial or would hide modules."""
        items = self._items(call)
        is_small = len(items) < _MIN_BOX_SIZE and not call.is_unit
        is_small = is_small and not (is_method and self._writes_weights_in(call))
        is_entry = call.module is not None or (call.through_forward and not call.is_unit)
        if is_small or is_entry or any(holds_model(item.child) for item in items):
            return items
        if len({self._is_model(item.child) for item in items}) > 1:  # it crosses into the model
            return items
        return [Routed((), Box(call.name, BoxKind.FUNCTION, [item.child for item in items]))]

    def _writes_weights_in(self, call: Call) -> bool:
        """Tell a step such as masking, which a bare `setitem` would not explain."""
        nodes = self._nodes
        return any(nodes[i].writes and parameters_of(nodes, i) for i in nodes_under(call))

    def _is_model(self, child: Child) -> bool:
        return holds_model(child) or any(self._nodes[i].module is not None for i in leaves(child))

    def _arrange(self, items: list[Routed]) -> list[Child]:
        while len(items) == 1 and not items[0].route:
            only = items[0].child
            if isinstance(only, int) or only.kind is not BoxKind.FUNCTION:
                break
            items = [Routed((), child) for child in only.children]
        for item in items:
            if isinstance(item.child, Box) and item.child.kind is BoxKind.FUNCTION:
                item.child.children = self._arrange([Routed((), c) for c in item.child.children])
        return nest(self._nodes, self._set_bookkeeping_aside(items))

    def _arrange_top(self, items: list[Routed]) -> list[Child]:
        """Put the ops around the model in `prepare` if they feed it, else in a last box."""
        is_model = [bool(item.route) or self._is_model(item.child) for item in items]
        feeds_model = list(is_model)
        reads = dependencies(self._nodes, [item.child for item in items])
        for position in reversed(range(len(items))):
            if feeds_model[position]:
                for earlier in reads[position]:
                    feeds_model[earlier] = True
        rest = [item for item, feeds in zip(items, feeds_model) if not feeds]
        body = [
            item if inside or self._is_summary(item.child) else Routed((_PREPARE,), item.child)
            for item, inside, feeds in zip(items, is_model, feeds_model)
            if feeds
        ]
        children = self._arrange(body)
        if rest:
            label, kind = "finish", BoxKind.GROUP
            if self._has_loss(rest):
                label = "criterion"
            elif all(map(self._is_bookkeeping, rest)):
                label, kind, _ = _BOOKKEEPING
            children.append(Box(label, kind, self._arrange(rest)))
        return children

    def _has_loss(self, rest: list[Routed]) -> bool:
        """Tell whether a loss was differentiated or named, or else whether it could have been."""
        recording = self._recording
        if recording.losses or any(
            node.kind is Kind.OUTPUT and node.path == LOSS for node in self._nodes
        ):
            return True
        ended_early = recording.failure is not None or recording.cut_short_at is not None
        ops = (self._nodes[index] for item in rest for index in leaves(item.child))
        return any(op.tracked and (ended_early or op.shapes == ((),)) for op in ops)

    def _is_summary(self, child: Child) -> bool:
        return isinstance(child, int) and self._nodes[child].is_summary

    def _set_bookkeeping_aside(self, items: list[Routed]) -> list[Routed]:
        if len(items) < 2:
            return items
        aside = [self._is_bookkeeping(item) for item in items]
        count = sum(len(leaves(item.child)) for item, flag in zip(items, aside) if flag)
        if count < 2 or all(aside):
            return items
        return [
            Routed((_BOOKKEEPING,), item.child) if flag else item
            for item, flag in zip(items, aside)
        ]

    def _is_bookkeeping(self, item: Routed) -> bool:
        if item.route or holds_model(item.child):
            return False
        return not any(
            index in self._useful or self._nodes[index].kind is not Kind.OP
            for index in leaves(item.child)
        )


def _containers(module: str, route: tuple[str, ...]) -> tuple[Waypoint, ...]:
    """Return the waypoints through the modules that lie between a caller and `module`."""
    if len(route) == 1:
        return ()
    spelled_out = f".{module}".endswith("." + ".".join(route))
    owners = lineage(module)[1 : len(route)][::-1] if spelled_out else [None] * len(route)
    return tuple(
        Waypoint(label, BoxKind.CONTAINER, owner) for label, owner in zip(route[:-1], owners)
    )
