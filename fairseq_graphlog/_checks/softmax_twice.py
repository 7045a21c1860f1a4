"""`softmax twice`: probabilities reach an op that expects logits."""

from __future__ import annotations

from typing import Container, Iterable

from .._data.families import CONCATS, MOVES, SCALINGS, names
from .._data.findings import INFO, WARNING, Diagnosis
from .._data.metrics import OUTPUT_MAX
from .._data.recording import RecordedNode, Recording
from .._data.walk import upstream_of
from .dataflow import is_weight, leading_to_outputs, sources_of
from .wording import OpProblem, culprit, merge_op_problems

_SIGMOIDS = names("sigmoid special_expit")
_TO_PROBABILITIES = _SIGMOIDS | names("softmax _softmax softmin special_softmax gumbel_softmax")
_TO_LOGS = names("log_softmax _log_softmax special_log_softmax log_sigmoid logsigmoid")
_NORMALISERS = _TO_PROBABILITIES | _TO_LOGS
_LOSSES_OF_LOGITS = names(
    "cross_entropy cross_entropy_loss binary_cross_entropy_with_logits multilabel_soft_margin_loss "
    "soft_margin_loss"
)
_LOSSES_OF_LOGS = names("nll_loss nll_loss_nd kl_div ctc_loss")
# Their result holds probabilities if their first operand does, or if all their operands do.
_KEEP_FIRST = MOVES | names(
    "dropout dropout1d dropout2d masked_fill clamp clamp_min clamp_max clip relu interpolate pad"
)
_KEEP_ALL = CONCATS | names("mean")
_ARITHMETIC = SCALINGS | names("add")


def check(recording: Recording) -> Iterable[Diagnosis]:
    if not (recording.observations.is_real_step and (misuses := _find_misuses(recording))):
        return []
    nodes, problems = recording.nodes, []
    used, axes = leading_to_outputs(recording), recording.observations.softmax_axes
    layers = (i for i in used if any(is_weight(nodes[each]) for each in sources_of(nodes[i])))
    before_layers = upstream_of(nodes, layers)
    for producer, reader in misuses:
        op = nodes[reader].op
        if reader not in used and (recording.losses or op not in _LOSSES_OF_LOGITS):
            continue
        # Between layers, a second squashing of a gate, or another axis, may be the design.
        is_repeat = producer in axes and axes[producer] == axes.get(reader)
        level = (
            INFO if op in _NORMALISERS and reader in before_layers and not is_repeat else WARNING
        )
        wanted, advice = "logits", f"Pass it the input of the `{nodes[producer].op}` instead"
        if op in _LOSSES_OF_LOGS:
            wanted, advice = "log-probabilities", "Use `log_softmax`"
        place, target = culprit(recording, producer), culprit(recording, reader)
        message = f"the probabilities from {place.text} reach {target.text}, which wants {wanted}"
        problems.append(OpProblem(place, f"{message}. {advice}", (producer, reader), level))
    return merge_op_problems(recording, "softmax twice", problems)


def _find_misuses(recording: Recording) -> list[tuple[int, int]]:
    """Return pairs of an op that made probabilities, and an op that takes them for logits."""
    nodes, misuses = recording.nodes, []
    producers: dict[int, int] = {}  # for each node that holds probabilities, the op that made them
    for index, node in enumerate(nodes):
        if not node.inputs:
            continue
        first = node.inputs[0][0]
        if first in producers:
            if _wants_logits(recording, index):
                misuses.append((producers[first], index))
            elif _keeps_probabilities(node, nodes[producers[first]], producers):
                producers[index] = producers[first]
        if node.op in _TO_PROBABILITIES or (node.op == "exp" and nodes[first].op in _TO_LOGS):
            producers[index] = index
    return misuses


def _wants_logits(recording: Recording, index: int) -> bool:
    node = recording.nodes[index]
    if node.op in _LOSSES_OF_LOGS:  # without a reduction, nll_loss just picks out a probability
        return node.shapes == ((),) or node.op == "kl_div"
    if node.op == "logsumexp":  # as in Categorical(logits=...); on its own it is a soft maximum
        readers = (recording.nodes[each] for each in recording.readers[index])
        return any(each.op == "sub" and each.inputs[0] == node.inputs[0] for each in readers)
    return node.op in _LOSSES_OF_LOGITS or node.op in _NORMALISERS


def _keeps_probabilities(node: RecordedNode, producer: RecordedNode, known: Container[int]) -> bool:
    if node.op in _KEEP_FIRST:
        return True
    if not all(source in known for source in sources_of(node)):
        return False
    # A temperature or an epsilon changes nothing. A scaled sigmoid is a way to bound logits.
    stays_in_range = node.op in _ARITHMETIC and node.metrics.get(OUTPUT_MAX.name, 2) < 1.001
    return node.op in _KEEP_ALL or (stays_in_range and producer.op not in _SIGMOIDS)
