"""The outputs that a graph shows: what the model returned, and each backward pass's loss."""

from __future__ import annotations

from typing import Hashable, Sequence

from .._data.graph import RETURNED, Argument, Arguments, Edge, Kind, Status
from .._data.recording import Condition, RecordedNode, Recording, output_node
from .._data.usage import nodes_of_kind, passes_gradient
from .._data.walk import upstream_of

LOSS = ("loss",)  # the path of that output


def add_results(draft: Recording, recording: Recording) -> None:
    """Add an output for each named result of the model."""
    if not recording.losses:  # the results are the outputs already
        return
    for model in recording.observations.models:
        for name, (index, slot) in recording.modules[model].outputs.items():
            path = tuple(f"{model}/{name}".lstrip("/").split("/"))
            if recording.nodes[index].kind is Kind.OP and path[:1] != LOSS:
                draft.nodes.append(_output(draft, RETURNED, path, [(index, slot)]))


def split_losses(draft: Recording) -> None:
    """If the code has several backward passes, give each an output with its line and optimizer."""
    passes = draft.observations.backward_passes
    if len(passes) < 2:
        return
    outputs = []
    for site, (name, location, losses) in passes.items():
        output = _output(draft, "output", (name,), losses)
        output.site, output.location = site, location
        output.arguments = _optimizers(draft, {index for index, _ in losses})
        outputs.append(output)
    (joint,) = loss_outputs(draft)
    draft.nodes[joint] = outputs[0]
    draft.nodes += outputs[1:]


def loss_outputs(recording: Recording) -> list[int]:
    """Return the outputs of a training step that are not results of the model."""
    outputs = nodes_of_kind(recording, Kind.OUTPUT) if recording.losses else ()
    return [index for index in outputs if recording.nodes[index].op != RETURNED]


def merge_results(recording: Recording, has_search: bool) -> None:
    """Merge outputs with the same path: losses, and a search's `hypotheses/<n>/tokens`."""
    first: dict[Hashable, tuple[RecordedNode, dict[Edge, None]]] = {}
    for node in map(recording.edit, nodes_of_kind(recording, Kind.OUTPUT)):
        if has_search or len(node.path) > 1 or node.path == LOSS:
            if has_search and not node.path[-1].isdigit():
                node.path = tuple(part for part in node.path if not part.isdigit())
            kept, edges = first.setdefault((node.path, node.site), (node, {}))
            edges.update(dict.fromkeys(node.inputs))
            if kept is not node:
                kept.repeats += 1
                node.kind, node.inputs = Kind.OP, ()  # an op in no call is not drawn
    for kept, edges in first.values():
        kept.inputs = tuple(edges)


def _output(
    draft: Recording, op: str, path: tuple[str, ...], edges: Sequence[Edge]
) -> RecordedNode:
    source, output = draft.nodes[edges[0][0]], output_node(draft, op, path, edges)
    is_reached = source.status in (Status.NAN, Status.NOT_FINITE)
    if is_reached and (source.values or 0) >= Condition.INFINITE:
        output.status = Status.NOT_FINITE
    return output


def _optimizers(recording: Recording, losses: set[int]) -> Arguments:
    """Name the steps that followed these losses' pass, and whose weights their gradient reaches."""
    nodes = recording.nodes
    ops = upstream_of(nodes, losses, lambda index: passes_gradient(nodes[index]))
    reached = {source for index in ops for source, _ in nodes[index].inputs}
    return Arguments(
        Argument("", f"{step.optimizer}.step at {step.source}")
        for step in recording.observations.updates.steps
        if not (step.is_by_hand or losses.isdisjoint(step.losses))
        if not reached.isdisjoint(step.weights)
    )
