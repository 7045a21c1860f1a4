"""Chooses the outputs that the statistics read, so that they cost no more than the ops did."""

from __future__ import annotations

import math
from typing import Sequence

from torch import Tensor

from .._capture.ops import PendingOp, names
from .._data.graph import Edge, Kind
from .._data.recording import Condition, RecordedNode, Role
from .summaries import Summariser, Summary

# Their result is a whole tensor, of which they may have written one row.
_PARTIAL_WRITES = {"updated", "unseen write"} | names(
    "setitem index_copy_ index_put_ index_add_ index_fill_ index_reduce_ put_ scatter_ "
    "scatter_add_ scatter_reduce_"
)
_PARTIAL_READS = names("getitem index_select gather take take_along_dim embedding embedding_bag")
_WRITES_READ_AT_ONCE = 4  # of a run of partial writes to one tensor
_SMALL = 4096  # elements, which take no longer to read than one


class Values:
    """The summary of each output that needs one. The others take their inputs' condition."""

    def __init__(self, nodes: Sequence[RecordedNode], summariser: Summariser) -> None:
        self.summaries: dict[Edge, Summary] = {}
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
        needs_peak = self._nodes[edge[0]].kind is not Kind.PARAMETER
        if summary := self._summariser.summarise(tensor, peak=needs_peak):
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
