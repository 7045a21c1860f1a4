"""Gives each tensor that a folded loop carries a `next_pass` node, directly in the loop's box.

TensorBoard drops an edge from a node to itself, and a closed box would hide a cycle inside it.
"""

from __future__ import annotations

from .._data.graph import Edge, Kind, Node, Status
from .._data.recording import Call, RecordedNode, Recording

NEXT_PASS = "next_pass"


def is_way_back(node: Node) -> bool:
    return node.op == NEXT_PASS and node.kind is Kind.OP


def add_way_back(
    recording: Recording, loop: Call, module: str | None, edge: Edge, name: str
) -> int:
    """Add the node that hands an output to the next pass. `name` is its variable's, if known."""
    index, slot = edge
    op = recording.nodes[index]
    status = Status.NOT_FINITE if op.status is Status.NAN else op.status
    loop.children.append(len(recording.nodes))
    recording.nodes.append(
        RecordedNode(
            NEXT_PASS,
            name=name or _name_after_producer(recording, op, slot, module),
            inputs=[edge],
            shapes=op.shapes[slot : slot + 1],
            dtypes=op.dtypes[slot : slot + 1],
            device=op.device,
            module=module,
            source=op.source,
            location=op.location,
            status=status if status in (Status.FROZEN, Status.NOT_FINITE) else Status.OK,
        )
    )
    return len(recording.nodes) - 1


def _name_after_producer(
    recording: Recording, op: RecordedNode, slot: int, module: str | None
) -> str:
    """Name a state after the buffer that an op writes to, or else after its module and the op."""
    name = op.op if len(op.shapes) < 2 else f"{op.op}[{slot}]"
    if op.writes and op.inputs and (written := recording.nodes[op.inputs[0][0]]).is_used_weight:
        name = written.name
    inner = (op.module or "")[len(module or "") :].strip(".")
    return f"{inner}.{name}" if inner else name
