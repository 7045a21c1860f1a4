"""Shows what the model returned, in a step whose only output would otherwise be the loss."""

from __future__ import annotations

from .._data.graph import RETURNED, Kind, Status
from .._data.recording import Condition, RecordedNode, Recording, Role
from .generation import LOSS


def add_results(draft: Recording, recording: Recording) -> None:
    """Add an output for each named result of the model that the code around it went on to read."""
    if not recording.losses:  # the results are the outputs already
        return
    nodes = recording.nodes
    for model in recording.observations.models:
        for name, (index, slot) in recording.modules[model].outputs.items():
            node = nodes[index]
            # Only one reader gets the `identity` of a module that returned its input.
            edge = node.inputs[0] if node.role is Role.IDENTITY else (index, slot)
            readers = (nodes[each] for each in recording.readers[edge[0]] if each > index)
            outside = (each for each in readers if each.kind is Kind.OP and each.module is None)
            path = tuple(f"{model}/{name}".lstrip("/").split("/"))
            is_new = node.kind is Kind.OP and path[:1] != LOSS
            if is_new and any(edge in each.inputs for each in outside):
                result = RecordedNode(RETURNED, Kind.OUTPUT, path[-1], [(index, slot)], path=path)
                result.shapes, result.device = node.shapes[slot : slot + 1], node.device
                result.dtypes = node.dtypes[slot : slot + 1]
                is_reached = draft.nodes[index].status in (Status.NAN, Status.NOT_FINITE)
                if is_reached and (node.values or 0) >= Condition.INFINITE:
                    result.status = Status.NOT_FINITE
                draft.nodes.append(result)
