"""What the losses are given: counts of their targets, and the axes of softmaxes.

The targets themselves are never kept.
"""

from __future__ import annotations

import weakref
from typing import Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from .._capture.compat import private
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe, TokenBatch
from .._capture.scopes.stack import ModuleCall
from .._data.families import CLASS_LOSSES, FUSED_LOSSES, REGRESSION_LOSSES, names
from .._data.findings import LOSS
from .._data.observations import CountedTargets, TargetRange, TokenTargets
from .._data.recording import RecordedNode
from . import bounds
from .bounds import Bound, Bounds, real_values, source_of
from .summaries import Summariser, TensorStats

# Of a range's width. A choice, since noise may take a healthy target a little outside.
_MARGIN = 0.15
_MAX_SAMPLE = 1 << 16  # elements, which are plenty to tell a share of a tenth
_BLOCKED = -1e3  # a float mask hides a position with less than this
_IGNORED = -100  # torch's default `ignore_index`
_WITH_LOGITS = "binary_cross_entropy_with_logits"
_DIFFERENCES = names("sub subtract")
_PRODUCTS = names("mul multiply")
_ATTENTION = names("multi_head_attention_forward scaled_dot_product_attention")
_SDPA_MASK, _SDPA_IS_CAUSAL = 3, 5  # their positions among the arguments
_LOSSES = CLASS_LOSSES | REGRESSION_LOSSES
_OPS = _LOSSES | _ATTENTION | bounds.OPS | {"embedding"}
_SOFTMAXES = frozenset({"softmax", "log_softmax", "softmin", "gumbel_softmax"})


class _Comparison(NamedTuple):
    """A bounded prediction that met its targets. The flags are of a sample of them."""

    bound: Bound
    is_outside: Tensor
    counts: Tensor
    direction: Tensor | float  # the sign of a gradient that makes the error smaller


class _Tokens(NamedTuple):
    """A batch of token targets, and its counts."""

    target: Callable[[], Tensor | None]
    pad: int
    vocabulary: int
    counts: list[TensorStats | None]  # as in `TokenTargets`
    # For each embedding in a decoder: whether that decodes step by step, and two counts.
    embeddings: dict[int, tuple[bool, TensorStats | None, TensorStats | None]]


class Targets(Probe):
    """Counts the targets that are ignored, out of reach, unknown, or given to the decoder."""

    needs_real_step = True
    subjects = (LOSS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._summariser = Summariser()
        self._bounds = Bounds(context.recording.nodes)
        self._awaiting_gradient: dict[int, _Comparison] = {}
        self._ranges: dict[int, tuple[Bound, list[TensorStats | None]]] = {}
        self._counted: dict[int, tuple[int, TensorStats | None]] = {}
        self._attention: dict[int, tuple[int, TensorStats | bool | None]] = {}
        self._text = context.step.text() if context.step.text else None
        with private.disable_torch_dispatch():
            batches = map(self._count_tokens, self._text.batches if self._text else ())
            self._batches = [each for each in batches if each is not None]
        self._text = self._text and self._text._replace(batches=())  # they hold the targets

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        if node.op not in _OPS:
            return
        index = len(self.context.recording.nodes) - 1
        with private.disable_torch_dispatch():
            if node.op == "embedding":
                self._compare_with_input(index, pending)
            elif node.op in _ATTENTION:
                self._read_mask(index, node, pending)
            elif node.requires_grad:
                self._on_arithmetic(index, node, pending, outputs[0])

    def on_gradients(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        """Leave out the targets that a later mask removes: their errors get no gradient."""
        if (comparison := self._awaiting_gradient.pop(index, None)) is None:
            return
        with private.disable_torch_function(), private.disable_torch_dispatch():
            if (gradient := real_values(gradients[0])) is None:
                return
            gradient = _sample(gradient)
            if gradient.shape in ((), comparison.counts.shape):
                counts = comparison.counts & (gradient != 0)
                is_repelled = counts & (gradient.float() * comparison.direction < 0)
                flags = counts, counts & comparison.is_outside, is_repelled
                self._ranges[index] = comparison.bound, [self._count(each) for each in flags]

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        self._awaiting_gradient.clear()
        self._summariser.fetch()
        seen = self.context.recording.observations
        for index, (bound, summaries) in self._ranges.items():
            counts = map(_number, summaries)
            seen.target_ranges.append(TargetRange(index, bound.origin, bound.is_scaled, *counts))
        for index, (total, counted) in self._counted.items():
            if counted is not None:
                seen.counted_targets.append(CountedTargets(index, total, _number(counted)))
        for index, (keys, is_causal) in self._attention.items():
            is_causal = _number(is_causal) > 0 if isinstance(is_causal, TensorStats) else is_causal
            seen.attention[index] = keys, bool(is_causal)
        for batch in self._batches:
            target = batch.target()
            edge = None if target is None else self.context.tensors.edge_of(target)
            if edge is not None and all(batch.counts):
                inputs = {
                    i: (x, _number(y), _number(z)) for i, (x, y, z) in batch.embeddings.items()
                }
                real, words, unknown, is_one = map(_number, batch.counts)
                counts_of_batch = real, words, unknown, bool(is_one), inputs
                seen.token_targets.append(TokenTargets(edge[0], batch.vocabulary, *counts_of_batch))

    def _on_arithmetic(
        self, index: int, node: RecordedNode, pending: PendingOp, result: Tensor
    ) -> None:
        if len(pending.tensors) > 1:
            if node.op in _LOSSES:
                self._count_targets(index, node, pending)
            elif node.op in _PRODUCTS:
                self._count_mask(index, pending)
            if node.op in REGRESSION_LOSSES or (node.op in _DIFFERENCES and not pending.kwargs):
                self._compare_with_range(index, node, pending, result)
        if node.op in bounds.OPS:
            self._bounds.follow(node, pending)

    def _count_targets(self, index: int, node: RecordedNode, pending: PendingOp) -> None:
        if (target := real_values(pending.tensors[2 if node.op in FUSED_LOSSES else 1])) is None:
            return
        if not target.numel():
            self._counted[index] = 0, TensorStats(0)
        elif node.op in CLASS_LOSSES and not target.is_floating_point():
            ignored = pending.kwargs.get("ignore_index")
            counts = target != (_IGNORED if ignored is None else ignored)
            self._counted[index] = target.numel(), self._count(counts)

    def _count_mask(self, index: int, pending: PendingOp) -> None:
        """Count what a mask keeps of a loss that has one value for each target."""
        if (operands := _trained_and_constant(pending)) is None:
            return
        nodes = self.context.recording.nodes
        is_loss = nodes[source_of(nodes, operands[0])].op in _LOSSES
        mask = real_values(operands[2]) if is_loss else None
        if mask is not None and mask.numel() > 1 and mask.dim() == operands[1].dim():
            self._counted[index] = mask.numel(), self._count(mask.any())

    def _compare_with_range(
        self, index: int, node: RecordedNode, pending: PendingOp, result: Tensor
    ) -> None:
        if (operands := _trained_and_constant(pending)) is None:
            return
        source, prediction, constant = operands
        bound = Bound(index, 0.0, 1.0) if node.op == _WITH_LOGITS else self._bounds.of(source)
        if bound is None or (target := _spread(constant, prediction)) is None:
            return
        margin, target = _MARGIN * (bound.high - bound.low), target.float()
        is_outside = (target < bound.low - margin) | (target > bound.high + margin)
        weight = _spread(pending.kwargs.get("weight"), prediction)
        counts = torch.ones_like(is_outside) if weight is None else weight != 0
        error = _spread(result, prediction) if node.op in _DIFFERENCES else None
        direction = 1.0 if error is None else error.float().sign()
        self._awaiting_gradient[index] = _Comparison(bound, is_outside, counts, direction)

    def _count_tokens(self, batch: TokenBatch) -> _Tokens | None:
        target = real_values(batch.target)
        if target is None or target.is_floating_point() or not (target.dim() and target.numel()):
            return None
        is_real = target != batch.pad
        is_one_example = (target == target[:1]).all() & (len(target) > 1)
        flags = is_real, is_real & (target != batch.eos), target == batch.unk, is_one_example
        counts = [self._count(each) for each in flags]
        return _Tokens(weakref.ref(batch.target), batch.pad, batch.vocabulary, counts, {})

    def _compare_with_input(self, index: int, pending: PendingOp) -> None:
        """Count the targets that a decoder embeds at their own position."""
        if self._text is None or not self._batches:
            return
        call: ModuleCall | None = pending.place.owner
        while call is not None and not isinstance(call.module, self._text.decoder):
            call = call.parent
        if call is None or (given := real_values(pending.tensors[0])) is None:
            return
        for batch in self._batches:
            target = real_values(batch.target())
            if target is None or (target.dim(), given.dim()) != (2, 2):
                continue
            tokens = given if given.shape == target.shape else given.t()
            if (tokens.shape, tokens.device) == (target.shape, target.device):
                # Where a target repeats the one before it, a shifted input equals it too.
                is_new = (target[:, 1:] != target[:, :-1]) & (target[:, 1:] != batch.pad)
                is_given = is_new & (tokens[:, 1:] == target[:, 1:])
                is_incremental = isinstance(call.module, self._text.incremental_decoder)
                batch.embeddings[index] = is_incremental, self._count(is_new), self._count(is_given)

    def _read_mask(self, index: int, node: RecordedNode, pending: PendingOp) -> None:
        """Note if attention is causal: only one of the first two positions sees the other."""
        if not any(batch.embeddings for batch in self._batches):
            return
        args = pending.args if node.op == "scaled_dot_product_attention" else ()
        mask = real_values(pending.kwargs.get("attn_mask", next(iter(args[_SDPA_MASK:]), None)))
        is_causal = pending.kwargs.get("is_causal", any(args[_SDPA_IS_CAUSAL:][:1]))
        if not is_causal and mask is not None and mask.dim() > 1 and min(mask.shape[-2:]) > 1:
            ahead, behind = mask[..., 0, 1], mask[..., 1, 0]
            if mask.is_floating_point():
                ahead, behind = ahead < _BLOCKED, behind < _BLOCKED
            is_causal = self._count((ahead != behind).all())
        self._attention[index] = pending.edges[1][0], is_causal

    def _count(self, flags: Tensor) -> TensorStats | None:
        """Count true flags, without waiting for their device. `_number` gives the result."""
        return self._summariser.summarise(flags.float())


def _number(summary: TensorStats | None) -> int:
    return round(summary.norm**2) if summary else 0


def _trained_and_constant(pending: PendingOp) -> tuple[int, Tensor, Tensor] | None:
    """Of the first two operands, return the trained one's node, that operand, and the other."""
    one, other = pending.tensors[:2]
    if one.requires_grad == other.requires_grad:
        return None
    if one.requires_grad:
        return pending.edges[0][0], one, other
    return pending.edges[1][0], other, one


def _spread(constant: object, prediction: Tensor) -> Tensor | None:
    """Return a sample of a tensor that has, or broadcasts to, the shape of the prediction."""
    values = real_values(constant)
    if values is None or real_values(prediction) is None or values.device != prediction.device:
        return None
    sizes = zip(reversed(values.shape), reversed(prediction.shape))
    fits = values.dim() <= prediction.dim() and all(x in (1, y) for x, y in sizes)
    return _sample(values.expand(prediction.shape)) if fits else None


def _sample(values: Tensor) -> Tensor:
    """Return a small view. Tensors of one shape give the same elements."""
    while values.numel() > _MAX_SAMPLE:
        longest = max(range(values.dim()), key=values.size)
        values = values[(slice(None),) * longest + (slice(None, None, 3),)]
    return values


class SoftmaxAxes(Probe):
    """Notes each softmax's axis, from the end, since views mostly change the leading axes."""

    needs_real_step = True
    subjects = (LOSS,)

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        if node.op in _SOFTMAXES and (shape := node.shapes[0]):
            axis = pending.kwargs.get("dim", pending.args[1] if pending.args[1:] else None)
            if type(axis) is int:
                recording = self.context.recording
                from_end = axis % len(shape) - len(shape)
                recording.observations.softmax_axes[len(recording.nodes) - 1] = from_end
