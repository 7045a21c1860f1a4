"""Tells a recurrent state from a cache, where a call has filled an empty attribute."""

from __future__ import annotations

import functools
from typing import Mapping

from torch import nn

from ..._data.graph import Kind
from ..probes.probe import Context, Probe
from .modules import SavedModule


class Memories(Probe):
    """Marks each module that now holds a result of the batch where it held nothing before."""

    def __init__(self, context: Context, saved: Mapping[int, SavedModule]) -> None:
        super().__init__(context)
        self._saved = saved

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        for saved in self._saved.values():
            for edge in map(self.context.edge_of, saved.filled_attributes()):
                if edge is not None and edge[0] in self._from_batch:
                    saved.remembers_batch = True

    @functools.cached_property
    def _from_batch(self) -> set[int]:
        found: set[int] = set()
        for index, node in enumerate(self.context.recording.nodes):
            if node.kind is Kind.INPUT or any(source in found for source, _ in node.inputs):
                found.add(index)
        return found
