"""`scale`: values explode, or gradients vanish, beyond what any healthy model shows."""

from __future__ import annotations

import math
from typing import Iterator, Sequence

from .._data.findings import INFO, WARNING, Diagnosis
from .._data.graph import Kind
from .._data.metrics import GRADIENT_RMS, OUTPUT_RMS, WEIGHT_RMS
from .._data.recording import RecordedNode, Recording
from .._data.usage import passes_gradient
from . import ops
from .wording import culprit, diagnosis, name_owners, shortened

# Pretrained T5 reaches an RMS of some hundreds, with weights below 30.
_LOUD, _LARGE, _HUGE = 1e3, 1e4, 1e5
# A weight's gradient, as a share of those of the layers after it.
_FAINT, _VANISHED = 1e-6, 1e-7
_SMALL_WEIGHT = 1e-3  # as a layer scale starts out
_JUMP, _DRIFT = 100, 10  # factors: of one op that is to blame, and of the first sign of many

# Any other op that gives huge values from small ones is taken to apply a mask.
_AMPLIFIERS = ops.SCALINGS | ops.names(
    "matmul mm bmm einsum linear conv1d conv2d conv3d pow square exp expm1 cosh sinh reciprocal "
    "sqrt prod cumprod sum cumsum"
)
_NORMALISERS = ops.IGNORE_SHIFTS | ops.names("normalize rms_norm cosine_similarity")


def check(recording: Recording) -> Iterator[Diagnosis]:
    if OUTPUT_RMS.name in recording.metrics:
        yield from _explosion(recording)
    if recording.is_whole_step:
        yield from _vanishing(recording)


class _Growth:
    """The size of each result that the weights have had a part in, and where it came from."""

    def __init__(self, recording: Recording) -> None:
        self.sizes: dict[int, float] = {}
        self.parents: dict[int, int] = {}  # the largest operand
        self.weights: dict[int, list[int]] = {}
        self.masked: set[int] = set()  # they count with the size that they had before the mask
        nodes, roots = recording.nodes, ops.unmoved(recording.nodes)
        for index in sorted(ops.useful(recording)):
            if not ops.is_weight(nodes[roots[index]]):
                sources = (roots[source] for source, _ in nodes[index].inputs)
                self._add(index, nodes[index], [i for i in sources if ops.is_weight(nodes[i])])

    def _add(self, index: int, node: RecordedNode, weights: list[int]) -> None:
        sources = [source for source, _ in node.inputs if source in self.sizes]
        parent = max(sources, key=self.sizes.__getitem__, default=None)
        before = 0.0 if parent is None else self.sizes[parent]
        size = node.metrics.get(OUTPUT_RMS.name, before)  # views and small tensors have none
        if not (weights or sources):
            return
        can_amplify = node.op in _AMPLIFIERS or (bool(weights) and node.op not in ops.SUMS)
        is_sudden = size > _DRIFT * before and not can_amplify
        is_quiet = size <= _LOUD and OUTPUT_RMS.name in node.metrics
        holds_mask = node.is_dominated or not (is_quiet or self.masked.isdisjoint(sources))
        if holds_mask or not size < math.inf or (is_sudden and size > _LOUD):
            self.masked.add(index)
        self.sizes[index] = before if index in self.masked else size
        self.weights[index] = weights
        if parent is not None:
            self.parents[index] = parent


def _explosion(recording: Recording) -> Iterator[Diagnosis]:
    nodes = recording.nodes
    if not any(_LOUD <= node.metrics.get(OUTPUT_RMS.name, 0) < math.inf for node in nodes):
        return
    growth = _Growth(recording)
    sizes, peaks = growth.sizes, []
    # Squares and scores may be large for a moment. What a layer reads or gives may not.
    for index, weights in growth.weights.items():
        parent = growth.parents.get(index, index)
        if weights:
            has_huge_weights = sizes[index] >= _LOUD and _has_huge_matrix(weights, nodes)
            peak = max(parent, index, key=sizes.__getitem__)
            peaks.append((has_huge_weights or sizes[peak] >= _HUGE, sizes[peak], -peak))
        elif nodes[index].module is None and nodes[parent].module is not None:
            # The model's own result may be in any unit, or a loss that is a sum.
            is_measured = OUTPUT_RMS.name in nodes[parent].metrics
            peaks.append((False, sizes[parent] * is_measured, -parent))
    is_huge, size, peak = max(peaks, default=(False, 0, 0))
    if is_huge or size >= _LARGE:
        chain = [-peak]
        while chain[-1] in growth.parents:
            chain.append(growth.parents[chain[-1]])
        chain = [index for index in reversed(chain) if sizes[index]]
        yield _exploded(recording, growth, chain, WARNING if is_huge else INFO)


def _is_matrix(node: RecordedNode) -> bool:
    return sum(size > 1 for size in node.shapes[0] or ()) > 1


def _has_huge_matrix(weights: Sequence[int], nodes: Sequence[RecordedNode]) -> bool:
    sizes = (nodes[i].metrics.get(WEIGHT_RMS.name, 0) for i in weights if _is_matrix(nodes[i]))
    return any(size >= _LOUD for size in sizes)


def _start(sizes: Sequence[float]) -> int:
    """Return the position at which a series begins to grow: at its largest jump, if it has one."""
    steps = [after / before for before, after in zip(sizes, sizes[1:])]
    if max(steps) >= _JUMP and max(steps) ** 2 >= sizes[-1] / sizes[0]:
        return steps.index(max(steps)) + 1
    return next((at for at, size in enumerate(sizes) if size > _DRIFT * sizes[0]), len(steps))


def _exploded(recording: Recording, growth: _Growth, chain: list[int], level: str) -> Diagnosis:
    nodes = recording.nodes
    sizes = [1.0, *(growth.sizes[index] for index in chain)]  # the inputs are not measured
    at = _start(sizes)
    index = chain[at - 1]
    place = culprit(recording, index, in_backward=False)
    message = f"values explode to an RMS of {sizes[-1]:.2g}, starting with {place.text}, which "
    message += f"takes them from {sizes[at - 1]:.2g} to" if at > 1 else "gives"
    message += f" {sizes[at]:.2g}"
    weights = growth.weights[index]
    if weight_rms := max((nodes[i].metrics.get(WEIGHT_RMS.name, 0) for i in weights), default=0):
        message += f" with weights of RMS {weight_rms:.2g}"
    message += f". Check the initialisation, and normalise {'there' if at > 1 else 'the input'}"
    return diagnosis(recording, "scale", place, message, causes=[index], level=level)


def _layers(nodes: Sequence[RecordedNode]) -> dict[int, list[int]]:
    """Map each op at which trained weights meet the data to those weights."""
    layers: dict[int, list[int]] = {}
    data: set[int] = set()
    weights: dict[int, int] = {}  # for what is made of weights alone, the first of them
    for index, node in enumerate(nodes):
        found = [weights[source] for source, _ in node.inputs if source in weights]
        if node.kind is Kind.PARAMETER and node.gradient is not None:
            weights[index] = index
        elif node.kind is Kind.INPUT or any(source in data for source, _ in node.inputs):
            data.add(index)
            if found and passes_gradient(node):
                layers[index] = found
        elif found and passes_gradient(node):
            weights[index] = found[0]
    return layers


def _vanishing(recording: Recording) -> Iterator[Diagnosis]:
    """Blame only the trunk: a faint branch, with healthy gradients before it, is common."""
    nodes, layers = recording.nodes, _layers(recording.nodes)
    given = [(op.node, op.rms) for op in recording.backward_ops]
    for index, weights in layers.items():
        given += [(index, nodes[each].metrics.get(GRADIENT_RMS.name, 0.0)) for each in weights]
    flow = [0.0] * len(nodes)  # the largest gradient that each op gave
    for index, rms in given:
        if flow[index] < rms < math.inf:
            flow[index] = rms
    if min((flow[i] for i in layers if flow[i]), default=1) > _FAINT * max(flow, default=0):
        return
    # The largest flow of a layer at or before each node, and at or after it.
    before = [flow[i] if i in layers else 0.0 for i in range(len(nodes))]
    after = before.copy()
    for index, node in enumerate(nodes):
        if passes_gradient(node):
            before[index] = max([before[index], *(before[i] for i, _ in node.inputs)])
    for index in reversed(range(len(nodes))):
        for source, _ in nodes[index].inputs if passes_gradient(nodes[index]) else ():
            after[source] = max(after[source], after[index])
    shares = {
        index: before[index] / after[index]
        for index, weights in layers.items()
        if flow[index] and before[index] <= _FAINT * min(after[index], 1.0)
        if any(_is_matrix(nodes[each]) for each in weights)  # a bias may cancel by construction
    }
    if shares:
        chain = [min(shares, key=shares.__getitem__)]
        while not (chain[-1] in layers and flow[chain[-1]] == after[chain[-1]]):
            readers = (i for i in recording.readers[chain[-1]] if passes_gradient(nodes[i]))
            chain.append(max(readers, key=lambda i: (after[i], flow[i])))
        victims = sorted({weight for index in shares for weight in layers[index]})
        if not _cancels(recording, chain[::-1], flow):
            measured = [(index, flow[index]) for index in reversed(chain) if flow[index]]
            yield _vanished(recording, measured, victims, layers)


def _cancels(recording: Recording, chain: list[int], flow: list[float]) -> bool:
    """Tell whether the loss is blind to its input by construction, as the sum of a layer norm is.

    What is left of the gradient is then rounding: behind a norm, or where two ways meet.
    """
    last, may_cancel = flow[chain[0]], False
    for index in chain:
        is_norm = recording.nodes[index].op in _NORMALISERS
        may_cancel |= is_norm or len(recording.readers[index]) > 1
        if flow[index]:
            if may_cancel and flow[index] * _LARGE < last:
                return True
            last, may_cancel = flow[index], is_norm  # its own weights' gradient hides the drop
    return False


def _vanished(
    recording: Recording,
    chain: list[tuple[int, float]],
    victims: list[int],
    layers: dict[int, list[int]],
) -> Diagnosis:
    nodes = recording.nodes
    at = _start([1 / size for _, size in chain])
    # Behind a small weight that gets a gradient of its own, they grow as it does.
    firsts = ((index, nodes[layers[index][0]]) for index, _ in chain if index in layers)
    gates = [i for i, node in firsts if 0 < node.metrics.get(WEIGHT_RMS.name, 1) < _SMALL_WEIGHT]
    index = gates[0] if gates else chain[at][0]
    (_, first), (_, last) = chain[0], chain[-1]
    place = culprit(recording, index)
    message = (
        f"the gradient vanishes on its way back to {shortened(name_owners(recording, victims))},"
        f" from an RMS of {first:.2g} to {last:.2g}, starting with {place.text}."
        " Check the initialisation, or add residual connections or normalisation"
    )
    level = WARNING if last <= _VANISHED * first and not gates else INFO
    return diagnosis(
        recording, "scale", place, message, causes=[index], victims=victims, level=level
    )
