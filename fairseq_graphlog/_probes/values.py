"""Which outputs the statistics read, and when.

Views and partial writes are mostly skipped, so that reading costs no more than the ops did. Memory
from `torch.empty` is read when an op reads it, since a kernel may have filled it unseen.
"""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

from torch import Tensor, nn

from .._capture.ops import PendingOp, exact_names
from .._capture.probe import Context, Probe
from .._capture.tensors import is_parameter
from .._data.findings import SCALE
from .._data.graph import Edge, Kind
from .._data.metrics import OUTPUT_MAX, OUTPUT_RMS, OUTPUT_ZEROS
from .._data.recording import Condition, RecordedNode, Role
from .summaries import Summariser, TensorStats

# Their result is a whole tensor, of which they may have written one row.
_PARTIAL_WRITES = {"updated", "unseen write"} | exact_names(
    "setitem index_copy_ index_put_ index_add_ index_fill_ index_reduce_ put_ scatter_ "
    "scatter_add_ scatter_reduce_"
)
_PARTIAL_READS = exact_names(
    "getitem index_select gather take take_along_dim embedding embedding_bag"
)
_WRITES_READ_AT_ONCE = 4  # of a run of partial writes to one tensor
_SMALL = 4096  # elements, which take no longer to read than one


class Values:
    """The summary of each output that needs one. The others take their inputs' condition."""

    def __init__(self, nodes: Sequence[RecordedNode], summariser: Summariser) -> None:
        self.summaries: dict[Edge, TensorStats] = {}
        self._nodes = nodes
        self._summariser = summariser
        self._skipped: set[Edge] = set()
        self._postponed: set[Edge] = set()  # those of them that are read once an op reads them
        self._writes_so_far: dict[int, int] = {}  # in the run that leads to each node
        self._views_of_pending: set[Edge] = set()
        self._latest_is_view = False

    def add(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self._nodes[edge[0]]
        self._latest_is_view = is_view
        if not (is_view and node.inputs and self._can_skip(edge, tensor)):
            self._summarise(edge, tensor)

    def were_read(self, pending: PendingOp) -> None:
        """Summarise a tensor that was filled piece by piece, once an op has read all of it."""
        if self._postponed and not (self._latest_is_view or pending.op.name in _PARTIAL_READS):
            for edge, tensor in zip(pending.edges, pending.tensors):
                if edge in self._postponed:
                    self._postponed.remove(edge)
                    self._skipped.remove(edge)
                    self._summarise(edge, tensor)

    def conclude(self) -> None:
        """Give each node its condition. The summaries must have been fetched."""
        nodes = self._nodes
        for index, node in enumerate(nodes):
            if node.role is Role.IDENTITY:
                node.values = nodes[node.inputs[0][0]].values
                continue
            for number in range(len(node.shapes)):
                edge = (index, number)
                if edge in self._views_of_pending and self._are_finite(node.inputs):
                    self.summaries.pop(edge, None)  # as on a CPU, which would not have read it
                    node.values = Condition.FINITE
                elif edge in self.summaries:
                    node.values = max(node.values or Condition.ZERO, self.summaries[edge].condition)
                elif edge in self._skipped:
                    node.values = self._inherited(node)

    def _summarise(self, edge: Edge, tensor: Tensor) -> None:
        is_weight = self._nodes[edge[0]].kind is Kind.CONSTANT and is_parameter(tensor)
        if summary := self._summariser.summarise(tensor, peak=not is_weight):
            self.summaries[edge] = summary

    def _can_skip(self, edge: Edge, tensor: Tensor) -> bool:
        """Tell whether a view, or the result of a write in place, needs no summary of its own."""
        node = self._nodes[edge[0]]
        source = node.inputs[0]
        is_partial = node.op in _PARTIAL_WRITES
        if node.writes and not is_partial:
            return False
        if writes := self._writes_so_far.get(source[0], 0) + is_partial:
            self._writes_so_far[edge[0]] = writes
        if not node.writes and self._are_finite(node.inputs):
            node.values = Condition.FINITE
            return True
        if is_partial:
            is_skipped = is_postponed = writes > _WRITES_READ_AT_ONCE and tensor.numel() > _SMALL
        else:  # a view of all the elements is as its source, whatever that turns out to be
            is_known = source in self.summaries or source in self._skipped
            is_skipped = is_known and len(node.inputs) == 1 and tensor.numel() == self._size(source)
            is_postponed = is_skipped and source in self._postponed
        if is_skipped:
            self._skipped.add(edge)
        if is_postponed:
            self._postponed.add(edge)
        if not (is_skipped or node.writes):
            self._views_of_pending.add(edge)
        return is_skipped

    def _are_finite(self, edges: Sequence[Edge]) -> bool:
        """Tell whether these are known by now to be finite, and not all zeros."""
        first, *others = map(self._condition, edges)
        return first is Condition.FINITE and {Condition.ZERO, Condition.FINITE}.issuperset(others)

    def _condition(self, edge: Edge) -> Condition | None:
        summary = self.summaries.get(edge)
        if summary is None:
            return self._nodes[edge[0]].values
        return None if summary.is_pending else summary.condition

    def _inherited(self, node: RecordedNode) -> Condition | None:
        known = [each for each in map(self._condition, node.inputs) if each is not None]
        if node.op in _PARTIAL_WRITES:
            known.append(Condition.FINITE)  # it may have written a number
        return max(known, default=None)

    def _size(self, edge: Edge) -> int:
        return math.prod(self._nodes[edge[0]].shapes[edge[1]] or ())


class UnwrittenMemory(Probe):
    """Replaces what `Statistics` saw in such memory, which may be anything, with what was used."""

    needs_real_step = True
    subjects = (SCALE,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._summariser = Summariser()
        self._summaries: dict[
            int, list[TensorStats]
        ] = {}  # for each node that stands for such memory
        self._unwritten: set[int] = set()  # those of them that no recorded write has reached
        self._results: dict[int, TensorStats] = {}  # of the modules that returned one, by their id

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

    def _summarise(self, index: int, tensor: Tensor) -> TensorStats | None:
        summary = self._summariser.summarise(tensor, peak=True)
        if summary is not None:
            self._summaries[index].append(summary)
        return summary

    def _behind_identities(self, index: int) -> int:
        nodes = self.context.recording.nodes
        while nodes[index].role is Role.IDENTITY:
            index = nodes[index].inputs[0][0]
        return index


def _correct(metrics: dict[str, float], summary: TensorStats) -> None:
    """Change only the numbers that are there: the others may have been withheld."""
    values = {OUTPUT_RMS: summary.rms, OUTPUT_MAX: summary.peak, OUTPUT_ZEROS: summary.zeros}
    for metric, value in values.items():
        if metrics.pop(metric.name, None) is not None and value is not None:
            metrics[metric.name] = value
