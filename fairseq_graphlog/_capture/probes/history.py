"""Which tensors the modules still hold, with their autograd history, once the step is over."""

from __future__ import annotations

from typing import Mapping

from torch import Tensor, nn

from ..._data.graph import Kind
from ..._data.observations import Kept
from ..compat import private
from .probe import Probe


class KeptHistory(Probe):
    """Looks at the buffers, and at the plain attributes that the step found in place and read."""

    def is_wanted(self) -> bool:
        return self.context.settings.is_real_step

    def finish(self, modules: Mapping[str, nn.Module]) -> None:
        recording = self.context.recording
        held = [
            (name, attribute, buffer, True)
            for name, module in modules.items()
            for attribute, buffer in private.buffers_of(module).items()
        ]
        held += [
            (node.module, node.name, vars(modules[node.module]).get(node.name), False)
            for node in recording.nodes
            if node.kind is Kind.CONSTANT and node.module is not None and node.module in modules
        ]
        for name, attribute, tensor, is_buffer in held:
            if isinstance(tensor, Tensor) and tensor.requires_grad and not tensor.is_leaf:
                edge = self.context.edge_of(tensor)
                if edge is not None:
                    recording.observations.kept.append(Kept(edge[0], name, attribute, is_buffer))
