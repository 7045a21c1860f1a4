"""Finds the op at which a leak begins, by comparing a sample of every op in two more passes."""

from __future__ import annotations

import torch
from torch import Tensor

from .._data.graph import Edge, Kind
from .._data.recording import Role
from .._data.walk import reachable
from .baseline import Trial
from .passes import Inputs, Key
from .regions import least_difference

# Elements that are kept of one tensor, and of a whole pass.
_MAX_SAMPLE = 8192
_MIN_SAMPLE = 16
_BUDGET = 1 << 24
_PRIME = 2_147_483_647  # steps of this size visit every position of every axis


def first_leaking_op(trial: Trial) -> int | None:
    """Return the earliest op whose change reaches the output, or None if the recording is cut.

    It walks back from the output and stops at unchanged tensors. So an op whose change is undone
    later, as by a mask, is never blamed.
    """
    original = trial.baseline.original
    if original.recording.cut_short_at is not None:
        return None
    nodes = original.recording.nodes
    before, after = _samples(trial, trial.baseline.inputs), _samples(trial, trial.inputs)
    is_unchanged = {
        original.edges[key]: change <= trial.tolerance
        for key, views in before.items()
        if (change := least_difference(views, after.get(key, ()))) is not None
    }

    def may_leak(edge: Edge) -> bool:
        node = nodes[edge[0]]
        is_computed = node.kind is Kind.OP and node.role is not Role.UNINITIALISED
        return is_computed and not is_unchanged.get(edge)

    output = original.edges[trial.leaking[0]]
    reached = reachable([output], lambda edge: filter(may_leak, nodes[edge[0]].inputs))
    changed = reached & is_unchanged.keys()
    # Prefer tensors with a batch axis: a table of relative positions may change with the length.
    batched = {edge for key, edge in original.edges.items() if trial.region.batch_axes.get(key)}
    return min(changed & batched or changed, default=output)[0]


def _samples(trial: Trial, inputs: Inputs) -> dict[Key, list[Tensor]]:
    """Run a pass, and return a sample of the trial's region in each op's results."""
    share = _BUDGET // len(trial.baseline.original.shapes)
    count = max(_MIN_SAMPLE, min(_MAX_SAMPLE, share))
    samples = {}

    def keep_sample(key: Key, tensor: Tensor) -> None:
        samples[key] = [_sample(view, count) for view in trial.region.views(key, tensor)]

    trial.baseline.runner.run(inputs, keep_sample)
    return samples


def _sample(view: Tensor, count: int) -> Tensor:
    if view.numel() > count:
        picks = torch.arange(count, device=view.device) * _PRIME % view.numel()
        indices = []
        for size in reversed(view.shape):
            indices.append(picks % size)
            picks = picks.div(size, rounding_mode="floor")
        view = view[tuple(reversed(indices))]
    return view.detach().to("cpu", copy=True)
