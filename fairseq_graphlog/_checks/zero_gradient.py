"""`zero gradient`: modules all of whose weights get a gradient of exactly zero."""

from __future__ import annotations

import collections
from typing import Iterable

from .._data.findings import INFO, Diagnosis
from .._data.graph import Status, lineage
from .._data.recording import Condition, RecordedNode, Recording
from .._data.usage import parameter_usage, passes_gradient
from . import ops
from .wording import Blame, by_line

_ADDITIVE = ops.SUMS | ops.names("cat concat stack updated")
_AFFINE = ops.names(
    "linear addmm bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
_CHOICES = ops.names("bernoulli rand rand_like uniform multinomial topk argmax")
_REASON = "it becomes zero on its way back through"


def check(recording: Recording) -> Iterable[Diagnosis]:
    nodes = recording.nodes
    usage = parameter_usage(recording) if recording.is_whole_step else {}
    zero = [
        i for i, use in usage.items() if use is Status.OK and nodes[i].gradient is Condition.ZERO
    ]
    if not zero:
        return []
    learning = {m for i in usage if nodes[i].gradient for m in lineage(nodes[i].module or "")}
    starters = _starters(recording)
    causes = _causes(recording, starters)
    by_cause = collections.defaultdict(list)
    for index in zero:
        if nodes[index].module not in learning and (cause := causes[index]) is not None:
            by_cause[cause].append(index)
    chancy = _left_to_chance(recording)
    blamed = []
    for cause, parameters in sorted(by_cause.items()):
        if cause in starters:
            mend = "That starts at zero and is learning, so these will follow"
            blamed.append(Blame(cause, parameters, _REASON, mend, INFO))
        elif _is_skipped_by_chance(recording, cause, chancy):
            mend = "That is down to chance or routing, and may differ in the next batch"
            blamed.append(Blame(cause, parameters, _REASON, mend, INFO))
        elif not _is_bias_that_cancels(recording, cause, parameters):
            mend = "Look there for a dead activation, a mask, or two factors that are both zero"
            blamed.append(Blame(cause, parameters, _REASON, mend))
    return by_line(recording, "zero gradient", "the gradient of {} is exactly zero", blamed)


def _starters(recording: Recording) -> set[int]:
    """Return the ops that multiply by a zero which this very step will move, as in LoRA."""
    nodes = recording.nodes
    moving, found = set(), set()
    for index, node in enumerate(nodes):
        if ops.is_weight(node):
            moving.update([index] * bool(node.gradient))
        elif passes_gradient(node) and node.gradient is not Condition.ZERO:
            sources = [source for source, _ in node.inputs if source in moving]
            moving.update([index] * bool(sources))
            zeros = [source for source in sources if nodes[source].values is Condition.ZERO]
            if any(_is_factor(recording, node, source) for source in zeros):
                found.add(index)
    return found


def _is_factor(recording: Recording, op: RecordedNode, operand: int) -> bool:
    """Tell an operand that multiplies the others from one that is added, as a bias is."""
    if len(op.inputs) < 2 or op.op in _ADDITIVE:
        return False
    vectors = [
        source
        for source, _ in op.inputs
        if ops.is_weight(recording.nodes[source])
        if len(recording.nodes[source].shapes[0] or ()) <= 1
    ]
    return operand not in (vectors if op.op in _AFFINE else vectors[1:])


def _left_to_chance(recording: Recording) -> set[int]:
    """Return what depends on a random draw or on a router's choice."""
    found: set[int] = set()
    for index, node in enumerate(recording.nodes):
        if node.op in _CHOICES or any(source in found for source, _ in node.inputs):
            found.add(index)
    return found


def _is_skipped_by_chance(recording: Recording, cause: int, chancy: set[int]) -> bool:
    """Recognise stochastic depth that dropped every example, and an expert that got no token."""
    node = recording.nodes[cause]
    for source, slot in node.inputs:
        operand = recording.nodes[source]
        if operand.shapes and 0 in (operand.shapes[slot] or ()):
            return True
        is_off = operand.values is Condition.ZERO or operand.dtypes == ("bool",)
        if is_off and source in chancy and len(node.inputs) > 1 and node.op not in _AFFINE:
            return True
    return False


def _causes(recording: Recording, starters: set[int]) -> list[int | None]:
    """For each node, find the nearest op downstream whose own gradient was not zero."""
    nodes = recording.nodes
    causes: list[int | None] = [None] * len(nodes)
    for index in reversed(range(len(nodes))):
        options = []
        for reader in recording.readers[index]:
            if nodes[reader].gradient or reader in starters:
                options.append(reader)
            elif passes_gradient(nodes[reader]) and (cause := causes[reader]) is not None:
                options.append(cause)
        causes[index] = min(options, default=None)
    return causes


def _is_bias_that_cancels(recording: Recording, cause: int, parameters: list[int]) -> bool:
    first = parameters[0]
    is_lone_bias = len(parameters) == 1 and len(recording.nodes[first].shapes[0] or ()) <= 1
    cancels = cause in recording.readers[first] or recording.nodes[cause].op in ops.IGNORE_SHIFTS
    return is_lone_bias and cancels
