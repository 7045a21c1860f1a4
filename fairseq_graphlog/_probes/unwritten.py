"""What memory from `torch.empty` holds when it is read, since a kernel may fill it unseen."""

from __future__ import annotations

from typing import Any, Mapping

from torch import Tensor, nn

from .._capture.ops import PendingOp
from .._capture.probe import Context, Probe
from .._data.findings import SCALE
from .._data.graph import Edge
from .._data.metrics import OUTPUT_MAX, OUTPUT_RMS, OUTPUT_ZEROS
from .._data.recording import RecordedNode, Role
from .summaries import Summariser, Summary


class UnwrittenMemory(Probe):
    """Replaces what `Statistics` saw in such memory, which may be anything, with what was used."""

    needs_real_step = True
    subjects = (SCALE,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._summariser = Summariser()
        self._summaries: dict[int, list[Summary]] = {}  # for each node that stands for such memory
        self._unwritten: set[int] = set()  # those of them that no recorded write has reached
        self._results: dict[int, Summary] = {}  # of the modules that returned one, by their id

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        index = edge[0]
        node = self.context.recording.nodes[index]
        if node.role is Role.UNINITIALISED:
            self._summaries[index] = []
            self._unwritten.add(index)
        elif is_view and node.inputs and node.inputs[0][0] in self._summaries:
            self._summaries[index] = []
            if node.inputs[0][0] in self._unwritten and not (node.writes or node.inputs[1:]):
                self._unwritten.add(index)

    def on_op(self, node: RecordedNode, pending: PendingOp, *_: Any) -> None:
        if self._unwritten and len(self.context.recording.nodes) - 1 not in self._summaries:
            for edge, tensor in zip(pending.edges, pending.tensors):
                if (index := self._behind_identities(edge[0])) in self._unwritten:
                    self._summarise(index, tensor)

    def on_module_result(self, module: nn.Module, main_output: Tensor) -> None:
        edge = self.context.tensors.edge_of(main_output) if self._summaries else None
        if edge and (index := self._behind_identities(edge[0])) in self._summaries:
            summary = self._summarise(index, main_output)
            if summary is not None and index in self._unwritten:
                self._summariser.count_nonzero(summary, main_output)
                self._results[id(module)] = summary

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        if not self._summaries:
            return
        self._summariser.fetch()
        recording = self.context.recording
        nodes = recording.nodes
        seen = {
            index: [each.condition for each in found] for index, found in self._summaries.items()
        }
        for index in reversed(seen):
            node = nodes[index]
            if index in self._unwritten:
                node.values = max(seen[index], default=None)
                node.metrics.pop(OUTPUT_RMS.name, None)
                node.metrics.pop(OUTPUT_MAX.name, None)
            elif self._summaries[index]:
                node.values = self._summaries[index][-1].condition
            if node.inputs and node.inputs[0][0] in seen and node.values is not None:
                seen[node.inputs[0][0]].append(node.values)  # a view speaks for its base
        for node in nodes:
            if node.role is Role.IDENTITY:
                node.values = nodes[node.inputs[0][0]].values
        for name, module in modules.items():
            if id(module) in self._results:
                _correct(recording.modules[name].metrics, self._results[id(module)])

    def _summarise(self, index: int, tensor: Tensor) -> Summary | None:
        summary = self._summariser.summarise(tensor, peak=True)
        if summary is not None:
            self._summaries[index].append(summary)
        return summary

    def _behind_identities(self, index: int) -> int:
        nodes = self.context.recording.nodes
        while nodes[index].role is Role.IDENTITY:
            index = nodes[index].inputs[0][0]
        return index


def _correct(metrics: dict[str, float], summary: Summary) -> None:
    """Change only the numbers that are there: the others may have been withheld."""
    zeros = None if summary.nonzero is None else 1 - summary.nonzero / (summary.count or 1)
    values = {OUTPUT_RMS: summary.rms, OUTPUT_MAX: summary.peak, OUTPUT_ZEROS: zeros}
    for metric, value in values.items():
        if metrics.pop(metric.name, None) is not None and value is not None:
            metrics[metric.name] = value
