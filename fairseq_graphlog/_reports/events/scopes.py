"""Converts between the tree of boxes and TensorBoard's names, such as `encoder/layers/0/add`."""

from __future__ import annotations

import functools
import re
from typing import Iterable, Mapping, NamedTuple, Sequence

from ..._data.graph import Box, BoxKind, Child, GraphData, Kind, Node, has_modules
from ..._data.walk import readers_of
from ..crowding import grouped_children, sole_buffer

# Nodes that only TensorBoard's copy of the graph has.
FINDINGS_SCOPE = "findings"
LEGEND_SCOPE = "colour_legend"
RECORD_NODE = "_graphlog"
UNTIMED_NODE = "untimed"

_ENDS = (Kind.INPUT, Kind.OUTPUT)
# The groups that belong to the graph. Any other in a file was made for TensorBoard.
_OWN_GROUPS = ("prepare", "criterion", "finish", "not used")
_COUNTER = re.compile(r"(\(\d+\)|#\d+)$")  # release 0.1 wrote `x#2`
# The dashboard puts names into CSS selectors, and of all punctuation it escapes only this.
_SAFE_PUNCTUATION = frozenset("_-.,()[]")
# The dashboard keeps names in plain JavaScript objects, which inherit these.
_INHERITED = re.compile(
    r"__.*|length|constructor|toString|toLocaleString|valueOf|hasOwnProperty|isPrototypeOf"
    r"|propertyIsEnumerable"
)


class Scopes(NamedTuple):
    """A graph as TensorBoard shows it, with its crowded boxes grouped."""

    names: dict[int, str]  # of the nodes, by index, in the order of the scopes
    boxes: dict[str, Box]


class Names:
    """Hands out names that are unique in one scope, and safe for TensorBoard."""

    def __init__(self, reserved: Iterable[str] = (), is_root: bool = False) -> None:
        ours = (FINDINGS_SCOPE, LEGEND_SCOPE, RECORD_NODE, UNTIMED_NODE) if is_root else ()
        self._taken = {*reserved, *ours}
        self._counts: dict[str, int] = {}
        self._is_root = is_root

    def take(self, label: str) -> str:
        base = _safe(label)
        if self._is_root and _INHERITED.fullmatch(base):
            base = f"[{base}]"
        name = base
        while name in self._taken:
            count = self._counts[base] = self._counts.get(base, 1) + 1
            name = f"{base}({count})"  # TensorBoard would fold `x_1` to `x_5` into one node
        self._taken.add(name)
        return name


def scopes_of(graph: GraphData) -> Scopes:
    """Give each node and box its full name."""
    nodes, scopes = graph.nodes, Scopes({}, {})
    grouped = functools.partial(grouped_children, graph, readers_of(nodes))
    children = grouped(graph.root)
    inputs, outputs = (_batch_box(nodes, children, kind) for kind in _ENDS)
    ungrouped = {*inputs.walk(), *outputs.walk()}
    body = [each for each in children if isinstance(each, Box) or nodes[each].kind not in _ENDS]
    # A module called `input`, `output` or `criterion` is renamed, and our box is not.
    groups = (box for box in body if isinstance(box, Box) and box.kind is BoxKind.GROUP)
    ours = [box for box in groups if box.label == "criterion"][:1]
    fixed: dict[Child, str] = {box: box.label for box in (inputs, outputs, *ours)}
    labels = [node.name or _op_label(nodes, index) for index, node in enumerate(nodes)]
    pending = _named(labels, [inputs, *body, outputs], "", fixed)
    while pending:
        child, name = pending.pop()
        if isinstance(child, int):
            scopes.names[child] = name
        elif child.children:
            scopes.boxes[name] = child
            children = child.children if child in ungrouped else grouped(child)
            pending += _named(labels, children, f"{name}/", {})
    return scopes


def read_tree(nodes: Sequence[Node], boxes: Mapping[str, Box]) -> Box:
    """Build the tree from nodes with full names and from empty boxes, as a file holds them.

    Each node's name is cut down to its own part. The groups of crowded boxes are left out.
    """
    root = Box("", BoxKind.MODULE, module="")
    found = {"": root}  # for each scope, the box that takes its children
    for index, node in enumerate(nodes):
        scope, _, name = node.name.rpartition("/")
        node.name = "" if node.kind is Kind.OP else _COUNTER.sub("", name)
        new = []
        while scope not in found:
            new.append(scope)
            scope = scope.rpartition("/")[0]
        if node.kind in _ENDS:
            node.path = (*(boxes[each].label for each in new[-2::-1]), node.name)
            root.children.append(index)
            continue
        parent = found[scope]
        for scope in reversed(new):
            box = boxes[scope]
            if box.kind is not BoxKind.GROUP or box.label in _OWN_GROUPS:
                parent.children.append(box)
                parent = box
            found[scope] = parent
        parent.children.append(index)
    for box in reversed(root.walk()):
        box.has_modules |= any(map(has_modules, box.children))
    return root


def _named(
    labels: list[str], children: list[Child], prefix: str, fixed: dict[Child, str]
) -> list[tuple[Child, str]]:
    """Return the children of one scope with their full names, the last child first."""
    names = [_safe(labels[each] if isinstance(each, int) else each.label) for each in children]
    if not prefix or len(set(names)) < len(names):
        take = Names(fixed.values(), is_root=not prefix).take
        # Modules choose first, so that an op never takes a module's name.
        chosen = {each: take(name) for each, name in zip(children, names) if has_modules(each)}
        chosen.update(fixed)
        names = [chosen.get(each) or take(name) for each, name in zip(children, names)]
    return list(zip(children, map(prefix.__add__, names)))[::-1]


def _op_label(nodes: Sequence[Node], index: int) -> str:
    """Name an op after a buffer that is its only input, since TensorBoard draws no such edge."""
    buffer = sole_buffer(nodes, index)
    return nodes[index].op if buffer is None else f"{nodes[buffer].name}.{nodes[index].op}"


@functools.lru_cache(maxsize=4096)
def _safe(label: str) -> str:
    return "".join(each if _is_safe(each) else "_" for each in label.strip()) or "_"


def _is_safe(character: str) -> bool:
    if character.isascii():
        return character.isalnum() or character in _SAFE_PUNCTUATION
    return character.isprintable()


def _batch_box(nodes: Sequence[Node], children: list[Child], kind: Kind) -> Box:
    """Return the box of the inputs or the outputs, with a scope for each level of nesting."""
    boxes: dict[tuple[str, ...], Box] = {(): Box(kind.value, BoxKind.GROUP)}
    for index in children:
        if isinstance(index, int) and nodes[index].kind is kind:
            path = nodes[index].path
            for length in range(1, len(path)):
                if path[:length] not in boxes:
                    boxes[path[:length]] = Box(path[length - 1], BoxKind.GROUP)
                    boxes[path[: length - 1]].children.append(boxes[path[:length]])
            boxes[path[:-1]].children.append(index)
    return boxes[()]
