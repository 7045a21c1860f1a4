"""Splits up scopes that hold too many children to read."""

from __future__ import annotations

import collections
import itertools
from typing import Sequence

from .._data.graph import BoxKind, Kind, Node
from .._data.metrics import FLOPS, OUTPUT_BYTES
from .boxes import Box, Child, boxes_under, held_tensor_of, holds_model
from .nesting import dependencies

_LIMIT = 40
_COMFORTABLE = 32
_COMFORTABLE_AT_TOP = 16
_GROUP_SIZE = 20
_OURS_AT_TOP = 3  # the inputs, the outputs and the findings
_OPS_IN_LABEL = 2
# In a larger scope, TensorBoard pulls a child with this many edges out to the side.
_HUB_STAYS_IN_PLACE = 14
_HUB_EDGES = 5


def thin_out(nodes: Sequence[Node], top: Box) -> None:
    """Group neighbours only: children are in the order of their edges, so no cycle arises."""
    for box in boxes_under(top):
        if len(box.children) <= _HUB_STAYS_IN_PLACE:
            continue
        parameters = [child for child in box.children if _is_parameter(nodes, child)]
        children = [child for child in box.children if not _is_parameter(nodes, child)]
        if not all(_is_plain(child) for child in children):
            comfortable = _COMFORTABLE_AT_TOP if box is top else _COMFORTABLE
            if _has_hub(dependencies(nodes, children)):
                comfortable = _HUB_STAYS_IN_PLACE
            children = _group_plain_runs(nodes, children, len(children) - comfortable)
        room = _LIMIT - _OURS_AT_TOP * (box is top)
        is_list = box.kind is BoxKind.CONTAINER and all(map(holds_model, children))
        while len(children) > room and not is_list:
            children = _group_stretches(nodes, children, room)
        box.children = children + parameters


def _has_hub(reads: list[set[int]]) -> bool:
    readers = collections.Counter(source for sources in reads for source in sources)
    return max([*map(len, reads), *readers.values()]) >= _HUB_EDGES


def _is_parameter(nodes: Sequence[Node], child: Child) -> bool:
    return isinstance(child, int) and nodes[child].kind is Kind.PARAMETER


def _is_plain(child: Child) -> bool:
    return isinstance(child, int) or (child.kind is BoxKind.FUNCTION and not child.holds_model)


def _group_plain_runs(nodes: Sequence[Node], children: list[Child], excess: int) -> list[Child]:
    """Box the largest connected sets of ops between modules, until the excess is gone."""
    sets = []
    for is_plain, run in itertools.groupby(children, _is_plain):
        members = list(run)
        sets += _connected(nodes, members) if is_plain else [[child] for child in members]
    for members in sorted(sets, key=len, reverse=True):
        if excess > 0:
            excess -= len(members) - 1
            members[:] = [_group(nodes, list(members))]
    return [child for members in sets for child in members]


def _group_stretches(nodes: Sequence[Node], children: list[Child], room: int) -> list[Child]:
    parts = -(-len(children) // _GROUP_SIZE)
    size = -(-len(children) // parts)
    stretches = [children[start : start + size] for start in range(0, len(children), size)]
    sets = [members for stretch in stretches for members in _connected(nodes, stretch)]
    if len(sets) > max(room, len(children) * 3 // 4):
        sets = stretches  # too many lie side by side: nothing else would make room
    return [_group(nodes, members) for members in sets]


def _connected(nodes: Sequence[Node], children: list[Child]) -> list[list[Child]]:
    """Split neighbours into sets with no edge between them. Views of one tensor stay together."""
    leader = list(range(len(children)))

    def find(position: int) -> int:
        while leader[position] != position:
            leader[position] = leader[leader[position]]
            position = leader[position]
        return position

    first_reader: dict[int, int] = {}
    for position, (child, reads) in enumerate(zip(children, dependencies(nodes, children))):
        if (held := _held_tensor(nodes, child)) is not None:
            reads = {*reads, first_reader.setdefault(held, position)}
        for earlier in reads:
            leader[find(position)] = find(earlier)
    sets = collections.defaultdict(list)
    for position, child in enumerate(children):
        sets[find(position)].append(child)
    return list(sets.values())


def _held_tensor(nodes: Sequence[Node], child: Child) -> int | None:
    return held_tensor_of(nodes, nodes[child]) if isinstance(child, int) else None


def _group(nodes: Sequence[Node], children: list[Child]) -> Child:
    if len(children) == 1:
        return children[0]
    box = Box("", BoxKind.GROUP, children, holds_model=any(map(holds_model, children)))
    box.label = _module_range(box) if box.holds_model else _chief_ops(nodes, children)
    return box


def _module_range(group: Box) -> str:
    first, last = _outer_module(group, 0), _outer_module(group, -1)
    return f"{first.label},..." if first is last else f"{first.label}...{last.label}"


def _outer_module(box: Box, end: int) -> Box:
    while box.kind is BoxKind.GROUP:
        inner = [each for each in box.children if isinstance(each, Box) and each.holds_model]
        if not inner:
            break
        box = inner[end]
    return box


def _chief_ops(nodes: Sequence[Node], children: list[Child]) -> str:
    """Name a group after its functions, or else its heavy ops, or those that are no views."""
    held = {_held_tensor(nodes, child) for child in children}
    if len(held) == 1 and (only := held.pop()) is not None:
        return nodes[only].name
    ranks: dict[str, tuple[bool, ...]] = {}
    for child in children:
        if isinstance(child, int):
            has = nodes[child].metrics.get
            ranks[nodes[child].op] = (True, not has(FLOPS.name), not has(OUTPUT_BYTES.name))
        else:
            ranks.update(dict.fromkeys(child.label.split(","), (False,)))
    has_more = ranks.pop("...", None) is not None or len(ranks) > _OPS_IN_LABEL
    chief = sorted(ranks, key=ranks.__getitem__)[:_OPS_IN_LABEL]
    return ",".join([name for name in ranks if name in chief] + ["..."] * has_more)
