"""The task mixin. It imports no fairseq, so that the package imports anywhere."""

from __future__ import annotations

from typing import Any, Mapping

from torch import Tensor

from ..._capture.containers import find_tensors


class GraphLogTaskMixin:
    """A base class for a fairseq task that chooses and names the graph's inputs.

    Override `graph_inputs`. Logging still needs `--log-graph`, which works without this mixin too.

    Example:
        >>> from fairseq.tasks.translation import TranslationTask
        >>> from fairseq_graphlog import GraphLogTaskMixin
        >>> class MyTask(GraphLogTaskMixin, TranslationTask):
        ...     def graph_inputs(self, sample):
        ...         return {"german": sample["net_input"]["src_tokens"]}
    """

    def graph_inputs(self, sample: Any) -> dict[str, Tensor]:
        """Choose the tensors that are drawn as the graph's inputs.

        Args:
            sample: The batch, as the task's `train_step` gets it.

        Returns:
            The tensors by name. By default those of `net_input`, then the batch's others.

        Example:
            >>> import torch, fairseq_graphlog
            >>> sample = {"target": torch.ones(2), "net_input": {"x": torch.ones(2)}, "ntokens": 2}
            >>> list(fairseq_graphlog.GraphLogTaskMixin().graph_inputs(sample))
            ['x', 'target']
        """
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
