"""`broadcast`: a column meets a row of other data, and the loss sums up all the pairs."""

from __future__ import annotations

import math
from typing import AbstractSet, Iterator, NamedTuple, Sequence

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Edge, Kind, format_shape
from .._data.recording import RecordedNode, Recording, Role
from . import ops
from .wording import Remark, culprit, once_per_line

_LOSSES = ops.names(
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div poisson_nll_loss gaussian_nll_loss dist "
    "binary_cross_entropy binary_cross_entropy_with_logits soft_margin_loss margin_ranking_loss"
)
_PAIRWISE = _LOSSES | ops.SUMS | ops.SCALINGS | ops.names("pow where minimum maximum xlogy")
_TOTALS = _LOSSES | ops.names("mean sum nanmean nansum norm linalg_norm linalg_vector_norm std var")
_SHAPING = ops.TRANSPOSES | ops.names("view reshape unsqueeze getitem expand sum mean norm")
# Losses that rank, and kernels, are made of these.
_COMPARING = ops.names("relu softplus sigmoid log_sigmoid logsigmoid exp clamp clamp_min clip tanh")
_ELEMENTWISE = (
    _PAIRWISE
    | _COMPARING
    | ops.names("neg abs square sqrt log log1p cosh min max lt le gt ge masked_fill")
    | ops.names("view reshape flatten squeeze contiguous clone detach data identity")
    | ops.names("to type type_as float double")
)


class _Slip(NamedTuple):
    """An op whose operands have the same axes, but not in the same places."""

    node: int
    operands: tuple[Edge, Edge]
    shape: tuple[int, ...]  # of all the pairs


def check(recording: Recording) -> Iterator[Diagnosis]:
    nodes = recording.nodes
    found = (_slip(nodes, i) for i, node in enumerate(nodes) if node.op in _PAIRWISE)
    slips = [slip for slip in found if slip] if recording.losses else []
    return once_per_line(recording, "broadcast", _remarks(recording, slips) if slips else ())


def _slip(nodes: Sequence[RecordedNode], index: int) -> _Slip | None:
    edges = nodes[index].inputs
    for first, second in zip(edges, edges[1:]):
        left, right = _shape(nodes, first), _shape(nodes, second)
        if left == right or [n for n in left if n != 1] != [n for n in right if n != 1]:
            continue
        rank = max(len(left), len(right))
        shape = tuple(map(max, *((1,) * (rank - len(each)) + each for each in (left, right))))
        if math.prod(shape) > math.prod(left) > 0:
            return _Slip(index, (first, second), shape)
    return None


def _shape(nodes: Sequence[RecordedNode], edge: Edge) -> tuple[int, ...]:
    shapes = nodes[edge[0]].shapes
    return (shapes[edge[1]] if edge[1] < len(shapes) else None) or ()


def _remarks(recording: Recording, slips: list[_Slip]) -> Iterator[Remark]:
    nodes = recording.nodes
    roots, weights, turned = ops.unmoved(nodes), _made_of_weights(nodes), _turned(nodes)
    slips = [
        slip
        for slip in slips
        if len({roots[source] for source, _ in slip.operands}) == 2
        if weights.isdisjoint(source for source, _ in slip.operands)
        if not turned.issuperset(source for source, _ in slip.operands)
    ]
    summed, compared = _fates(recording, slips)
    for slip in slips:
        if slip.node in summed:
            is_unsure = _may_be_meant(nodes, slip, turned, slip.node in compared)
            place = culprit(recording, slip.node, in_backward=False)
            left, right = (format_shape(_shape(nodes, edge)) for edge in slip.operands)
            message = (
                f"{place.text} broadcasts {left} and {right} to {format_shape(slip.shape)}, so the"
                " loss pairs each example with every other. Give both the same shape"
            )
            yield Remark(place, message, (slip.node,), INFO if is_unsure else WARNING)


def _may_be_meant(
    nodes: Sequence[RecordedNode], slip: _Slip, turned: set[int], is_compared: bool
) -> bool:
    """An axis that is added on one side may be for a ranking, or match one that the batch has."""
    operands = [source for source, _ in slip.operands]
    is_same_rank = len({len(_shape(nodes, edge)) for edge in slip.operands}) == 1
    came_so = is_same_rank and any(nodes[each].kind is Kind.INPUT for each in operands)
    has_features = sum(size > 1 for size in slip.shape) > 2  # as in `a[:, None] - b`, for distances
    return not turned.isdisjoint(operands) and (is_compared or came_so or has_features)


def _made_of_weights(nodes: Sequence[RecordedNode]) -> set[int]:
    """Return what comes of the model's own tensors alone: its size is the batch's by chance."""
    found: set[int] = set()
    data: set[int] = set()
    for index, node in enumerate(nodes):
        sources = [source for source, _ in node.inputs]
        is_buffer = node.kind is Kind.CONSTANT and node.module is not None
        if node.kind is Kind.INPUT or not data.isdisjoint(sources):
            data.add(index)
        elif ops.is_weight(node) or is_buffer or not found.isdisjoint(sources):
            found.add(index)
    return found


def _turned(nodes: Sequence[RecordedNode]) -> set[int]:
    """Return the nodes that the code itself made a column or a row."""
    found: set[int] = set()
    for index, node in enumerate(nodes):
        if node.inputs and 1 in (shape := _shape(nodes, (index, 0))):
            keeps_axes = len(shape) >= len(_shape(nodes, node.inputs[0]))
            inherits = any(e[0] in found and _shape(nodes, e) == shape for e in node.inputs)
            may_shape = node.op in _SHAPING or node.role is Role.OPAQUE  # torch 1.13 hides `[None]`
            if inherits or (keeps_axes and may_shape):
                found.add(index)
    return found


def _fates(recording: Recording, slips: list[_Slip]) -> tuple[AbstractSet[int], AbstractSet[int]]:
    """Return the slips whose pairs are only ever summed up, and those that meet a comparison.

    Whoever means all the pairs goes on to mask them, pick among them, or join them to a matrix.
    """
    nodes, useful = recording.nodes, ops.useful(recording)
    starts = {slip.node: slip for slip in slips}
    carried: dict[int, _Slip] = {}
    summed: set[int] = set()
    meant: set[int] = set()
    compared: set[int] = set()
    for index in sorted(useful):
        node = nodes[index]
        reached = [carried[source] for source, _ in node.inputs if source in carried]
        slip = min(reached, default=starts.get(index))
        if slip is None:
            continue
        edges = [edge for edge in node.inputs if edge[0] in carried]
        size = max((math.prod(_shape(nodes, e)) for e in edges), default=math.prod(slip.shape))
        result = math.prod(_shape(nodes, (index, 0)))
        others = (math.prod(_shape(nodes, edge)) for edge in node.inputs if edge not in edges)
        is_plain = node.op in _TOTALS or (node.op in _ELEMENTWISE and result == size)
        if not is_plain or any(each >= size for each in others):
            meant.update(each.node for each in (slip, *reached))
        elif result == 1:
            summed.update(each.node for each in (slip, *reached))
        else:
            carried[index] = slip
            compared.update([slip.node] * (node.op in _COMPARING))
    return summed - meant, compared
