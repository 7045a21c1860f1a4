"""Gives each op's tensors a key by which they are found again in another pass."""

from __future__ import annotations

import collections
from typing import Callable, Hashable, Mapping

import torch
from torch import Tensor, nn

from .._capture.ops import Started
from .._capture.probes.probe import Context, Probe
from .._capture.tensors import shape_of
from .._data.graph import Edge, Kind

Key = Hashable  # a result's name, or an op's site, turn and slot
Look = Callable[[Key, Tensor], None]


class Keys(Probe):
    """No key depends on the ops that ran elsewhere. `look` sees each tensor as it is made."""

    def __init__(self, context: Context, look: Look | None) -> None:
        super().__init__(context)
        self.edges: dict[Key, Edge] = {}
        self.shapes: dict[Key, tuple[int, ...]] = {}
        self.is_complete = False  # a probe that fails is dropped, and never finishes
        self._look = look
        self._turns: collections.Counter[int] = collections.Counter()
        self._site = 0

    def before_op(self, started: Started) -> None:
        # A node's own site also covers our callers, which differ from pass to pass.
        spots, place = [], started.place
        while place.parent is not None and not place.is_outside:
            spots.append((id(place.code.code), place.code.spot(place.frame)[0]))
            place = place.parent
        self._site = hash(tuple(spots))

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if node.kind is Kind.OP and is_plain(tensor):
            spot = hash((self._site, node.op, edge[1]))
            key = (spot, self._turns[spot])
            self._turns[spot] += 1
            self.edges[key], self.shapes[key] = edge, tuple(tensor.shape)
            if self._look is not None:
                self._look(key, tensor)

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        self.is_complete = True


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_quantized)
    return is_dense and shape_of(tensor) is not None
