"""Families of ops, by the names under which they are recorded, and walks through them."""

from __future__ import annotations

from typing import AbstractSet, Sequence

from .._data.graph import Kind
from .._data.recording import RecordedNode, Recording
from .._data.walk import upstream_of


def names(text: str) -> frozenset[str]:
    """Return these ops, each also in its in-place, augmented and reflected spelling."""
    forms = ("{}", "{}_", "i{}", "r{}")
    return frozenset(form.format(name) for name in text.split() for form in forms)


TRANSPOSES = names("t T mT transpose permute swapaxes swapdims movedim")
# They hand on the values of their first operand, or some of them, as they are.
MOVES = TRANSPOSES | names(
    "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze contiguous clone "
    "getitem select narrow index_select masked_select gather chunk split unbind flip roll alias "
    "expand expand_as repeat repeat_interleave tile identity detach data "
    "to type type_as float double half bfloat16 cpu cuda"
)
SUMS = names("add sub subtract")
SCALINGS = names("mul multiply div divide truediv true_divide")
# Adding the same number to all their inputs changes nothing.
IGNORE_SHIFTS = names(
    "softmax log_softmax _softmax _log_softmax gumbel_softmax cross_entropy cross_entropy_loss "
    "batch_norm instance_norm layer_norm group_norm native_batch_norm native_layer_norm "
    "native_group_norm"
)


def first_operand(node: RecordedNode) -> int | None:
    return node.inputs[0][0] if node.inputs else None


def unmoved(nodes: Sequence[RecordedNode]) -> list[int]:
    """For each node, find the one that computed its values, behind any views and casts."""
    roots: list[int] = []
    for index, node in enumerate(nodes):
        roots.append(roots[node.inputs[0][0]] if node.op in MOVES and node.inputs else index)
    return roots


def useful(recording: Recording) -> AbstractSet[int]:
    """Return the nodes that lead to the loss or, in a step without one, to a result."""
    nodes = recording.nodes
    return upstream_of(nodes, (i for i, node in enumerate(nodes) if node.kind is Kind.OUTPUT))


def is_weight(node: RecordedNode) -> bool:
    """Tell whether this is a parameter, be it the model's or not."""
    return node.op == "parameter" and node.kind is not Kind.OP
