"""Groups the children of a box that has too many to read. The graph's own tree is not changed."""

from __future__ import annotations

import collections
import itertools
import math
from typing import Sequence

from .._data.graph import Box, BoxKind, Child, GraphData, Kind, Node, has_modules
from .._data.metrics import FLOPS, OUTPUT_BYTES
from .._data.recording import nodes_under
from .._view.nesting import dependencies

_MAX_CHILDREN = 40
_MAX_CHILDREN_OF_ROOT = 37  # TensorBoard's root also has the inputs, outputs and findings
_TARGET = 32  # plain ops are grouped until a box is down to this many children
_TARGET_OF_ROOT = 16
_GROUP_SIZE = 20
_OPS_IN_LABEL = 2
# A hub is a child with many edges. TensorBoard pulls it out to the side, unless its box is small.
_SMALL_BOX = 14
_HUB_EDGES = 5


def grouped_children(graph: GraphData, box: Box, group_modules: bool = True) -> list[Child]:
    """Return a box's children, some of them inside new groups if it is crowded.

    A group may be crowded too, so pass it to this function in turn. Only neighbours are grouped:
    children are in the order of their edges, so no cycle arises.
    """
    if len(box.children) <= _SMALL_BOX:
        return box.children
    nodes, is_root = graph.nodes, box is graph.root
    roles: dict[str, list[Child]] = collections.defaultdict(list)
    for child in box.children:
        roles[_role(nodes[child]) if isinstance(child, int) else "work"].append(child)
    children = roles["work"]
    if len(children) + len(roles["unused"]) <= _SMALL_BOX:
        return box.children
    if not all(map(_is_plain, children)):
        children = _group_plain_ops(nodes, children, _TARGET_OF_ROOT if is_root else _TARGET)
    limit = _MAX_CHILDREN_OF_ROOT if is_root else _MAX_CHILDREN
    is_list = box.kind is BoxKind.CONTAINER and all(map(has_modules, children))
    while len(children) > limit and not is_list and (group_modules or not box.has_modules):
        children = _group_neighbours(nodes, children, limit)
    kept = _move_to_readers(nodes, roles["read"], box, children)
    return [*roles["input"], *kept, *children, *roles["unused"], *roles["output"]]


def sole_buffer(nodes: Sequence[Node], child: Child) -> int | None:
    """Return the buffer or attribute that is this op's only input, such as a cached mask."""
    if not isinstance(child, int) or len(nodes[child].inputs) != 1:
        return None
    index = nodes[child].inputs[0][0]
    return index if nodes[index].kind is Kind.CONSTANT and not nodes[index].source else None


def _role(node: Node) -> str:
    if node.kind in (Kind.OP, Kind.MODULE):
        return "work"
    if node.kind in (Kind.INPUT, Kind.OUTPUT):
        return "input" if node.kind is Kind.INPUT else "output"
    return "read" if node.is_used_weight else "unused"


def _move_to_readers(
    nodes: Sequence[Node], tensors: list[Child], box: Box, children: list[Child]
) -> list[Child]:
    """Move each tensor into the group of its first reader. Return those that are not moved."""
    if not tensors:
        return []
    old = set(box.children)
    groups = [child for child in children if isinstance(child, Box) and child not in old]
    group_of = {each: group for group in groups for each in nodes_under(group)}
    ops = [child for child in reversed(box.children) if isinstance(child, int)]
    homes = {source: group_of.get(op) for op in ops for source, _ in nodes[op].inputs}
    moved = collections.defaultdict(list)
    for tensor in tensors:
        moved[homes.get(tensor) if isinstance(tensor, int) else None].append(tensor)
    for group in groups:
        group.children[:0] = moved[group]
    return moved[None]


def _has_hub(reads: list[set[int]]) -> bool:
    readers = collections.Counter(source for sources in reads for source in sources)
    return max([*map(len, reads), *readers.values()]) >= _HUB_EDGES


def _is_plain(child: Child) -> bool:
    """Tell whether this is an op, or a function with nothing but ops."""
    return isinstance(child, int) or (child.kind is BoxKind.FUNCTION and not child.has_modules)


def _group_plain_ops(nodes: Sequence[Node], children: list[Child], target: int) -> list[Child]:
    """Group the largest connected sets of ops between modules, until few children are left."""
    reads = dependencies(nodes, children)
    excess = len(children) - (_SMALL_BOX if _has_hub(reads) else target)
    runs: list[int] = []  # neighbouring ops share a number, and each module has its own
    for is_plain, run in itertools.groupby(children, _is_plain):
        first = len(runs)
        runs += [first if is_plain else first + offset for offset, _ in enumerate(run)]
    sets = _connected(nodes, children, reads, runs)
    for members in sorted(sets, key=len, reverse=True):
        if excess > 0:
            excess -= len(members) - 1
            members[:] = [_group(nodes, list(members))]
    return [child for members in sets for child in members]


def _group_neighbours(nodes: Sequence[Node], children: list[Child], limit: int) -> list[Child]:
    """Cut the children into even slices, and group what is connected within each."""
    size = math.ceil(len(children) / math.ceil(len(children) / _GROUP_SIZE))
    slices = [position // size for position in range(len(children))]
    sets = _connected(nodes, children, dependencies(nodes, children), slices)
    if len(sets) > max(limit, len(children) * 3 // 4):  # too few are connected to make room
        sets = [children[start : start + size] for start in range(0, len(children), size)]
    return [_group(nodes, members) for members in sets]


def _connected(
    nodes: Sequence[Node], children: list[Child], reads: list[set[int]], runs: list[int]
) -> list[list[Child]]:
    """Split each run of children into connected sets. Views of one buffer count as connected."""
    leader = list(range(len(children)))

    def find(position: int) -> int:
        while leader[position] != position:
            leader[position] = leader[leader[position]]
            position = leader[position]
        return position

    first_reader: dict[tuple[int, int], int] = {}
    for position, (child, sources, run) in enumerate(zip(children, reads, runs)):
        if (buffer := sole_buffer(nodes, child)) is not None:
            sources = {first_reader.setdefault((buffer, run), position)}
        for earlier in sources:
            if runs[earlier] == run:
                leader[find(position)] = find(earlier)
    sets = collections.defaultdict(list)
    for position, child in enumerate(children):
        sets[find(position)].append(child)
    return list(sets.values())


def _group(nodes: Sequence[Node], children: list[Child]) -> Child:
    if len(children) == 1:
        return children[0]
    box = Box("", BoxKind.GROUP, children)
    if box.has_modules:
        first, last = _module_at(box, 0), _module_at(box, -1)
        box.label = f"{first.label},..." if first is last else f"{first.label}...{last.label}"
    else:
        box.label = _label_of_ops(nodes, children)
    return box


def _module_at(box: Box, end: int) -> Box:
    """Return the first (0) or last (-1) box with modules in a group, looking inside its groups."""
    while box.kind is BoxKind.GROUP:
        box = [each for each in box.children if isinstance(each, Box) and each.has_modules][end]
    return box


def _label_of_ops(nodes: Sequence[Node], children: list[Child]) -> str:
    """Name a group after its functions, or else its heavy ops, or else those that are not views."""
    buffers = {sole_buffer(nodes, child) for child in children}
    if len(buffers) == 1 and (only := buffers.pop()) is not None:
        return nodes[only].name
    ranks: dict[str, tuple[bool, ...]] = {}
    for child in children:
        if isinstance(child, int):
            has = nodes[child].metrics.get
            ranks[nodes[child].op] = (True, not has(FLOPS.name), not has(OUTPUT_BYTES.name))
        else:
            ranks.update(dict.fromkeys(child.label.split(","), (False,)))
    has_more = ranks.pop("...", None) is not None or len(ranks) > _OPS_IN_LABEL
    chosen = sorted(ranks, key=ranks.__getitem__)[:_OPS_IN_LABEL]
    return ",".join(name for name in ranks if name in chosen) + (",..." if has_more else "")
