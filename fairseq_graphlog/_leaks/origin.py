"""Finds the op at which a leak begins, by comparing a sample of every op in two more passes."""

from __future__ import annotations

import torch
from torch import Tensor

from .._data.graph import Edge, Kind
from .._data.recording import Role
from .keys import Key
from .passes import Inputs
from .regions import least_difference
from .study import Trial

# Elements that are kept of one tensor, and of a whole pass.
_MOST_SAMPLED = 8192
_LEAST_SAMPLED = 16
_BUDGET = 1 << 24
_PRIME = 2_147_483_647  # steps of this size visit every position of every axis


def first_op(trial: Trial) -> Edge | None:
    """Walk back from the result until all inputs are sound.

    So an op whose damage is undone later, as by a mask, is never blamed. Return None if the
    recording stopped short of the result.
    """
    base = trial.study.base
    if base.recording.cut_short_at is not None:
        return None
    nodes = base.recording.nodes
    before, after = _samples(trial, trial.study.inputs), _samples(trial, trial.inputs)
    is_sound = {
        base.edges[key]: size <= trial.tolerance
        for key, views in before.items()
        if (size := least_difference(views, after.get(key, ()))) is not None
    }
    result = base.edges[trial.leaking[0]]
    reached, pending = {result}, [result]
    while pending:
        for edge in nodes[pending.pop()[0]].inputs:
            node = nodes[edge[0]]
            is_computed = node.kind is Kind.OP and node.role is not Role.UNINITIALISED
            if is_computed and edge not in reached and not is_sound.get(edge):
                reached.add(edge)
                pending.append(edge)
    spoilt = reached & is_sound.keys()
    # A table of relative positions rightly changes with the length, and holds no examples.
    own = {base.edges[key] for key in base.edges if trial.region.batch_axes.get(key)}
    return min(spoilt & own or spoilt, default=result)


def _samples(trial: Trial, inputs: Inputs) -> dict[Key, list[Tensor]]:
    share = _BUDGET // len(trial.study.base.shapes)
    count = max(_LEAST_SAMPLED, min(_MOST_SAMPLED, share))
    samples = {}

    def look(key: Key, tensor: Tensor) -> None:
        samples[key] = [_sample(view, count) for view in trial.region.views(key, tensor)]

    trial.study.runner.run(inputs, look)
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
