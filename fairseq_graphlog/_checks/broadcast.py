"""`broadcast`: tensors such as [N, 1] and [N] broadcast to [N, N], and the loss sums that up.

Two operands *mismatch* if they have the same axes in different places. Their result then holds
every pair of examples. That is a bug unless the code shows that it wants the pairs.
"""

from __future__ import annotations

import math
from typing import Iterable, NamedTuple, Sequence

from .._data import families
from .._data.families import names
from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Edge, Kind, format_shape
from .._data.recording import RecordedNode, Recording, Role
from .._data.walk import downstream_of
from .dataflow import computed_from_inputs, is_weight, leading_to_outputs, value_origins
from .wording import OpProblem, culprit, merge_op_problems

_LOSSES = names(
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss gaussian_nll_loss dist "
    "binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss margin_ranking_loss"
)
_BINARY = _LOSSES | families.SUMS | families.SCALINGS | names("pow where minimum maximum xlogy")
_REDUCTIONS = _LOSSES | names("mean sum nanmean nansum norm linalg_norm linalg_vector_norm std var")
# Ranking losses and kernels apply one of these to all the pairs.
_RANKING = names("relu softplus sigmoid log_sigmoid logsigmoid exp clamp clamp_min clip tanh")
# They treat all pairs alike. A transpose is left out: it shows that a matrix is intended.
_ELEMENTWISE = _BINARY.union(
    _RANKING,
    names("neg abs square sqrt log log1p cosh min max lt le gt ge masked_fill"),
    families.RESHAPES | families.COPIES | families.DETACHES | families.CASTS,
)
# With these, code adds or moves an axis of size 1, or keeps one with `keepdim`.
_PLACING_AXES = families.TRANSPOSES.union(
    families.RESHAPES - names("flatten ravel squeeze"), names("getitem expand sum mean norm")
)


class _Mismatch(NamedTuple):
    """An op whose operands have the same axes in different places."""

    node: int
    operands: tuple[Edge, Edge]
    shape: tuple[int, ...]  # after broadcasting


def check(recording: Recording) -> Iterable[Diagnosis]:
    if not recording.losses:
        return []
    nodes = recording.nodes
    binary = [index for index, node in enumerate(nodes) if node.op in _BINARY]
    mismatches = [found for index in binary if (found := _find_mismatch(nodes, index))]
    if not mismatches:
        return []
    origins, weights, reshaped = value_origins(nodes), _weights_only(recording), _reshaped(nodes)
    suspects = {}
    for mismatch in mismatches:
        (left, _), (right, _) = mismatch.operands
        # Pairs of one tensor, or axes added on both sides, are intended. A weight is no example.
        is_intended = origins[left] == origins[right] or {left, right} <= reshaped
        if not is_intended and weights.isdisjoint((left, right)):
            suspects[mismatch.node] = mismatch
    summed, ranked = _follow_pairs(recording, suspects)
    problems = (_describe(recording, suspects[i], reshaped, i in ranked) for i in sorted(summed))
    return merge_op_problems(recording, "broadcast", problems)


def _find_mismatch(nodes: Sequence[RecordedNode], index: int) -> _Mismatch | None:
    edges = nodes[index].inputs
    for first, second in zip(edges, edges[1:]):
        left, right = _shape(nodes, first), _shape(nodes, second)
        if left == right or [n for n in left if n != 1] != [n for n in right if n != 1]:
            continue
        rank = max(len(left), len(right))
        shape = tuple(map(max, *((1,) * (rank - len(each)) + each for each in (left, right))))
        if math.prod(shape) > math.prod(left) > 0:
            return _Mismatch(index, (first, second), shape)
    return None


def _shape(nodes: Sequence[RecordedNode], edge: Edge) -> tuple[int, ...]:
    shapes = nodes[edge[0]].shapes
    return (shapes[edge[1]] if edge[1] < len(shapes) else None) or ()


def _weights_only(recording: Recording) -> set[int]:
    """Return the parameters and buffers, and what is computed from them without the batch."""
    weights = (
        index
        for index, node in enumerate(recording.nodes)
        if is_weight(node) or (node.kind is Kind.CONSTANT and node.module is not None)
    )
    return downstream_of(recording.readers, weights) - computed_from_inputs(recording)


def _reshaped(nodes: Sequence[RecordedNode]) -> set[int]:
    """Return the nodes that have an axis of size 1 because the code put it there, as `x[None]`."""
    found: set[int] = set()
    for index, node in enumerate(nodes):
        if node.inputs and 1 in (shape := _shape(nodes, (index, 0))):
            keeps_axes = len(shape) >= len(_shape(nodes, node.inputs[0]))
            inherits = any(e[0] in found and _shape(nodes, e) == shape for e in node.inputs)
            may_be_indexing = node.role is Role.OPAQUE  # torch 1.13 hides `x[None]`
            if inherits or (keeps_axes and (node.op in _PLACING_AXES or may_be_indexing)):
                found.add(index)
    return found


def _follow_pairs(recording: Recording, starts: dict[int, _Mismatch]) -> tuple[set[int], set[int]]:
    """Return the mismatches whose pairs are only summed up, and those that meet a `_RANKING` op.

    Code that wants the pairs goes on to mask them, pick among them, or combine them with a matrix.
    """
    nodes = recording.nodes
    pairs_from: dict[int, int] = {}  # for each node that holds pairs, the first mismatch behind it
    summed, intended, ranked = set(), set(), set()
    for index in sorted(leading_to_outputs(recording)):
        node = nodes[index]
        edges = [edge for edge in node.inputs if edge[0] in pairs_from]
        if edges:
            behind = {pairs_from[source] for source, _ in edges}
            size = max(math.prod(_shape(nodes, edge)) for edge in edges)
        elif index in starts:
            behind, size = {index}, math.prod(starts[index].shape)
        else:
            continue
        result = math.prod(_shape(nodes, (index, 0)))
        others = (math.prod(_shape(nodes, edge)) for edge in node.inputs if edge not in edges)
        treats_alike = node.op in _REDUCTIONS or (node.op in _ELEMENTWISE and result == size)
        if not treats_alike or any(each >= size for each in others):
            intended |= behind
        elif result == 1:
            summed |= behind
        else:
            pairs_from[index] = min(behind)
            if node.op in _RANKING:
                ranked.add(min(behind))
    return summed - intended, ranked


def _describe(
    recording: Recording, mismatch: _Mismatch, reshaped: set[int], is_ranked: bool
) -> OpProblem:
    nodes, operands = recording.nodes, [source for source, _ in mismatch.operands]
    left, right = (_shape(nodes, edge) for edge in mismatch.operands)
    # An axis added on one side may be for a ranking, to match the batch's own, or for distances.
    matches_batch = len(left) == len(right) and any(nodes[i].kind is Kind.INPUT for i in operands)
    has_features = sum(size > 1 for size in mismatch.shape) > 2
    is_unsure = not reshaped.isdisjoint(operands) and (is_ranked or matches_batch or has_features)
    place = culprit(recording, mismatch.node)
    message = (
        f"{place.text} broadcasts {format_shape(left)} and {format_shape(right)} to"
        f" {format_shape(mismatch.shape)}, so the loss pairs each example with every other."
        " Give both the same shape, with `squeeze` or `unsqueeze`"
    )
    return OpProblem(place, message, (mismatch.node,), INFO if is_unsure else WARNING)
