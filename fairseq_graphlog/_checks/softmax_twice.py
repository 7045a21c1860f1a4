"""`softmax twice`: probabilities reach an op that wants logits."""

from __future__ import annotations

from typing import Iterator

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.metrics import OUTPUT_MAX
from .._data.recording import RecordedNode, Recording
from .._data.walk import upstream_of
from . import ops
from .wording import Remark, culprit, once_per_line

_SOFTMAXES = ops.names("softmax _softmax softmin special_softmax gumbel_softmax")
_SIGMOIDS = ops.names("sigmoid special_expit")
_LOGARITHMS = ops.names("log_softmax _log_softmax special_log_softmax log_sigmoid logsigmoid")
_LOSSES = ops.names(
    "cross_entropy cross_entropy_loss binary_cross_entropy_with_logits multilabel_soft_margin_loss "
    "soft_margin_loss"
)
_WANT_LOGS = ops.names("nll_loss nll_loss_nd kl_div ctc_loss")
_NORMALISERS = _SOFTMAXES | _SIGMOIDS | _LOGARITHMS
_KEEP_FIRST = ops.MOVES | ops.names(
    "dropout dropout1d dropout2d masked_fill clamp clamp_min clamp_max clip relu interpolate pad"
)
_KEEP_ALL = ops.names("mean stack cat concat")
_ARITHMETIC = ops.SCALINGS | ops.names("add")


def check(recording: Recording) -> Iterator[Diagnosis]:
    nodes = recording.nodes
    makers: dict[int, int] = {}  # for each node that holds probabilities, the op that made them
    pairs = []
    for index, node in enumerate(nodes if recording.observations.is_real_step else ()):
        first = ops.first_operand(node)
        if first is None:
            continue
        if first in makers:
            if _wants_logits(recording, index):
                pairs.append((index, makers[first]))
            elif _keeps_probabilities(node, nodes[makers[first]], makers):
                makers[index] = makers[first]
        undoes_log = node.op == "exp" and nodes[first].op in _LOGARITHMS
        if node.op in _SOFTMAXES or node.op in _SIGMOIDS or undoes_log:
            makers[index] = index
    return once_per_line(recording, "softmax twice", _remarks(recording, pairs) if pairs else ())


def _wants_logits(recording: Recording, index: int) -> bool:
    node = recording.nodes[index]
    if node.op in _WANT_LOGS:  # without a reduction, nll_loss is a way to pick out a probability
        return node.shapes == ((),) or node.op == "kl_div"
    if node.op == "logsumexp":  # as in Categorical(logits=...); on its own it is a soft maximum
        readers = (recording.nodes[each] for each in recording.readers[index])
        return any(each.op == "sub" and each.inputs[0] == node.inputs[0] for each in readers)
    return node.op in _LOSSES or node.op in _NORMALISERS


def _keeps_probabilities(node: RecordedNode, maker: RecordedNode, makers: dict[int, int]) -> bool:
    if node.op in _KEEP_FIRST:
        return True
    if not all(source in makers for source, _ in node.inputs):
        return False
    # A temperature or an epsilon changes nothing. A scaled sigmoid is a way to bound logits.
    is_slight = node.op in _ARITHMETIC and node.metrics.get(OUTPUT_MAX.name, 2) < 1.001
    return node.op in _KEEP_ALL or (is_slight and maker.op not in _SIGMOIDS)


def _remarks(recording: Recording, pairs: list[tuple[int, int]]) -> Iterator[Remark]:
    nodes = recording.nodes
    useful, axes = ops.useful(recording), recording.observations.softmax_axes
    layers = (i for i in useful if any(ops.is_weight(nodes[each]) for each, _ in nodes[i].inputs))
    inner = upstream_of(nodes, layers)
    for reader, maker in pairs:
        op = nodes[reader].op
        if reader not in useful and (recording.losses or op not in _LOSSES):
            continue
        # Between layers, a gate that is squashed once more, or another axis, may be the design.
        is_repeat = maker in axes and axes[maker] == axes.get(reader)
        is_unsure = op in _NORMALISERS and reader in inner and not is_repeat
        wanted, mend = "logits", f"Hand it what goes into the `{nodes[maker].op}`"
        if op in _WANT_LOGS:
            wanted, mend = "log-probabilities", "Use `log_softmax`"
        place, taker = (culprit(recording, each, in_backward=False) for each in (maker, reader))
        message = f"the probabilities from {place.text} reach {taker.text}, which wants {wanted}"
        yield Remark(place, f"{message}. {mend}", (maker, reader), INFO if is_unsure else WARNING)
