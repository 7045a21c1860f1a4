"""`softmax twice` and `broadcast`: a loss that runs without an error, and means something else.

Two operands *mismatch* if they have the same axes in different places, as [N, 1] and [N]. Their
result then holds every pair of examples. That is a bug unless the code shows that it wants them.
"""

from __future__ import annotations

import math
from typing import Container, Iterable, NamedTuple, Sequence

from .._data.families import (
    CASTS,
    CONCATS,
    COPIES,
    DETACHES,
    MOVES,
    REGRESSION_LOSSES,
    RESHAPES,
    SCALINGS,
    SUMS,
    TRANSPOSES,
    names,
)
from .._data.findings import INFO, LOSS, WARNING
from .._data.graph import Edge, Kind, format_shape
from .._data.metrics import OUTPUT_MAX
from .._data.recording import RecordedNode, Recording, Role
from .._data.walk import downstream_of, upstream_of
from .dataflow import is_weight, leading_to_outputs, sources_of, value_origins
from .problems import Problem, check, culprit, merge_op_problems

# The ops that `softmax twice` follows.
_SIGMOIDS = names("sigmoid special_expit")
_TO_PROBABILITIES = _SIGMOIDS | names("softmax _softmax softmin special_softmax gumbel_softmax")
_TO_LOGS = names("log_softmax _log_softmax special_log_softmax log_sigmoid logsigmoid")
_NORMALISERS = _TO_PROBABILITIES | _TO_LOGS
_LOSSES_OF_LOGITS = names(
    "cross_entropy cross_entropy_loss binary_cross_entropy_with_logits multilabel_soft_margin_loss "
    "soft_margin_loss"
)
_LOSSES_OF_LOGS = names("nll_loss nll_loss_nd kl_div ctc_loss")
# Their result holds probabilities if their first operand does, or if all their operands do.
_KEEP_FIRST = MOVES | names(
    "dropout dropout1d dropout2d masked_fill clamp clamp_min clamp_max clip relu interpolate pad"
)
_KEEP_ALL = CONCATS | names("mean")
_ARITHMETIC = SCALINGS | names("add")
_MAX_PROBABILITY = 1.001  # an epsilon, such as 1e-8, may have been added to it

# The ops that `broadcast` follows.
_LOSSES = REGRESSION_LOSSES | names("kl_div poisson_nll_loss soft_margin_loss margin_ranking_loss")
_BINARY = _LOSSES | SUMS | SCALINGS | names("pow where minimum maximum xlogy")
_REDUCTIONS = _LOSSES | names("mean sum nanmean nansum norm linalg_norm linalg_vector_norm std var")
# Ranking losses and kernels apply one of these to all the pairs.
_RANKING = names("relu softplus sigmoid log_sigmoid logsigmoid exp clamp clamp_min clip tanh")
# They treat all pairs alike. A transpose is left out: it shows that a matrix is intended.
_ELEMENTWISE = _BINARY.union(
    _RANKING,
    names("neg abs square sqrt log log1p cosh min max lt le gt ge masked_fill"),
    RESHAPES | COPIES | DETACHES | CASTS,
)
# With these, code adds or moves an axis of size 1, or keeps one with `keepdim`.
_PLACING_AXES = TRANSPOSES.union(
    RESHAPES - names("flatten ravel squeeze"), names("getitem expand sum mean norm")
)


class _Mismatch(NamedTuple):
    """An op whose operands have the same axes in different places."""

    node: int
    operands: tuple[Edge, Edge]
    shape: tuple[int, ...]  # after broadcasting


@check("softmax twice", subject=LOSS)
def softmax_twice(recording: Recording) -> Iterable[Problem]:
    """Find probabilities that reach an op which expects logits."""
    if not (recording.observations.is_training and (misuses := _find_misuses(recording))):
        return []
    nodes, problems = recording.nodes, []
    used, axes = leading_to_outputs(recording), recording.observations.softmax_axes
    layers = (i for i in used if any(is_weight(nodes[each]) for each in sources_of(nodes[i])))
    before_layers = upstream_of(nodes, layers)
    for producer, reader in misuses:
        op = nodes[reader].op
        if reader not in used and (recording.losses or op not in _LOSSES_OF_LOGITS):
            continue
        # Between layers, a second squashing of a gate, or another axis, may be the design.
        is_repeat = producer in axes and axes[producer] == axes.get(reader)
        is_unsure = op in _NORMALISERS and reader in before_layers and not is_repeat
        level = INFO if is_unsure else WARNING
        wanted, advice = "logits", f"Pass it the input of the `{nodes[producer].op}` instead"
        if op in _LOSSES_OF_LOGS:
            wanted, advice = "log-probabilities", "Use `log_softmax`"
        place, target = culprit(recording, producer), culprit(recording, reader)
        message = f"the probabilities from {place.text} reach {target.text}, which wants {wanted}"
        problems.append(Problem(place, f"{message}. {advice}", (producer, reader), level=level))
    return merge_op_problems(problems)


def _find_misuses(recording: Recording) -> list[tuple[int, int]]:
    """Return pairs of an op that made probabilities, and an op that takes them for logits."""
    nodes, misuses = recording.nodes, []
    producers: dict[int, int] = {}  # for each node that holds probabilities, the op that made them
    for index, node in enumerate(nodes):
        if not node.inputs:
            continue
        first = node.inputs[0][0]
        if first in producers:
            if _wants_logits(recording, index):
                misuses.append((producers[first], index))
            elif _keeps_probabilities(node, nodes[producers[first]], producers):
                producers[index] = producers[first]
        if node.op in _TO_PROBABILITIES or (node.op == "exp" and nodes[first].op in _TO_LOGS):
            producers[index] = index
    return misuses


def _wants_logits(recording: Recording, index: int) -> bool:
    node = recording.nodes[index]
    if node.op in _LOSSES_OF_LOGS:  # without a reduction, nll_loss just picks out a probability
        return node.shapes == ((),) or node.op == "kl_div"
    if node.op == "logsumexp":  # as in Categorical(logits=...); on its own it is a soft maximum
        readers = (recording.nodes[each] for each in recording.readers[index])
        return any(each.op == "sub" and each.inputs[0] == node.inputs[0] for each in readers)
    return node.op in _LOSSES_OF_LOGITS or node.op in _NORMALISERS


def _keeps_probabilities(node: RecordedNode, producer: RecordedNode, known: Container[int]) -> bool:
    if node.op in _KEEP_FIRST:
        return True
    if not all(source in known for source in sources_of(node)):
        return False
    # A temperature or an epsilon changes nothing. A scaled sigmoid is a way to bound logits.
    largest = node.metrics.get(OUTPUT_MAX.name, math.inf)
    stays_in_range = node.op in _ARITHMETIC and largest < _MAX_PROBABILITY
    return node.op in _KEEP_ALL or (stays_in_range and producer.op not in _SIGMOIDS)


@check("broadcast", subject=LOSS)
def broadcast(recording: Recording) -> Iterable[Problem]:
    """Find operands that mismatch, and whose pairs the loss only sums up."""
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
    problems = (
        _describe_mismatch(recording, suspects[i], reshaped, is_ranked=i in ranked)
        for i in sorted(summed)
    )
    return merge_op_problems(problems)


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
    nodes, readers = recording.nodes, recording.readers
    given = {i for i, node in enumerate(nodes) if node.kind not in (Kind.OP, Kind.OUTPUT)}
    weights = {i for i in given if is_weight(nodes[i]) or nodes[i].module is not None}
    # A tensor of unknown origin may be the batch, as after an op that came before the recording.
    return downstream_of(readers, weights) - downstream_of(readers, given - weights)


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


def _describe_mismatch(
    recording: Recording, mismatch: _Mismatch, reshaped: set[int], *, is_ranked: bool
) -> Problem:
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
    return Problem(place, message, (mismatch.node,), level=INFO if is_unsure else WARNING)
