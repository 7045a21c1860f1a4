"""Which tensors the modules still hold, with their autograd history, once the step is over."""

from __future__ import annotations

from typing import Mapping

from torch import Tensor, nn

from .._capture.compat import private
from .._capture.probe import Context, Probe
from .._data.findings import GRADIENTS
from .._data.graph import Kind
from .._data.observations import Retained


class RetainedGraphs(Probe):
    """Looks at the buffers, and at the plain attributes that the step found in place and read."""

    needs_real_step = True
    subjects = (GRADIENTS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        registered = context.inventory.registered.items()
        self._had_history = {key for key, (each, _, _) in registered if each.requires_grad}

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        for name, module in modules.items():
            for attribute, buffer in private.buffers_of(module).items():
                self._note(name, attribute, buffer, is_buffer=True)
        for node in recording.nodes:
            if node.kind is Kind.CONSTANT and node.module is not None and node.module in modules:
                value = vars(modules[node.module]).get(node.name)
                self._note(node.module, node.name, value, is_buffer=False)

    def _note(self, module: str, attribute: str, value: object, is_buffer: bool) -> None:
        if not isinstance(value, Tensor) or not value.requires_grad or value.is_leaf:
            return
        recording, edge = self.context.recording, self.context.tensors.edge_of(value)
        writer = edge[0] if edge and recording.nodes[edge[0]].kind is Kind.OP else None
        # A write through a view leaves no op of the buffer's own, only a history that is new.
        if writer is not None or (is_buffer and id(value) not in self._had_history):
            recording.observations.retained.append(Retained(writer, module, attribute, is_buffer))
