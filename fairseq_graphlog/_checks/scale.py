"""`scale`: activations or the update explode, or gradients vanish, as in no healthy model.

A tensor's *size* is its RMS here. A *layer* is an op that applies weights to the data.
"""

from __future__ import annotations

import math
import statistics
from typing import Iterable, Iterator, Mapping, NamedTuple, Sequence

from .._data.families import SCALINGS, SELECTIONS, SHIFT_INVARIANT, SUMS, names
from .._data.findings import INFO, SCALE, WARNING
from .._data.graph import Kind
from .._data.metrics import GRADIENT_RMS, OUTPUT_RMS, WEIGHT_RMS
from .._data.recording import Condition, RecordedNode, Recording
from .._data.updates import OptimizerStep
from .._data.usage import nodes_of_kind, passes_gradient
from .dataflow import (
    computed_from_inputs,
    elements_of,
    is_weight,
    leading_to_outputs,
    rank_of,
    shape_of,
    sources_of,
    value_origins,
)
from .problems import (
    Problem,
    StepProblem,
    check,
    culprit,
    merge_step_problems,
    name_owners,
    shortened,
)

# Sizes of activations. Layers of pretrained t5-small output 522, with weights of up to 23.
_LARGE, _EXPLODED_INFO, _EXPLODED_WARNING = 1e3, 1e4, 1e5
# The size of a layer's gradient, as a share of a later layer's. t5-small comes down to 2e-5.
_VANISHED_INFO, _VANISHED_WARNING = 1e-6, 1e-7
_USUAL_GRADIENT = (
    1.0  # next to a later one that is larger still, a healthy one would seem to vanish
)
_SMALL_WEIGHT = 1e-3  # as a layer scale starts out
# The size of a weight's change over its own. Healthy runs have 0.01, and a fresh weight gives 1.4.
_LARGE_UPDATE = 0.7
_RUINOUS_UPDATE = 50  # no bad batch excuses this. A loss that is never unscaled gives 190
_MIN_MATRICES = 2  # a linear model may well be solved in one step
# Adam explains an update up to this many times its rate, and plain SGD that times its gradient,
# since the sizes are estimates. SGD is no excuse at this rate or more, which is itself the fault.
_MARGIN, _LARGE_RATE = 2, 1.0
# Factors between two sizes. The first two only choose the op to blame: the first sign of growth,
# and one op's sudden jump. After the third, as behind a layer norm's sum, only rounding is left.
_GROWTH, _JUMP, _CANCELLATION = 10, 100, 1e4
_LATE = 3  # updates, after which the advice is no longer about the initialisation

# Any other op that turns small values into large ones is taken to apply a mask.
_AMPLIFIERS = SCALINGS | names(
    "matmul mm bmm einsum linear conv1d conv2d conv3d pow square exp expm1 cosh sinh reciprocal "
    "sqrt prod cumprod sum cumsum"
)
_LOOKUPS = SELECTIONS | names("embedding embedding_bag")
_NORMALISERS = SHIFT_INVARIANT | names("normalize rms_norm cosine_similarity")


class _Activation(NamedTuple):
    """A result that depends on weights."""

    size: float  # if it holds a mask such as -1e9, the size from before the mask
    largest_operand: int | None
    weights: list[int]  # those that its own op applies


@check("scale", subject=SCALE)
def scale(recording: Recording) -> Iterator[Problem]:
    rms = OUTPUT_RMS.name
    sizes = (node.metrics[rms] for node in recording.nodes if rms in node.metrics)
    may_explode = rms in recording.metrics and any(_LARGE <= size < math.inf for size in sizes)
    # Values that explode explain a large update.
    yield from (may_explode and list(_exploding_values(recording))) or _large_update(recording)
    if recording.is_whole_step and _has_small_gradient(recording):
        yield from _vanishing_gradients(recording)


def _activations(recording: Recording) -> dict[int, _Activation]:
    """Return the results that depend on weights and lead to the loss, in the order they ran."""
    nodes, origins = recording.nodes, value_origins(recording.nodes)
    found: dict[int, _Activation] = {}
    masked: set[int] = set()
    for index in sorted(leading_to_outputs(recording)):
        node = nodes[index]
        weights = [origins[i] for i in sources_of(node) if is_weight(nodes[origins[i]])]
        operands = [source for source in sources_of(node) if source in found]
        if is_weight(nodes[origins[index]]) or not (weights or operands):
            continue
        largest = max(operands, key=lambda each: found[each].size, default=None)
        before = 0.0 if largest is None else found[largest].size
        size = node.metrics.get(OUTPUT_RMS.name, before)  # views and small tensors have none
        can_amplify = node.op in _AMPLIFIERS or (bool(weights) and node.op not in SUMS)
        adds_mask = not can_amplify and size > max(_LARGE, _GROWTH * before)
        is_small_again = size <= _LARGE and OUTPUT_RMS.name in node.metrics
        keeps_mask = not is_small_again and not masked.isdisjoint(operands)
        if adds_mask or keeps_mask or node.is_dominated or not math.isfinite(size):
            masked.add(index)
        found[index] = _Activation(before if index in masked else size, largest, weights)
    return found


def _exploding_values(recording: Recording) -> Iterator[Problem]:
    """Judge only what layers read and return. Squares and scores may be large in between."""
    nodes, activations = recording.nodes, _activations(recording)
    peaks = []  # whether it deserves a warning, the size, and the node
    for index, (size, largest, weights) in activations.items():
        operand = index if largest is None else largest
        leaves_model = nodes[index].module is None and nodes[operand].module is not None
        if weights:
            is_large = size >= _LARGE and any(_is_large_matrix(nodes[each]) for each in weights)
            peak = operand if activations[operand].size >= size else index
            size = activations[peak].size
            peaks.append((is_large or size >= _EXPLODED_WARNING, size, peak))
        elif leaves_model and OUTPUT_RMS.name in nodes[operand].metrics:
            # The model's own result may be in any unit, or be a summed loss, so it is only info.
            peaks.append((False, activations[operand].size, operand))
    is_warning, size, peak = max(peaks, key=lambda p: (p[0], p[1], -p[2]), default=(False, 0, 0))
    if is_warning or size >= _EXPLODED_INFO:
        level = WARNING if is_warning else INFO
        yield _describe_explosion(recording, activations, peak, level=level)


def _describe_explosion(
    recording: Recording, activations: dict[int, _Activation], peak: int, *, level: str
) -> Problem:
    """Follow the largest operands back from the peak, and blame the op where the growth starts."""
    nodes, path = recording.nodes, [peak]
    while (largest := activations[path[-1]].largest_operand) is not None:
        path.append(largest)
    path = [index for index in reversed(path) if activations[index].size]
    sizes = [1.0, *(activations[index].size for index in path)]  # the inputs are not measured
    at = _start_of_growth(sizes)
    cause = path[at - 1]
    place = culprit(recording, cause)
    message = f"values explode to an RMS of {sizes[-1]:.2g}, starting with {place.text}, which "
    message += f"takes them from {sizes[at - 1]:.2g} to" if at > 1 else "outputs an RMS of"
    message += f" {sizes[at]:.2g}"
    weight_sizes = (nodes[i].metrics.get(WEIGHT_RMS.name, 0) for i in activations[cause].weights)
    if weight_size := max(weight_sizes, default=0):
        message += f" with weights of RMS {weight_size:.2g}"
    message += f". Check {_first_suspect(recording)}, and "
    message += "add a normalisation layer there" if at > 1 else "normalise the input"
    return Problem(place, message, [cause], level=level)


def _first_suspect(recording: Recording) -> str:
    is_late = (recording.observations.updates.earlier or 0) >= _LATE
    return "the learning rate" if is_late else "the initialisation"


def _is_matrix(node: RecordedNode) -> bool:
    return sum(size > 1 for size in shape_of(node)) > 1


def _is_large_matrix(node: RecordedNode) -> bool:
    return _is_matrix(node) and node.metrics.get(WEIGHT_RMS.name, 0) >= _LARGE


def _start_of_growth(sizes: Sequence[float]) -> int:
    """Return the position at which a series begins to grow: at its largest jump, if it has one."""
    factors = [after / before for before, after in zip(sizes, sizes[1:])]
    if max(factors) >= _JUMP and max(factors) ** 2 >= sizes[-1] / sizes[0]:
        return factors.index(max(factors)) + 1
    return next((at for at, size in enumerate(sizes) if size > _GROWTH * sizes[0]), len(factors))


def _large_update(recording: Recording) -> Iterable[Problem]:
    """Find the first update that is as large as the weights, or that makes them NaN."""
    updates = recording.observations.updates
    for ratios in updates.ratios if updates.steps else ():
        ruined = [index for index, ratio in ratios.items() if not math.isfinite(ratio)]
        problem = _not_finite(recording, ruined) if ruined else _too_large(recording, ratios)
        if problem is not None:
            return merge_step_problems(recording, [problem])
    return []


def _too_large(recording: Recording, ratios: Mapping[int, float]) -> StepProblem | None:
    parameters = nodes_of_kind(recording, Kind.PARAMETER)
    elements = {index: elements_of(recording.nodes[index]) for index in parameters}
    large = [index for index, ratio in ratios.items() if ratio >= _LARGE_UPDATE]
    is_most = 2 * sum(elements[index] for index in large) > sum(elements.values())
    if not is_most or sum(rank_of(recording.nodes[index]) > 1 for index in large) < _MIN_MATRICES:
        return None
    steps = recording.observations.updates.steps
    step = next((each for each in steps if large[0] in each.weights), steps[-1])
    if step.searches or all(_is_growing(recording, i, ratios[i], step) for i in large):
        return None
    advice = "Lower the learning rate, and check that nothing overwrites the weights"
    if step.has_master_weights:
        advice = "If a checkpoint was loaded, refresh the optimizer's master weights from it"
    level = WARNING
    size = statistics.median(ratios[index] for index in large)
    if _follows_gradient(step):
        advice = "The gradient was that large: clip it, and undo any scaling of the loss"
        was_large = step.previous is not None and (step.previous.ratio or 0) >= _LARGE_UPDATE
        is_alone = len(recording.observations.updates.ratios) == 1 and not was_large
        level = INFO if is_alone and size < _RUINOUS_UPDATE else WARNING
    message = f"{{step}} changed the weights of {{weights}} by {size:.2g} times their own size"
    return StepProblem(step, f"{message} in one update. {advice}", large, level=level)


def _is_growing(recording: Recording, weight: int, ratio: float, step: OptimizerStep) -> bool:
    """Tell whether a weight that starts small took a step that would suit one of the usual size."""
    node = recording.nodes[weight]
    is_table = all(recording.nodes[each].op in _LOOKUPS for each in recording.readers[weight])
    fan_in = 1 if is_table else math.prod(shape_of(node)[1:])
    usual = (3 * fan_in) ** -0.5  # as torch initialises a linear layer
    change = ratio * node.metrics.get(WEIGHT_RMS.name, 0)
    is_known = WEIGHT_RMS.name in node.metrics or not _is_matrix(node)
    return is_known and change < min(_LARGE_UPDATE * usual, _MARGIN * (step.rate or 0))


def _follows_gradient(step: OptimizerStep) -> bool:
    """Tell whether plain SGD at an ordinary rate gives this change."""
    if step.rate is None or step.rate >= _LARGE_RATE or step.has_master_weights:
        return False
    return (step.ratio or 0) <= _MARGIN * step.rate * step.gradient_ratio


def _not_finite(recording: Recording, ruined: list[int]) -> StepProblem | None:
    """Blame the optimizer if all gradients were finite. Otherwise `NaN` has the cause."""
    steps = recording.observations.updates.steps
    step = next((each for each in steps if ruined[0] in each.weights), None)
    if step is None or step.overflowed or not step.gradient_ratio:
        return None
    if any((recording.nodes[i].gradient or 0) > Condition.FINITE for i in step.weights):
        return None
    message = (
        "{step} turned weights of {weights} into NaN or infinity, from finite gradients. "
        "Check the learning rate, and keep the weights and the optimizer's state in float32"
    )
    return StepProblem(step, message, ruined)


def _has_small_gradient(recording: Recording) -> bool:
    """Tell whether any matrix's gradient is small enough to be worth walking the graph."""
    parameters = (recording.nodes[i] for i in nodes_of_kind(recording, Kind.PARAMETER))
    trained = [node for node in parameters if node.gradient is not None]
    sizes = [node.metrics.get(GRADIENT_RMS.name, 0.0) for node in trained]
    largest = max([0.0, *sizes, *[op.rms for op in recording.backward_ops]])
    limit = _VANISHED_INFO * min(largest, _USUAL_GRADIENT)
    return any(_is_matrix(node) for node, rms in zip(trained, sizes) if not limit < rms < math.inf)


def _layers(recording: Recording) -> dict[int, list[int]]:
    """Map each layer to those of its weights that got a gradient."""
    data, layers = computed_from_inputs(recording), {}
    weight_behind: dict[int, int] = {}  # for what is computed from weights alone, the first of them
    for index, node in enumerate(recording.nodes):
        weights = [weight_behind[source] for source, _ in node.inputs if source in weight_behind]
        if node.kind is Kind.PARAMETER and node.gradient is not None:
            weight_behind[index] = index
        elif weights and passes_gradient(node):
            if index in data:
                layers[index] = weights
            else:
                weight_behind[index] = weights[0]
    return layers


def _gradient_sizes(recording: Recording, layers: dict[int, list[int]]) -> list[float]:
    """Return, for each op, the size of the largest gradient that its backward pass produced."""
    nodes, measured = recording.nodes, [(op.node, op.rms) for op in recording.backward_ops]
    for index, weights in layers.items():
        measured += [(index, nodes[each].metrics.get(GRADIENT_RMS.name, 0.0)) for each in weights]
    sizes = [0.0] * len(nodes)
    for index, size in measured:
        if sizes[index] < size < math.inf:
            sizes[index] = size
    return sizes


def _vanishing_gradients(recording: Recording) -> Iterator[Problem]:
    """Find layers whose gradient, like that of all layers before them, is far below a later one's.

    A side branch with a small gradient is common, so one with healthy layers before it is fine.
    """
    nodes, layers = recording.nodes, _layers(recording)
    sizes = _gradient_sizes(recording, layers)
    # The largest gradient of a layer at or before each node, and at or after it.
    before = [sizes[i] if i in layers else 0.0 for i in range(len(nodes))]
    after = before.copy()
    passing = (index for index, node in enumerate(nodes) if passes_gradient(node))
    edges = [(source, reader) for reader in passing for source, _ in nodes[reader].inputs]
    for source, reader in edges:
        before[reader] = max(before[reader], before[source])
    for source, reader in reversed(edges):
        after[source] = max(after[source], after[reader])
    shares = {
        index: before[index] / after[index]
        for index, weights in layers.items()
        if sizes[index] and before[index] <= _VANISHED_INFO * min(after[index], _USUAL_GRADIENT)
        if any(_is_matrix(nodes[each]) for each in weights)  # a bias may cancel by construction
    }
    if not shares:
        return
    path = [min(shares, key=shares.__getitem__)]  # from the worst layer to the healthy later one
    while not (path[-1] in layers and sizes[path[-1]] == after[path[-1]]):
        readers = (i for i in recording.readers[path[-1]] if passes_gradient(nodes[i]))
        path.append(max(readers, key=lambda i: (after[i], sizes[i])))
    path.reverse()
    if not _cancels(recording, path, sizes):
        affected = sorted({weight for index in shares for weight in layers[index]})
        measured = {index: sizes[index] for index in path if sizes[index]}
        yield _describe_vanishing(recording, layers, measured, affected=affected)


def _describe_vanishing(
    recording: Recording,
    layers: dict[int, list[int]],
    path: dict[int, float],
    *,
    affected: list[int],
) -> Problem:
    """Blame the op where the gradient starts to shrink. `path` has its size at each op."""
    sizes = list(path.values())
    first, last, start = sizes[0], sizes[-1], _start_of_growth([1 / size for size in sizes])
    # Behind a small weight that is learning, such as a layer scale, gradients will grow with it.
    weights = ((index, recording.nodes[layers[index][0]]) for index in path if index in layers)
    gates = [i for i, node in weights if 0 < node.metrics.get(WEIGHT_RMS.name, 1) < _SMALL_WEIGHT]
    cause = gates[0] if gates else list(path)[start]
    place = culprit(recording, cause, in_backward=True)
    message = (
        f"the gradient vanishes on its way back to {shortened(name_owners(recording, affected))},"
        f" from an RMS of {first:.2g} to {last:.2g}, starting with {place.text}."
        f" Check {_first_suspect(recording)}, or add residual connections or normalisation"
    )
    level = WARNING if last <= _VANISHED_WARNING * first and not gates else INFO
    return Problem(place, message, [cause], level=level, affected=affected)


def _cancels(recording: Recording, path: list[int], sizes: list[float]) -> bool:
    """Tell whether the gradient along a path is zero but for rounding, as for a layer norm's sum.

    It then drops at once, behind a normalisation or where the gradients of two readers are added.
    """
    last, may_cancel = sizes[path[0]], False
    for index in path:
        is_norm = recording.nodes[index].op in _NORMALISERS
        may_cancel |= is_norm or len(recording.readers[index]) > 1
        if sizes[index]:
            if may_cancel and sizes[index] * _CANCELLATION < last:
                return True
            last, may_cancel = sizes[index], is_norm  # its own weights' gradient hides the drop
    return False
