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
_LARGE, _HUGE, _HUGE_WEIGHT = 1e4, 1e5, 1e3
# A weight's gradient, as a share of those of the layers after it.
_FAINT, _VANISHED = 1e-6, 1e-7
_SMALL_WEIGHT = 1e-3  # as a layer scale starts out
_JUMP, _DRIFT = 100, 10  # factors: of one op that is to blame, and of the first sign of many

# Any other op that gives huge values from small ones is taken to apply a mask.
_AMPLIFIERS = ops.SCALINGS | ops.names(
    "matmul mm bmm einsum linear conv1d conv2d conv3d pow square exp expm1 cosh sinh reciprocal "
    "sqrt prod cumprod sum cumsum"
)


def check(recording: Recording) -> Iterator[Diagnosis]:
    if OUTPUT_RMS.name in recording.metrics:
        yield from _explosion(recording)
    if recording.is_whole_step:
        yield from _vanishing(recording)


def _explosion(recording: Recording) -> Iterator[Diagnosis]:
    nodes = recording.nodes
    if not any(_HUGE_WEIGHT <= node.metrics.get(OUTPUT_RMS.name, 0) < math.inf for node in nodes):
        return
    useful, roots = ops.useful(recording), ops.unmoved(nodes)
    sizes: dict[int, float] = {}  # of what the weights have had a part in, but no mask
    parents: dict[int, int] = {}  # the largest operand of each
    masked: set[int] = set()
    worst, worst_level = None, INFO
    for index in sorted(useful):
        node = nodes[index]
        sources = [source for source, _ in node.inputs]
        weights = _weights(nodes, roots, node)
        parent = max((i for i in sources if i in sizes), key=sizes.__getitem__, default=None)
        before = 0.0 if parent is None else sizes[parent]
        size = node.metrics.get(OUTPUT_RMS.name, before if node.op in ops.MOVES else 0.0)
        if roots[index] in weights or not (weights or parent is not None) or not size < math.inf:
            continue
        is_explained = (bool(weights) and node.op not in ops.SUMS) or node.op in _AMPLIFIERS
        if (size > _HUGE_WEIGHT and not is_explained and size > _DRIFT * before) or (
            not masked.isdisjoint(sources) and not 0 < size <= _HUGE_WEIGHT
        ):
            masked.add(index)
        if index in masked:
            sizes[index] = before
            continue
        sizes[index] = size
        if parent is not None:
            parents[index] = parent
        # Squares and scores may be large for a moment. What a layer reads or gives may not.
        leaves = node.module is None and parent is not None and nodes[parent].module is not None
        if not (weights or leaves or node.kind is Kind.OUTPUT):
            continue
        peak = index if weights and size >= before else parent
        if peak is None or peak in masked:
            continue
        is_huge = sizes[peak] >= _HUGE or (
            size >= _HUGE_WEIGHT and _has_huge_matrix(weights, nodes)
        )
        level = WARNING if is_huge else INFO
        if (is_huge or sizes[peak] >= _LARGE) and (
            worst is None or (is_huge, sizes[peak]) > (worst_level == WARNING, sizes[worst])
        ):
            worst, worst_level = peak, level
    if worst is not None:
        chain = [worst]
        while chain[-1] in parents:
            chain.append(parents[chain[-1]])
        yield _exploded(recording, [(i, sizes[i]) for i in chain[::-1] if sizes[i]], worst_level)


def _weights(nodes: Sequence[RecordedNode], roots: Sequence[int], node: RecordedNode) -> list[int]:
    return [roots[source] for source, _ in node.inputs if ops.is_weight(nodes[roots[source]])]


def _is_matrix(node: RecordedNode) -> bool:
    return sum(size > 1 for size in node.shapes[0] or ()) > 1


def _has_huge_matrix(weights: Sequence[int], nodes: Sequence[RecordedNode]) -> bool:
    sizes = (nodes[i].metrics.get(WEIGHT_RMS.name, 0) for i in weights if _is_matrix(nodes[i]))
    return any(size >= _HUGE_WEIGHT for size in sizes)


def _start(sizes: Sequence[float]) -> int:
    """Return the position at which a series begins to grow: at its largest jump, if it has one."""
    steps = [after / before for before, after in zip(sizes, sizes[1:])]
    if max(steps) >= _JUMP and max(steps) ** 2 >= sizes[-1] / sizes[0]:
        return steps.index(max(steps)) + 1
    return next((at for at, size in enumerate(sizes) if size > _DRIFT * sizes[0]), len(steps))


def _exploded(recording: Recording, chain: list[tuple[int, float]], level: str) -> Diagnosis:
    nodes = recording.nodes
    sizes = [1.0, *(size for _, size in chain)]  # the inputs are not measured
    at = _start(sizes)
    index = chain[at - 1][0]
    place = culprit(recording, index, in_backward=False)
    message = f"values explode to an RMS of {sizes[-1]:.2g}, starting with {place.text}, which "
    message += f"takes them from {sizes[at - 1]:.2g} to" if at > 1 else "gives"
    message += f" {sizes[at]:.2g}"
    weights = _weights(nodes, ops.unmoved(nodes), nodes[index])
    if weight_rms := max((nodes[i].metrics.get(WEIGHT_RMS.name, 0) for i in weights), default=0):
        message += f" with weights of RMS {weight_rms:.2g}"
    message += f". Check the initialisation, and normalise {'there' if at > 1 else 'the input'}"
    return diagnosis(recording, "scale", place, message, causes=[index], level=level)


def _vanishing(recording: Recording) -> Iterator[Diagnosis]:
    """Blame only the trunk: a faint branch, with healthy gradients before it, is common."""
    nodes = recording.nodes
    flow = [0.0] * len(nodes)  # the largest gradient that each op gave
    for op in recording.backward_ops:
        flow[op.node] = max(flow[op.node], op.rms if op.rms < math.inf else 0.0)
    layers: dict[int, list[int]] = {}  # each op that reads trained weights, and those
    for index, node in enumerate(nodes):
        if node.kind is Kind.PARAMETER and node.gradient is not None:
            rms = node.metrics.get(GRADIENT_RMS.name, 0.0)
            for reader in recording.consumers[index]:
                layers.setdefault(reader, []).append(index)
                flow[reader] = max(flow[reader], rms if rms < math.inf else 0.0)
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
            readers = (i for i in recording.consumers[chain[-1]] if passes_gradient(nodes[i]))
            chain.append(max(readers, key=lambda i: (after[i], flow[i])))
        victims = sorted({weight for index in shares for weight in layers[index]})
        yield _vanished(recording, [(i, flow[i]) for i in chain[::-1] if flow[i]], victims, layers)


def _vanished(
    recording: Recording,
    chain: list[tuple[int, float]],
    victims: list[int],
    layers: dict[int, list[int]],
) -> Diagnosis:
    nodes = recording.nodes
    at = _start([1 / size for _, size in chain])
    # Behind a small weight that gets a gradient of its own, they grow as it does.
    gates = [nodes[i] for index, _ in chain[at - 1 : at + 1] for i in layers.get(index, ())]
    may_grow = any(0 < gate.metrics.get(WEIGHT_RMS.name, 1) < _SMALL_WEIGHT for gate in gates[:1])
    index = chain[at - may_grow][0]
    (_, first), (_, last) = chain[0], chain[-1]
    place = culprit(recording, index)
    message = (
        f"the gradient vanishes on its way back to {shortened(name_owners(recording, victims))},"
        f" from an RMS of {first:.2g} to {last:.2g}, starting with {place.text}."
        " Check the initialisation, or add residual connections or normalisation"
    )
    level = WARNING if last <= _VANISHED * first and not may_grow else INFO
    return diagnosis(
        recording, "scale", place, message, causes=[index], victims=victims, level=level
    )
