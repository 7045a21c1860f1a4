"""The size of each op's new outputs."""

from __future__ import annotations

from torch import Tensor

from .._capture.probe import Probe
from .._data.graph import Edge, Kind
from .._data.metrics import OUTPUT_BYTES


class OutputSizes(Probe):
    """Counts the bytes of each output. A view, or a write in place, counts 0."""

    metrics = (OUTPUT_BYTES,)

    def on_tensor(self, edge: Edge, tensor: Tensor, is_view: bool) -> None:
        node = self.context.recording.nodes[edge[0]]
        if not is_view and node.kind is Kind.OP and node.shapes[edge[1]] is not None:
            earlier = node.metrics.get(OUTPUT_BYTES.name, 0)
            node.metrics[OUTPUT_BYTES.name] = earlier + tensor.numel() * tensor.element_size()
