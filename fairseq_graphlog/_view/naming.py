"""Gives each node a unique scoped name that TensorBoard reads as it is meant."""

from __future__ import annotations

import dataclasses
import functools
import operator
import re
from typing import Iterable, Sequence

from .._data.graph import BoxInfo, BoxKind, Kind, Node, Status
from .._data.recording import RecordedNode
from .boxes import Box, boxes_under, held_tensor_of

# Nodes that only TensorBoard's copy of the graph has.
FINDINGS_SCOPE = "findings"
RECORD_NODE = "_graphlog"

# The dashboard puts names into CSS selectors, and of all punctuation it escapes only this.
_SAFE_PUNCTUATION = frozenset("_-.,()[]")
# The dashboard keeps names in plain JavaScript objects.
_INHERITED = re.compile(
    r"__.*|length|constructor|toString|toLocaleString|valueOf|hasOwnProperty|isPrototypeOf"
    r"|propertyIsEnumerable"
)
_drawn_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(Node)))


class Names:
    """Hands out the names of one scope."""

    def __init__(self, reserved: Iterable[str] = (), is_top: bool = False) -> None:
        self._taken = {*reserved, FINDINGS_SCOPE, RECORD_NODE} if is_top else {*reserved}
        self._counts: dict[str, int] = {}
        self._is_top = is_top

    def take(self, label: str) -> str:
        base = _safe(label)
        if self._is_top and _INHERITED.fullmatch(base):
            base = f"[{base}]"
        name = base
        while name in self._taken:
            count = self._counts[base] = self._counts.get(base, 1) + 1
            name = f"{base}({count})"  # `x_1` to `x_5` would be folded into one node
        self._taken.add(name)
        return name


def name_nodes(
    nodes: Sequence[RecordedNode], top: Box
) -> tuple[list[Node], dict[str, BoxInfo], dict[int, int]]:
    """Return the nodes that are drawn, their boxes, and the new number of each."""
    _seat_constants(nodes, top)
    inputs, outputs = (_batch_box(nodes, kind) for kind in (Kind.INPUT, Kind.OUTPUT))
    # The model gives way if it has a module called `input`, `output` or `criterion`.
    ours = [child for child in top.children[-1:] if isinstance(child, Box) and child.module is None]
    reserved = {box: box.label for box in (inputs, outputs, *ours) if _is_reserved(box)}
    top.children = [inputs, *top.children, outputs]
    names: dict[int, str] = {}
    boxes: dict[str, BoxInfo] = {}
    _name_children(nodes, top, "", reserved, names, boxes)
    number = {index: position for position, index in enumerate(names)}
    drawn = []
    for index, name in names.items():
        node = Node(*_drawn_fields(nodes[index]))
        node.name = name
        node.inputs = [(number[source], slot) for source, slot in node.inputs]
        drawn.append(node)
    return drawn, boxes, number


@functools.lru_cache(maxsize=4096)
def _safe(label: str) -> str:
    return "".join(each if _is_safe(each) else "_" for each in label.strip()) or "_"


def _is_safe(character: str) -> bool:
    if character.isascii():
        return character.isalnum() or character in _SAFE_PUNCTUATION
    return character.isprintable()


def _is_reserved(box: Box) -> bool:
    return box.label in ("input", "output", "criterion")


def _name_children(
    nodes: Sequence[RecordedNode],
    box: Box,
    prefix: str,
    reserved: dict[Box, str],
    names: dict[int, str],
    boxes: dict[str, BoxInfo],
) -> None:
    unique = Names(reserved.values(), is_top=not prefix).take
    # Modules choose first, so that an op never takes a module's name.
    modules = [child for child in box.children if isinstance(child, Box) and child.holds_model]
    chosen = {**{each: unique(each.label) for each in modules}, **reserved}
    for child in box.children:
        if isinstance(child, int):
            names[child] = prefix + unique(_label(nodes, nodes[child]))
        elif child.children:
            scope = prefix + (chosen.get(child) or unique(child.label))
            boxes[scope] = BoxInfo(child.kind, child.label, child.module)
            _name_children(nodes, child, f"{scope}/", {}, names, boxes)


def _label(nodes: Sequence[Node], node: Node) -> str:
    """An op on a held tensor alone would look like an orphan: that tensor is only a small note."""
    if node.name:
        return node.name
    held = held_tensor_of(nodes, node)
    return node.op if held is None else f"{nodes[held].name}.{node.op}"


def _batch_box(nodes: Sequence[RecordedNode], kind: Kind) -> Box:
    """Return the box of the inputs or the outputs, with a scope for each level of nesting."""
    scopes: dict[tuple[str, ...], Box] = {(): Box(kind.value, BoxKind.GROUP)}
    for index, node in enumerate(nodes):
        if node.kind is kind:
            for length in range(1, len(node.path)):
                path = node.path[:length]
                if path not in scopes:
                    scopes[path] = Box(path[-1], BoxKind.GROUP)
                    scopes[path[:-1]].children.append(scopes[path])
            scopes[node.path[:-1]].children.append(index)
    return scopes[()]


def _seat_constants(nodes: Sequence[RecordedNode], top: Box) -> None:
    """Put each parameter and buffer beside the first op that reads it."""
    readers: dict[int, tuple[bool, int, Box]] = {}
    for box in boxes_under(top):
        for index in box.children:
            if isinstance(index, int):
                reader = (nodes[index].is_summary, index, box)
                for source, _ in nodes[index].inputs:
                    if source not in readers or reader[:2] < readers[source][:2]:
                        readers[source] = reader
    for index, node in enumerate(nodes):
        if node.kind is Kind.OUTPUT:
            for source, _ in node.inputs:
                readers.setdefault(source, (False, index, top))
    for source, (_, reader_index, box) in sorted(readers.items()):
        node = nodes[source]
        if node.kind in (Kind.PARAMETER, Kind.CONSTANT) and node.status is not Status.NOT_RUN:
            reader_module = nodes[reader_index].module
            if node.module is None:
                node.module = reader_module
            elif node.module and node.module != reader_module:
                node.name = f"{node.module.rpartition('.')[2]}.{node.name}"
            box.children.insert(0, source)
