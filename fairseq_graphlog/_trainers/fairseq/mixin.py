"""The task mixin. It imports no fairseq, so that the package imports anywhere."""

from __future__ import annotations

from typing import Any, Mapping

from torch import Tensor

from ..._capture.containers import find_tensors


class GraphLogTaskMixin:
    """Says which tensors of a batch are the graph's inputs.

    The train hook lends this to whichever task is running. List it among the bases of
    your own task to override `graph_inputs`; that does not switch logging on.
    """

    def graph_inputs(self, sample: Any) -> dict[str, Tensor]:
        """Return `net_input`'s tensors, then the batch's others, without `ntokens` and its kin."""
        inputs: dict[str, Tensor] = {}
        found = sorted(find_tensors(sample), key=lambda each: "net_input" not in each[0])
        for path, tensor in found:
            name = "/".join(part for part in path if part != "net_input") or "sample"
            inputs[f"sample/{name}" if name in inputs else name] = tensor
        return inputs


def named_inputs(task: Any, sample: Any) -> list[tuple[tuple[str, ...], Tensor]]:
    """Return the path and tensor of each input, by the task's `graph_inputs` or the default."""
    # Giving the task a new class instead would stop it from being pickled during the step.
    mixin = task if isinstance(task, GraphLogTaskMixin) else GraphLogTaskMixin()
    inputs = mixin.graph_inputs(sample)
    if not isinstance(inputs, Mapping):
        raise TypeError(f"graph_inputs must return a dict of tensors, not {type(inputs).__name__}")
    return [
        ((*path[0].split("/"), *path[1:]), tensor) for path, tensor in find_tensors(dict(inputs))
    ]
