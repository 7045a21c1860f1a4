"""`zero gradient`: modules all of whose weights get a gradient of exactly zero."""

from __future__ import annotations

import collections
from typing import Iterable

from .._data.findings import Diagnosis
from .._data.graph import Status, lineage
from .._data.recording import Condition, Recording
from .._data.usage import parameter_usage, passes_gradient
from .wording import Blame, by_line

# Adding the same number to all their inputs changes nothing.
_IGNORE_SHIFTS = frozenset(
    {"softmax", "log_softmax", "_softmax", "_log_softmax", "gumbel_softmax", "cross_entropy"}
    | {"batch_norm", "instance_norm", "layer_norm", "group_norm", "native_batch_norm"}
    | {"native_layer_norm", "native_group_norm", "cross_entropy_loss"}
)


def check(recording: Recording) -> Iterable[Diagnosis]:
    nodes = recording.nodes
    usage = parameter_usage(recording) if recording.is_whole_step else {}
    zero = [
        i for i, use in usage.items() if use is Status.OK and nodes[i].gradient is Condition.ZERO
    ]
    if not zero:
        return []
    learning = {m for i in usage if nodes[i].gradient for m in lineage(nodes[i].module or "")}
    causes = _causes(recording)
    by_cause = collections.defaultdict(list)
    for index in zero:
        if nodes[index].module not in learning and (cause := causes[index]) is not None:
            by_cause[cause].append(index)
    blamed = [
        Blame(cause, "it becomes zero on its way back through", parameters)
        for cause, parameters in sorted(by_cause.items())
        if not _is_bias_that_cancels(recording, cause, parameters)
    ]
    return by_line(recording, "zero gradient", "the gradient of {} is exactly zero", blamed)


def _causes(recording: Recording) -> list[int | None]:
    """For each node, find the nearest op downstream whose own gradient was not zero."""
    nodes = recording.nodes
    causes: list[int | None] = [None] * len(nodes)
    for index in reversed(range(len(nodes))):
        options = []
        for reader in recording.consumers[index]:
            if nodes[reader].gradient:
                options.append(reader)
            elif passes_gradient(nodes[reader]) and (cause := causes[reader]) is not None:
                options.append(cause)
        causes[index] = min(options, default=None)
    return causes


def _is_bias_that_cancels(recording: Recording, cause: int, parameters: list[int]) -> bool:
    first = parameters[0]
    is_lone_bias = len(parameters) == 1 and len(recording.nodes[first].shapes[0] or ()) <= 1
    cancels = cause in recording.consumers[first] or recording.nodes[cause].op in _IGNORE_SHIFTS
    return is_lone_bias and cancels
