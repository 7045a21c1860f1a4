"""Looks for the mixing of positions that only training mode does, as a batch norm's over time."""

from __future__ import annotations

import contextlib
from typing import Collection, Container

from ..._capture.compat.optimizers import has_other_ranks
from ..._checks.problems import culprit
from ..._data.findings import Diagnosis
from ..._data.graph import Kind
from ..._data.walk import downstream_of, upstream_of
from ..sandbox import Inputs, ModelRaised, Runner
from .inputs import BatchSpec
from .intended import ATTENTION
from .scores import Flow
from .search import FUTURE, find_leaks


def future_in_training(training: Runner, spec: BatchSpec, inputs: Inputs) -> Diagnosis | str | None:
    """Repeat the trials for a future leak. They keep the shapes, so dropout is the same in each.

    Returns a warning if attention looks ahead. Any other op may do so by design, and is only named.
    """
    if has_other_ranks():  # a norm might wait for them
        return None
    with contextlib.suppress(ModelRaised):
        report = find_leaks(training, spec, inputs=inputs, kinds=[FUTURE])
        for leak in report.leaks:
            if leak.reaches_main_output and leak.place.op in ATTENTION:
                leak = leak._replace(description=f"in training mode, {leak.description}")
                return leak.diagnosis(report.recording)
            if leak.reaches_main_output:
                return leak.place.text
    return None


def batch_norm_over_time(
    flow: Flow, inputs: Container[object], results: Collection[int]
) -> str | None:
    """Name a batch norm between these inputs and the results, if it is given several positions."""
    nodes = flow.nodes
    starts = (i for i, x in enumerate(nodes) if x.kind is Kind.INPUT and "/".join(x.path) in inputs)
    for index in sorted(downstream_of(flow.readers, starts) & upstream_of(nodes, results)):
        if nodes[index].op == "batch_norm" and len(nodes[index].shapes[0] or ()) > 2:
            return culprit(flow.recording, index).text
    return None
