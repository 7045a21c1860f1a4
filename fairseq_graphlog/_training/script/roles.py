"""Works out the roles of a script's inputs from their values and their use in the step."""

from __future__ import annotations

from typing import Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from ..._capture.compat.training import batch_sizes
from ..._data.families import names
from ..._data.recording import RecordedNode, Recording
from ..._data.walk import downstream_of
from ..._passes.leaks.inputs import BatchSpec, end_runs, is_mask, predicted_positions, swapped
from ..._passes.leaks.intended import ATTENTION
from ..._passes.numerics import LARGE_FILL
from ..._passes.sandbox import Inputs
from ..batches import masked_positions

_TIME_FIRST, _TIME_LAST = (0, 1), (1, -1)
_LOOKUPS = names("embedding embedding_bag")
_COMPARISONS = names("eq ne")
_ENCODINGS = names("one_hot scatter")  # of targets, for a loss that is written by hand


class _Match(NamedTuple):
    """A tensor of the step that holds the next tokens of an input."""

    name: str
    node: int
    is_time_first: bool
    is_whole: bool  # it has one for the last position too
    positions: Tensor


class Roles:
    """Collects the evidence on one call's inputs while the step runs."""

    def __init__(self, model: nn.Module, inputs: Inputs, nodes: Mapping[str, int]) -> None:
        """`nodes` has each input's node in the step's recording."""
        self._model, self._inputs, self._nodes = model, inputs, nodes
        shaped = {name: x for name, x in inputs.items() if x.dim() > 1 and x.numel()}
        self._masks = {name: x for name, x in shaped.items() if is_mask(x)}
        self._data = {name: x for name, x in shaped.items() if name not in self._masks}
        self._matches: list[_Match] = []
        self._batch_sizes = batch_sizes()

    def note_integers(self, node: int, tensor: Tensor) -> None:
        """Note whether this tensor holds an input's next tokens, in either layout or flattened."""
        for name, given in self._data.items():
            if given.dim() != 2 or given.is_floating_point():
                continue
            rows, columns = given.shape
            layouts = {False: (rows, columns - 1), True: (rows - 1, columns)}
            for is_time_first, shorter in layouts.items():
                for shape in (given.shape, shorter):
                    if tensor.numel() == shape[0] * shape[1]:
                        pair = given, tensor.reshape(shape)
                        found = predicted_positions(*(x.t() if is_time_first else x for x in pair))
                        if found is not None:
                            is_whole = shape == given.shape
                            self._matches.append(_Match(name, node, is_time_first, is_whole, found))

    def spec(self, recording: Recording) -> BatchSpec | None:
        """Return what is known of the inputs, or None if not even which axis is the batch."""
        match = self._causal_input(recording)
        swaps = self._swaps(match)
        inputs = swapped(self._inputs, swaps)
        spec = BatchSpec(match and match.name, {}, scored=match and match.positions, swaps=swaps)
        pad_values: dict[str, float] = {}
        pads_left: dict[str, bool] = {}
        shows_batch_axis = match is not None or self._is_batch_first()
        for name, pad, mask, fill in self._paddings(inputs, recording):
            leading, trailing = end_runs(inputs[mask].flatten(1).cpu() == fill)
            pad_values.update({name: pad, mask: fill})
            pads_left.update(dict.fromkeys((name, mask), bool(leading.any() > trailing.any())))
            shows_batch_axis |= bool(leading.any() or trailing.any())
        return (
            spec._replace(pad_values=pad_values, pads_left=pads_left) if shows_batch_axis else None
        )

    def _is_batch_first(self) -> bool:
        if (
            getattr(self._model, "main_input_name", None) in self._data
        ):  # as all of transformers' are
            return True
        first = next(iter(self._data.values()), None)
        return first is not None and len(first) in self._batch_sizes - {first.shape[1]}

    def _causal_input(self, recording: Recording) -> _Match | None:
        """Return the input whose next tokens a loss reads."""
        nodes = recording.nodes

        def is_target(match: _Match) -> bool:
            readers = [nodes[i] for i in _readers(recording, match.node)]
            if all(map(_is_integer, readers)) and any(x.block for x in nodes[match.node :]):
                return True  # a fused loss's kernel reads them unseen
            others = (x for x in readers if x.op not in _LOOKUPS)
            return any(x.requires_grad or x.block or x.op in _ENCODINGS for x in others)

        def rank(match: _Match) -> tuple[bool, bool, int]:
            """Labels are not embedded, and a source to be copied comes before the decoder's."""
            readers = _readers(recording, self._nodes.get(match.name))
            is_embedded = any(nodes[i].op in _LOOKUPS for i in readers)
            return is_embedded, match.is_whole, list(self._data).index(match.name)

        return max(filter(is_target, self._matches), key=rank, default=None)

    def _swaps(self, match: _Match | None) -> dict[str, tuple[int, int]]:
        """Return the axes that must change places for each input to be [batch, time, ...]."""
        swaps = {}
        if match is not None and match.is_time_first:
            size = self._inputs[match.name].shape[1]
            swaps = {
                name: _TIME_FIRST for name, x in self._inputs.items() if x.shape[1:2] == (size,)
            }
        for name, mask in self._masks.items():
            if mask.dim() > 2 and mask[0].numel() == mask.shape[-1]:  # it is made to be broadcast
                swaps[name] = _TIME_LAST
        return swaps

    def _paddings(
        self, inputs: Inputs, recording: Recording
    ) -> Iterator[tuple[str, float, str, float]]:
        """Yield each padded input with its pad value, and its mask with the value at padding."""
        masks = {k: inputs[k].flatten(1) for k in self._masks if inputs[k][0, 0].numel() == 1}
        data = {k: inputs[k] for k in self._data if not _has_ignored_labels(inputs[k])}
        pairs = [
            (k, name) for k, x in masks.items() for name in data if data[name].shape[:2] == x.shape
        ]
        known: set[str] = set()
        for key, name in pairs:
            if key not in known and (found := _padding_by_values(data[name], masks[key])):
                known.update((key, name))
                yield name, found[0], key, found[1]
        for key, name in [each for each in pairs if known.isdisjoint(each)]:
            if key not in known and (found := self._by_use(data[name], key, masks[key], recording)):
                known.update((key, name))
                yield name, found[0], key, found[1]
        for name in (each for each in data if each not in known):
            if (pad := self._compared_with(data[name], name, recording)) is not None:
                yield name, pad, name, pad

    def _compared_with(self, data: Tensor, name: str, recording: Recording) -> float | None:
        """Return the value at the ends of tokens of which the model makes its attention's mask."""
        nodes, index = recording.nodes, self._nodes.get(name)
        readers = () if index is None or data.dim() != 2 else recording.readers[index]
        masks = (each for each in readers if nodes[each].op in _COMPARISONS)
        if data.is_floating_point() or not any(_reaches_attention(recording, x) for x in masks):
            return None
        ends = (data[:, column].cpu().mode().values.item() for column in (-1, 0))
        found = (_padding_by_values(data, data == each) for each in ends)
        return next((each[0] for each in found if each), None)

    def _by_use(
        self, data: Tensor, key: str, mask: Tensor, recording: Recording
    ) -> tuple[float, float] | None:
        """Take a mask that attention reads. A row of one value shows what stands for real."""
        full = mask[(mask == mask[:, :1]).all(1)]
        own_name = key.rpartition("/")[2]
        if masked_positions(own_name, {own_name: mask}):
            fill = 0.0
        elif len(full) and _reaches_attention(recording, self._nodes.get(key)):
            other = 0 if full[0, 0] else -LARGE_FILL if mask.is_floating_point() else 1
            fill = next(iter(mask[mask != full[0, 0]][:1].tolist()), other)
        else:
            return None
        if not _is_at_the_ends(mask == fill):
            return None
        if data.is_floating_point() or data.is_complex():
            return 0, fill
        pad = getattr(getattr(self._model, "config", None), "pad_token_id", None)
        return pad if isinstance(pad, int) and pad >= 0 else int(data.min()), fill


def _has_ignored_labels(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex()) and bool(tensor.min() < 0)


def _padding_by_values(data: Tensor, mask: Tensor) -> tuple[float, float] | None:
    """Take a mask that marks a run of one value at the ends of the rows."""
    for fill in torch.unique(mask).tolist():
        is_padding = mask == fill
        counts = is_padding.sum(1)
        # One such position in every row is a start or an end token.
        if counts.max() > min(1, int(counts.min())) and counts.sum() > 1:
            under = data[is_padding.to(data.device)].flatten()
            if _is_at_the_ends(is_padding) and (under == under[0]).all():
                return under[0].item(), fill
    return None


def _is_at_the_ends(is_padding: Tensor) -> bool:
    leading, trailing = end_runs(is_padding)
    return torch.equal(leading + trailing, is_padding.sum(1))


def _readers(recording: Recording, index: int | None) -> set[int]:
    """Return the ops that read this tensor of integers, or others that were made from it."""
    nodes = recording.nodes
    seeds = [] if index is None else [index]
    made = downstream_of(recording.readers, seeds, lambda i: _is_integer(nodes[i]))
    return {reader for each in made for reader in recording.readers[each]}


def _is_integer(node: RecordedNode) -> bool:
    return node.dtypes[:1] in (("int64",), ("int32",))


def _reaches_attention(recording: Recording, index: int | None) -> bool:
    """Tell whether a mask, or one made from it, goes to attention or to the scores of a softmax."""
    nodes, readers = recording.nodes, recording.readers
    seeds = [] if index is None else [index]
    made = downstream_of(
        readers, seeds, lambda i: not (nodes[i].requires_grad or nodes[i].op in _LOOKUPS)
    )
    first = {reader for each in made for reader in readers[each]}
    second = (reader for each in first for reader in readers[each])
    return any(nodes[i].op in ATTENTION for i in first) or any(
        nodes[i].op == "softmax" for i in second
    )
