"""Questions about the flow of values that several checks ask."""

from __future__ import annotations

import math
from typing import Sequence

from .._data.families import MOVES
from .._data.graph import Kind
from .._data.recording import RecordedNode, Recording
from .._data.updates import OptimizerStep
from .._data.usage import nodes_of_kind, passes_gradient
from .._data.walk import downstream_of, upstream_of


def sources_of(node: RecordedNode) -> list[int]:
    return [source for source, _ in node.inputs]


def value_origins(nodes: Sequence[RecordedNode]) -> list[int]:
    """For each node, find the one that computed its values, behind any views and casts."""
    origins: list[int] = []
    for index, node in enumerate(nodes):
        origins.append(origins[node.inputs[0][0]] if node.op in MOVES and node.inputs else index)
    return origins


def leading_to_outputs(recording: Recording) -> set[int]:
    """Return the nodes that lead to the loss or, in a step without one, to a result."""
    return upstream_of(recording.nodes, nodes_of_kind(recording, Kind.OUTPUT))


def computed_from_inputs(recording: Recording) -> set[int]:
    return downstream_of(recording.readers, nodes_of_kind(recording, Kind.INPUT))


def is_weight(node: RecordedNode) -> bool:
    """Tell whether a node is a parameter, whether or not the model owns it."""
    return node.op == "parameter" and node.kind is not Kind.OP


def shape_of(node: RecordedNode) -> tuple[int, ...]:
    """Return the shape of a node's first result, or () if that is unknown."""
    return node.shape_of(0) or ()


def elements_of(node: RecordedNode) -> int:
    return math.prod(shape_of(node))


def rank_of(node: RecordedNode) -> int:
    return len(shape_of(node))


def out_of_reach(recording: Recording, step: OptimizerStep) -> list[int]:
    """Return a step's weights if it had no gradient, and their path to its own losses is cut.

    Another loss may have given them one that was cleared, as a critic's does to a generator.
    """
    if step.gradient_ratio or not step.losses or len(step.losses) == len(recording.losses):
        return []
    nodes = recording.nodes
    reached = upstream_of(nodes, step.losses, lambda index: passes_gradient(nodes[index]))
    is_used = not upstream_of(nodes, step.losses).isdisjoint(step.weights)
    return step.weights if is_used and reached.isdisjoint(step.weights) else []
