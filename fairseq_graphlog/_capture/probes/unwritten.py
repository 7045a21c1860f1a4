"""What memory from `torch.empty` holds when it is read, since a kernel may fill it unseen."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from torch import Tensor, nn

from ..._data.graph import Edge
from ..._data.metrics import OUTPUT_MAX, OUTPUT_RMS
from ..._data.recording import RecordedNode, Role
from ..ops import Started
from .probe import Context, Probe
from .summaries import Summariser, Summary


class UnwrittenMemory(Probe):
    """Replaces what `Statistics` saw in such memory, which may be anything, with what was used."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._summariser = Summariser()
        self._looks: dict[int, list[Summary]] = {}  # for each such node, and each view of one

    def is_wanted(self) -> bool:
        return self.context.settings.is_real_step

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if node.role is Role.UNINITIALISED or (
            is_view and node.inputs and node.inputs[0][0] in self._looks and not node.writes
        ):
            self._looks[edge[0]] = []

    def on_op(
        self,
        node: RecordedNode,
        started: Started,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        outputs: Sequence[Tensor],
    ) -> None:
        if self._looks and len(self.context.recording.nodes) - 1 not in self._looks:
            for edge, tensor in zip(started.edges, started.tensors):
                self._look(edge[0], tensor)

    def on_module_result(self, module: nn.Module, main_output: Tensor) -> None:
        if self._looks and (edge := self.context.edge_of(main_output)):
            self._look(edge[0], main_output)

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        self._summariser.settle()
        nodes = self.context.recording.nodes
        for index, looks in reversed(self._looks.items()):
            node = nodes[index]
            node.values = max((each.condition for each in looks), default=None)
            for metric in (OUTPUT_RMS, OUTPUT_MAX):
                node.metrics.pop(metric.name, None)
            if node.inputs and node.inputs[0][0] in self._looks:  # a view speaks for its base
                self._looks[node.inputs[0][0]] += looks
        for node in nodes if self._looks else ():
            if node.role is Role.IDENTITY:
                node.values = nodes[node.inputs[0][0]].values

    def _look(self, index: int, tensor: Tensor) -> None:
        nodes = self.context.recording.nodes
        while nodes[index].role is Role.IDENTITY:
            index = nodes[index].inputs[0][0]
        if index in self._looks and (summary := self._summariser.look(tensor)):
            self._looks[index].append(summary)
