"""Lines a loss's labels up with the tokens that the model was given. Neither is kept."""

from __future__ import annotations

import collections
import itertools
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from .._capture.compat import private
from .._capture.containers import attributes_of
from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._data.families import CLASS_LOSSES, FUSED_LOSSES
from .._data.findings import LOSS
from .._data.observations import Ending, Labels
from .._data.recording import RecordedNode
from .bounds import real_values

_READ_LABELS = CLASS_LOSSES | {"gather"}
_IGNORED = -100  # torch's default `ignore_index`
_MAX_KEPT = 8  # of each: inputs, masks and losses
_MAX_POSITIONS, _MAX_ROWS = 1 << 22, 256
_MAX_OFFSET = _MIN_RUN = 4
_MIN_COMPARED = 8  # positions, below which two rows of tokens may agree by chance
_NEARLY_ALL, _MOST = 0.9, 0.8


class _Loss(NamedTuple):
    """The labels of a loss, flat, and which of them count."""

    labels: Tensor
    counts: Tensor
    classes: int
    is_gather: bool  # which has many other uses
    skips_first: bool = False  # position, as when that is given a language's token


class _Rows(NamedTuple):
    """One example in each row. A position has the token that it is given, and its label."""

    tokens: Tensor  # it may have one more column than the others
    labels: Tensor
    counts: Tensor


class TokenLabels(Probe):
    """Finds how far ahead the labels are, which lie on padding, and how each example ends."""

    needs_real_step = True
    subjects = (LOSS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        batches = context.step.text().batches if context.step.text else ()
        self._stops: tuple[int, ...] = tuple({each.eos for each in batches})
        self._tokens: list[Tensor] = []
        self._masks: list[Tensor] = []
        self._given: _Rows | None = None  # to a model that may hide its loss
        self._awaiting_gradient: dict[int, _Loss] = {}
        self._losses: dict[int, _Loss] = {}

    def on_module_call(
        self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        if "attention_mask" not in kwargs and "labels" not in kwargs:
            return
        with private.disable_torch_function(), private.disable_torch_dispatch():
            if not self._masks and (mask := _matrix(kwargs.get("attention_mask"))) is not None:
                self._masks.append(mask != 0)
            if self._given is None and (labels := _matrix(kwargs.get("labels"))) is not None:
                tokens = _matrix(kwargs.get("input_ids", next(iter(args), None)))
                if tokens is not None and tokens.shape == labels.shape:
                    labels = labels[:, 1:].clone()
                    self._given = _Rows(tokens.clone(), labels, labels != _IGNORED)

    def on_op(self, node: RecordedNode, pending: PendingOp, outputs: Sequence[Tensor]) -> None:
        if node.op == "embedding" and len(self._tokens) < _MAX_KEPT:
            with private.disable_torch_dispatch():
                found = map(_matrix, (x for x in pending.tensors if not x.is_floating_point()))
                self._tokens += [each.clone() for each in found if each is not None]
        elif node.op in _READ_LABELS and node.requires_grad and self._tokens:
            with private.disable_torch_dispatch():
                has_room = len(self._awaiting_gradient) < 4 * _MAX_KEPT
                if has_room and (loss := _loss(node, pending, self._tokens)):
                    loss = loss._replace(skips_first=private.skips_first(outputs[0]))
                    self._awaiting_gradient[len(self.context.recording.nodes) - 1] = loss

    def on_gradients(self, index: int, gradients: Sequence[Tensor | None]) -> None:
        """Leave out the labels that a later mask removes."""
        if (loss := self._awaiting_gradient.pop(index, None)) is None:
            return
        with private.disable_torch_function(), private.disable_torch_dispatch():
            gradient = real_values(gradients[0])
            if gradient is not None and gradient.numel() in (1, len(loss.counts)):
                # A loss that pushes both ways is on a policy's samples, which are no labels.
                is_one_way = (gradient >= 0).all() | (gradient <= 0).all()
                counts = loss.counts & (gradient.flatten() != 0) & is_one_way
                self._losses[index] = loss._replace(counts=counts)

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        tokens, losses, given = self._tokens, self._losses, self._given
        self._tokens, self._losses, self._given, self._awaiting_gradient = [], {}, None, {}
        seen = self.context.recording.observations
        generating = map(_stop_tokens, modules.values() if losses or given else ())
        self._stops = self._stops or next(filter(None, generating), ())
        with private.disable_torch_function(), private.disable_torch_dispatch():
            tokens, self._masks = [x.cpu() for x in tokens], [x.cpu() for x in self._masks]
            for index, loss in itertools.islice(losses.items(), _MAX_KEPT):
                stops = tuple(each for each in self._stops if each < loss.classes)
                found = (self._describe(index, x, stops) for x in _alignments(tokens, loss))
                best = max(filter(None, found), key=_evidence, default=None)
                seen.labels += [best] if best and (best.offset or not loss.is_gather) else []
            if given is not None and self._stops and not any(x.offset for x in seen.labels):
                best = self._describe(None, _Rows(*(each.cpu() for each in given)), self._stops)
                seen.labels += [best] if best and best.offset == 1 else []
        self._masks = []
        if taught := next((each for each in seen.labels if each.offset), None):
            self.context.recording.notes.append(_summary(taught))

    def _describe(self, node: int | None, rows: _Rows, stops: tuple[int, ...]) -> Labels | None:
        if not (counted := int(rows.counts.sum())):
            return None
        known = (~x for x in self._masks if x.shape == rows.tokens.shape)
        # A source's mask may have the shape of the target.
        masked = next((x for x in known if len(set(rows.tokens[x].tolist())) < 2), None)
        padded = _runs_at_the_ends(rows.tokens) if masked is None else masked
        on_padding = rows.labels[rows.counts & padded[:, : rows.labels.shape[1]]]
        most = max(collections.Counter(on_padding.tolist()).values(), default=0)
        offset = _offset(rows)
        return Labels(
            node,
            offset,
            positions=rows.labels.numel(),
            counted=counted,
            on_padding=most if most >= _MOST * len(on_padding) else 0,
            stop_tokens=stops,
            endings=_endings(rows, masked, stops) if offset == 1 and stops else (),
        )


def _summary(labels: Labels) -> str:
    """Say what the model is taught."""
    note = f"The loss counts {labels.counted / labels.positions:.0%} of the positions"
    if len(labels.endings) > 1:
        share = sum(each.ends_in_stop for each in labels.endings) / len(labels.endings)
        note += f", and {share:.0%} of the {len(labels.endings)} examples end in a stop token"
    return f"{note}."


def _stop_tokens(module: nn.Module) -> tuple[int, ...]:
    """Return those of a model that generates, where transformers keeps them."""
    own = attributes_of(module)
    if not (own.get("generation_config") or hasattr(type(module), "generate")):
        return ()
    holder = attributes_of(own.get("generation_config") or own.get("config") or module)
    found = holder.get("eos_token_id")
    return tuple(
        x for x in (found if isinstance(found, (list, tuple)) else [found]) if type(x) is int
    )


def _matrix(value: object) -> Tensor | None:
    values = real_values(value)
    is_rows = values is not None and values.dim() == 2 and 1 < values.numel() <= _MAX_POSITIONS
    return values if is_rows else None


def _loss(node: RecordedNode, pending: PendingOp, inputs: Sequence[Tensor]) -> _Loss | None:
    operands, is_fused = pending.tensors, node.op in FUSED_LOSSES
    labels = real_values(next(iter(operands[1 + is_fused :]), None))
    sizes = {x.numel() - fewer for x in inputs for fewer in (0, *x.shape)}
    if labels is None or labels.is_floating_point() or labels.numel() not in sizes - {0, 1}:
        return None
    is_gather = node.op == "gather"
    if is_gather and (labels.shape[-1] != 1 or labels.shape[:-1] != operands[0].shape[:-1]):
        return None
    ignored = pending.kwargs.get("ignore_index")
    labels = labels.flatten().clone()
    counts = labels != (_IGNORED if ignored is None else ignored)
    if (weights := real_values(pending.kwargs.get("weight"))) is not None and weights.dim() == 1:
        counts &= weights[labels.clamp(0, len(weights) - 1)] != 0
    axis = 0 if is_fused else -1 if is_gather else 1
    return _Loss(labels, counts, operands[is_fused].shape[axis], is_gather)


def _alignments(inputs: Sequence[Tensor], loss: _Loss) -> Iterator[_Rows]:
    """Yield each way in which the labels fit an input, batch first or time first."""
    labels, counts = loss.labels.cpu(), loss.counts.cpu()
    for tokens, fewer in itertools.product(inputs, (0, 1)):  # one position may have no label
        (height, width), start = tokens.shape, fewer * loss.skips_first
        if len(labels) == height * (width - fewer) and width > 2:
            yield _Rows(tokens[:, start:], labels.view(height, -1), counts.view(height, -1))
        if len(labels) == (height - fewer) * width and height > 2:
            yield _Rows(tokens[start:].t(), labels.view(-1, width).t(), counts.view(-1, width).t())


def _evidence(labels: Labels) -> tuple[bool, bool, int]:
    return labels.offset == 1, labels.offset is not None, labels.on_padding


def _offset(rows: _Rows) -> int | None:
    """Return how many positions ahead of its own a label is among the tokens."""
    tokens, labels, counts = rows
    for offset in range(1, min(_MAX_OFFSET + 1, tokens.shape[1])):
        width = min(labels.shape[1], tokens.shape[1] - offset)
        ahead, before = (tokens[:, start : start + width] for start in (offset, offset - 1))
        telling = counts[:, :width] & (ahead != before)  # a repeat fits either offset
        compared, equal = int(telling.sum()), int((telling & (ahead == labels[:, :width])).sum())
        if equal >= max(_NEARLY_ALL * compared, 2 if offset == 1 else _MIN_COMPARED):
            return offset
    return None


def _runs_at_the_ends(tokens: Tensor) -> Tensor:
    """Find padding without a mask: a token that fills rows up unequally, and is rare elsewhere."""
    for flip in ([1], []):
        turned = tokens.flip(flip)
        is_pad = turned == turned[:, 0].mode().values
        in_run = is_pad.long().cumprod(1).bool()
        runs = set(in_run.sum(1).tolist())
        if len(runs) > 1 and max(runs) >= _MIN_RUN and in_run.sum() >= _NEARLY_ALL * is_pad.sum():
            return in_run.flip(flip)
    return torch.zeros_like(tokens, dtype=torch.bool)


def _endings(rows: _Rows, masked: Tensor | None, stops: tuple[int, ...]) -> tuple[Ending, ...]:
    tokens, labels, counts = rows
    is_stop = counts & torch.isin(labels, labels.new_tensor(stops))
    lasts = (counts * torch.arange(counts.shape[1], device="cpu")).amax(1).tolist()
    masked = torch.zeros_like(tokens, dtype=torch.bool) if masked is None else masked
    width, found = tokens.shape[1], []
    for row in counts.any(1).nonzero().flatten()[:_MAX_ROWS].tolist():
        last, after = lasts[row], lasts[row] + 2  # the token after the one that is the last label
        found.append(
            Ending(
                length=last - int(masked[row, :last].sum()),
                width=width,
                is_padded=after < width or bool(masked[row].any()),
                is_alone=len(tokens) == 1,
                counted=int(counts[row].sum()),
                has_stop=bool(is_stop[row].any()),
                ends_in_stop=bool(is_stop[row, max(last - 1, 0) :].any()),  # or it and a newline
                hides_stop=after < width
                and int(tokens[row, after]) in stops
                and not masked[row, after],
                last=int(labels[row, last]),
            )
        )
    return tuple(found)
