"""`zero gradient`: modules all of whose weights get a gradient of exactly zero."""

from __future__ import annotations

import collections
from typing import Iterable

from .._data.families import CONCATS, SHIFT_INVARIANT, SUMS, names
from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Status, lineage
from .._data.recording import Condition, RecordedNode, Recording
from .._data.usage import parameter_usage, passes_gradient
from .._data.walk import downstream_of
from .dataflow import is_weight, rank_of, sources_of
from .uncounted import find_uncounted
from .wording import GradientProblem, merge_gradient_problems

_ADDITIVE = SUMS | CONCATS | names("updated")
_AFFINE = names(
    "linear addmm bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
_RANDOM_OR_ROUTING = names("bernoulli rand rand_like uniform multinomial topk argmax")
_REASON = "it becomes zero on its way back through"
_ZERO_INIT = "A factor there starts at zero and is learning, so later steps will give a gradient"
_SKIPPED = "A random draw or a router skipped this branch, so the next batch may differ"
_DEAD = "Look there for a dead activation, a mask, or two factors that are both zero"


def check(recording: Recording) -> Iterable[Diagnosis]:
    nodes = recording.nodes
    usage = parameter_usage(recording) if recording.is_whole_step else {}
    zero = [i for i in usage if nodes[i].gradient is Condition.ZERO and usage[i] is Status.OK]
    if zero:  # often just the bias of attention's keys, in a module that does learn
        learning = {m for i in usage if nodes[i].gradient for m in lineage(nodes[i].module or "")}
        zero = [index for index in zero if nodes[index].module not in learning]
    if not zero:
        return []
    zero_inits = _zero_inits(recording)
    causes, by_cause = _find_causes(recording, zero_inits), collections.defaultdict(list)
    of_bad_targets = {index for each in find_uncounted(recording) for index in each.effects}
    for index in zero:
        if index in causes and causes[index] not in of_bad_targets:
            by_cause[causes[index]].append(index)
    draws = (index for index, node in enumerate(nodes) if node.op in _RANDOM_OR_ROUTING)
    random = downstream_of(recording.readers, draws)
    problems = []
    for cause, victims in sorted(by_cause.items()):
        if cause in zero_inits:
            problems.append(GradientProblem(cause, victims, _REASON, _ZERO_INIT, INFO))
        elif _is_skipped_branch(recording, nodes[cause], random):
            problems.append(GradientProblem(cause, victims, _REASON, _SKIPPED, INFO))
        elif not _is_bias_that_cancels(recording, cause, victims):
            problems.append(GradientProblem(cause, victims, _REASON, _DEAD, WARNING))
    opening = "the gradient of {} is exactly zero"
    return merge_gradient_problems(recording, "zero gradient", opening, problems)


def _zero_inits(recording: Recording) -> set[int]:
    """Return the ops that multiply by a zero which this step's update will change, as in LoRA."""
    nodes = recording.nodes

    def gets_gradient(index: int) -> bool:
        return passes_gradient(nodes[index]) and nodes[index].gradient is not Condition.ZERO

    learning = (index for index, node in enumerate(nodes) if is_weight(node) and node.gradient)
    changing = downstream_of(recording.readers, learning, gets_gradient)
    zeros = {index for index in changing if nodes[index].values is Condition.ZERO}
    readers = {i for zero in zeros for i in recording.readers[zero] if i in changing}
    return {index for index in readers if not zeros.isdisjoint(_factors(recording, nodes[index]))}


def _factors(recording: Recording, op: RecordedNode) -> set[int]:
    """Return the operands that an op multiplies by the others, and not those it adds, as a bias."""
    if len(op.inputs) < 2 or op.op in _ADDITIVE:
        return set()
    nodes = recording.nodes
    vectors = [i for i in sources_of(op) if is_weight(nodes[i]) and rank_of(nodes[i]) <= 1]
    biases = vectors if op.op in _AFFINE else vectors[1:]  # a norm's first vector is its gain
    return set(sources_of(op)).difference(biases)


def _is_skipped_branch(recording: Recording, op: RecordedNode, random: set[int]) -> bool:
    """Recognise stochastic depth that dropped every example, and an expert that got no token."""
    for source, output in op.inputs:
        operand = recording.nodes[source]
        if operand.shapes and 0 in (operand.shapes[output] or ()):
            return True
        is_switch = operand.values is Condition.ZERO or operand.dtypes == ("bool",)
        if is_switch and source in random and len(op.inputs) > 1 and op.op not in _AFFINE:
            return True
    return False


def _find_causes(recording: Recording, zero_inits: set[int]) -> dict[int, int]:
    """For each node, find the nearest op downstream that still got a gradient other than zero."""
    nodes = recording.nodes
    causes: dict[int, int] = {}
    for index in reversed(range(len(nodes))):
        options = []
        for reader in recording.readers[index]:
            if nodes[reader].gradient or reader in zero_inits:
                options.append(reader)
            elif reader in causes and passes_gradient(nodes[reader]):
                options.append(causes[reader])
        if options:
            causes[index] = min(options)
    return causes


def _is_bias_that_cancels(recording: Recording, cause: int, victims: list[int]) -> bool:
    """Tell whether the only victim is a bias that has no effect by design, as before a softmax."""
    is_lone_bias = len(victims) == 1 and rank_of(recording.nodes[victims[0]]) <= 1
    cancels = cause in recording.readers[victims[0]] or recording.nodes[cause].op in SHIFT_INVARIANT
    return is_lone_bias and cancels
