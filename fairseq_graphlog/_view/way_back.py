"""Adds a `next_pass` node where an op of a folded loop reads its own earlier output.

TensorBoard drops an edge from a node to itself, and a closed box would hide it.
"""

from __future__ import annotations

from typing import Mapping, Sequence

from .._data.graph import Status
from .._data.recording import Call, RecordedNode, Recording

NEXT_PASS = "next_pass"


def draw_ways_back(recording: Recording, carried: Mapping[int, Sequence[int]]) -> None:
    """Lead each op's carried outputs to a node at the end of its innermost loop, and back."""

    def visit(call: Call, module: str | None, ways: Call, loop_module: str | None) -> None:
        if call.module is not None:
            module = call.module
        if call.passes:
            ways, loop_module = Call(NEXT_PASS), module
        for child in call.children:
            if isinstance(child, Call):
                visit(child, module, ways, loop_module)
            elif child in carried:
                ways.children.append(_add_way(recording, child, carried[child], loop_module))
        if call.passes and ways.children:
            call.children.append(ways)

    if carried:
        visit(recording.root, None, Call(NEXT_PASS), None)


def _add_way(recording: Recording, index: int, slots: Sequence[int], module: str | None) -> int:
    op, way = recording.edit(index), len(recording.nodes)
    recording.nodes.append(
        RecordedNode(
            NEXT_PASS,
            inputs=[(index, slot) for slot in slots],
            shapes=tuple(each for slot in slots for each in op.shapes[slot : slot + 1]),
            dtypes=tuple(each for slot in slots for each in op.dtypes[slot : slot + 1]),
            device=op.device,
            module=module,
            source=op.source,
            status=Status.FROZEN if op.status is Status.FROZEN else Status.OK,
        )
    )
    op.inputs = [*op.inputs, *((way, slot) for slot in range(len(slots)))]
    return way
