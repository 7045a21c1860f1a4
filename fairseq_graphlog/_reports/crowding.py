"""Groups the children of a box that has too many to read. The graph's own tree is not changed."""

from __future__ import annotations

import collections
import math
from typing import Sequence

from .._data.graph import Box, BoxKind, Child, GraphData, Kind, Node, has_modules
from .._data.messages import without_numbers
from .._data.metrics import FLOPS, OUTPUT_BYTES
from .._data.recording import nodes_under
from .._data.walk import Readers
from .._view.grouping import Grouping, dependencies

# These are choices of what one screen of TensorBoard can show, and were not measured.
_MAX_CHILDREN = 40  # past this, modules are grouped too
_MAX_CHILDREN_OF_ROOT = 37  # TensorBoard's root also has the inputs, outputs and findings
_MOST_CHILDREN = 200  # past this they are cut into parts, even if no true group is left
_TARGET = 32  # plain ops are grouped until a box is down to this many children
_TARGET_OF_ROOT = 16  # fewer, since it is the first thing that a reader sees
_GROUP_SIZE = 20  # half the limit, so that an opened group is not crowded itself
_MOST_LEFT = 0.75  # of the children: a round of joining that leaves more has achieved too little
_OPS_IN_LABEL = 2  # TensorBoard cuts a label at about 18 characters
# A hub is a child with many edges. TensorBoard pulls it out to the side, unless its box is small.
_SMALL_BOX = 14
_HUB_EDGES = 5


def grouped_children(
    graph: GraphData, readers: Readers, box: Box, *, group_modules: bool = True
) -> list[Child]:
    """Return a box's children, some of them inside new groups if it is crowded.

    A group may be crowded too, so pass it to this function in turn. All that enters a group reaches
    all that leaves it, so some boxes stay crowded.
    """
    if len(box.children) <= _SMALL_BOX:
        return box.children
    nodes, is_root = graph.nodes, box is graph.root
    roles: dict[str, list[Child]] = collections.defaultdict(list)
    for child in box.children:
        roles[_role(nodes[child]) if isinstance(child, int) else "work"].append(child)
    children, back_edges = roles["work"], roles["back edge"]
    if len(children) + len(back_edges) + len(roles["unused"]) <= _SMALL_BOX:
        return box.children
    if 1 < sum(map(_is_plain, children)) < len(children):
        target = _TARGET_OF_ROOT if is_root else _TARGET
        target = _SMALL_BOX if _has_hub(dependencies(nodes, children)) else target
        children = _group_plain_ops(nodes, readers, children, limit=target - len(back_edges))
    is_list = box.kind is BoxKind.CONTAINER and all(map(has_modules, children))
    if not is_list and (group_modules or not box.has_modules):
        limit = _MAX_CHILDREN_OF_ROOT if is_root else _MAX_CHILDREN
        if box.kind is not BoxKind.GROUP and len(back_edges) > limit // 2:
            back_edges = _group_back_edges(
                nodes, children, [i for i in back_edges if isinstance(i, int)]
            )
        children = _group_any(
            nodes, readers, children, limit=max(limit - len(back_edges), limit // 2)
        )
    kept = _move_to_readers(nodes, roles["read"], box, children=children)
    return [*roles["input"], *kept, *children, *back_edges, *roles["unused"], *roles["output"]]


def sole_buffer(nodes: Sequence[Node], child: Child) -> int | None:
    """Return the buffer or attribute that is this op's only input, such as a cached mask."""
    if not isinstance(child, int) or len(nodes[child].inputs) != 1:
        return None
    index = nodes[child].inputs[0][0]
    return index if nodes[index].kind is Kind.CONSTANT and not nodes[index].source else None


def _role(node: Node) -> str:
    if node.kind in (Kind.OP, Kind.MODULE):
        return "back edge" if node.is_back_edge else "work"
    if node.kind in (Kind.INPUT, Kind.OUTPUT):
        return "input" if node.kind is Kind.INPUT else "output"
    return "read" if node.is_used_weight else "unused"


def _move_to_readers(
    nodes: Sequence[Node], tensors: list[Child], box: Box, *, children: list[Child]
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


def _group_plain_ops(
    nodes: Sequence[Node], readers: Readers, children: list[Child], *, limit: int
) -> list[Child]:
    """Group the largest connected sets of ops, until few children are left."""
    excess = len(children) - limit
    if excess <= 0:
        return children
    plain = (position for position, child in enumerate(children) if _is_plain(child))
    sets: dict[int, list[Child]] = collections.defaultdict(list)
    for group in Grouping(nodes, readers, children, free=plain).join().groups():
        buffer = None if group[1:] else sole_buffer(nodes, children[group[0]])
        sets[group[0] if buffer is None else ~buffer] += (children[each] for each in group)
    for members in sorted(sets.values(), key=len, reverse=True):
        if excess > 0:
            excess -= len(members) - 1
            members[:] = [_group(nodes, list(members))]
    return [child for members in sets.values() for child in members]


def _group_any(
    nodes: Sequence[Node], readers: Readers, children: list[Child], *, limit: int
) -> list[Child]:
    """Make groups of even size, and groups of those, until few are left or none can be joined."""
    while len(children) > limit:
        count = len(children)
        size = math.ceil(count / math.ceil(count / _GROUP_SIZE))
        grouping = Grouping(nodes, readers, children).join(size)
        if len(grouping.groups()) > max(limit, int(count * _MOST_LEFT)):  # too few are connected
            grouping.join(size, side_by_side=True)
        children = [_group(nodes, [children[i] for i in each]) for each in grouping.groups()]
        # Where only one group can grow, each round would wrap it in another, hundreds deep.
        if len(children) == count or len(children) > max(_MOST_CHILDREN, count * _MOST_LEFT):
            break
    if len(children) <= _MOST_CHILDREN:
        return children
    size = math.ceil(len(children) / _GROUP_SIZE)
    parts = [children[start : start + size] for start in range(0, len(children), size)]
    return [
        Box(f"part {number} of {len(parts)}", BoxKind.GROUP, part)
        for number, part in enumerate(parts, 1)
    ]


def _group_back_edges(
    nodes: Sequence[Node], children: list[Child], back_edges: list[int]
) -> list[Child]:
    """Group the like states that come from one child, such as the `keys` of a decoder's layers."""
    reads = dependencies(nodes, [*children, *back_edges])[len(children) :]
    sets: dict[object, list[Child]] = collections.defaultdict(list)
    for index, sources in zip(back_edges, reads):
        sets[without_numbers(nodes[index].name), frozenset(sources)].append(index)
    return [_group(nodes, members) for members in sets.values()]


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
            ranks[nodes[child].name or nodes[child].op] = (
                True,
                not has(FLOPS.name),
                not has(OUTPUT_BYTES.name),
            )
        else:
            ranks.update(dict.fromkeys(child.label.split(","), (False,)))
    has_more = ranks.pop("...", None) is not None or len(ranks) > _OPS_IN_LABEL
    chosen = sorted(ranks, key=ranks.__getitem__)[:_OPS_IN_LABEL]
    return ",".join(name for name in ranks if name in chosen) + (",..." if has_more else "")
