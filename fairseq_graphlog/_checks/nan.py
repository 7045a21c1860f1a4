"""`NaN`: the op that made the first NaN, or else infinity, that reached the loss or a gradient.

Conditions are ordered, so a search for infinities also follows NaNs. A value is *bad* if it has the
condition that is searched for, or a worse one. If values had grown huge before, the run *diverged*,
and no single op is at fault.
"""

from __future__ import annotations

import math
from typing import Iterable, NamedTuple

from .._data.families import CONCATS, DOMAINS, SUMS, names
from .._data.findings import SCALE
from .._data.graph import Kind
from .._data.metrics import OUTPUT_MAX, OUTPUT_RMS, WEIGHT_RMS
from .._data.recording import Condition, Recording, Role
from .._data.usage import nodes_of_kind, passes_gradient
from .._data.walk import downstream_of, parameters_of, upstream_of
from .dataflow import rank_of, sources_of
from .problems import Culprit, Problem, StepProblem, check, culprit, merge_step_problems
from .targets import find_uncounted

# Values of this RMS show that a run diverged. Each is far above any that healthy models show.
_HUGE_OUTPUT = 1e4  # layers of t5-small output 522
_HUGE_GRADIENT = 1e8  # a small, new Gemma 2 has 280
_HUGE_WEIGHTS = 3.0  # for most matrices at once; 2 of the 99 in t5-small are larger

_ROUNDING = 0.01  # how far it may put a value outside a domain: one step of bfloat16 at 1

_WORDS = {Condition.NAN: "a NaN", Condition.INFINITE: "an infinity"}
_SLOW_DOWN = "Try a lower learning rate, a warm-up or gradient clipping"
_CLAMP = "Keep the inputs in range with a clamp or an epsilon, or use a higher precision"
# They write a constant, such as a mask's -inf.
_FILLS = names("masked_fill fill index_fill fill_diagonal full full_like new_full")
# Their backward pass hands on the gradient that it gets, or parts of it, which are not measured.
_FORWARDING = SUMS | CONCATS


class _Origin(NamedTuple):
    """Where the first bad value arose."""

    node: int
    place: Culprit
    message: str
    condition: Condition
    may_be_overflow: bool = True  # of the kind that a loss scaler absorbs
    in_backward: bool = False


class _Growth(NamedTuple):
    """The node at which values first become huge, and a description for the message."""

    node: int
    text: str


@check("NaN", subject=SCALE)
def nan(recording: Recording) -> Iterable[Problem]:
    origin = _find_origin(recording)
    if origin is None:
        # Gradients can all be finite while their norm is not.
        if not (recording.overflow_is_fatal and (growth := _find_divergence(recording))):
            return _from_unrecorded_gradient(recording)
        place = culprit(recording, growth.node, in_backward=True)
        message = f"the run diverged: {growth.text}. {_SLOW_DOWN}"
        return [Problem(place, message, [growth.node])]
    is_bad_target = any(x.makes_nan and origin.node in x.effects for x in find_uncounted(recording))
    if is_bad_target and not recording.overflow_is_fatal:  # a run that dies is told of its NaN
        return []
    growth = _find_divergence(recording, None if origin.in_backward else origin.node)
    if recording.overflow_is_absorbed and (origin.may_be_overflow or growth):
        return []
    message = origin.message
    if growth and recording.nodes[origin.node].kind is Kind.OP:
        message = (
            f"the run diverged: {growth.text}, until {origin.place.text} makes "
            f"{_WORDS[origin.condition]} in the {'backward' if origin.in_backward else 'forward'} "
            f"pass. {_SLOW_DOWN}"
        )
    affected = _with_bad_gradient(recording, Condition.INFINITE)
    return [Problem(origin.place, message, [origin.node], affected=affected)]


def _from_unrecorded_gradient(recording: Recording) -> Iterable[Problem]:
    """Find the steps that ruined weights with a gradient from a pass that was not recorded."""
    updates, problems = recording.observations.updates, []
    ruined = {i for ratios in updates.ratios for i, x in ratios.items() if not math.isfinite(x)}
    message = (
        "{step} applied a gradient that is not finite to {weights}, which now holds NaN or"
        " infinity. It came from a micro-batch that was not recorded, from another rank, or from"
        " work on the gradients"
    )
    for step in updates.steps if updates.were_all_finite else ():
        if step.overflowed:
            problems.append(StepProblem(step, message, sorted(ruined.intersection(step.weights))))
    return merge_step_problems(recording, problems)


def _find_origin(recording: Recording) -> _Origin | None:
    """Trace back what reached the loss or a gradient. A NaN that was masked away is harmless."""
    nodes = recording.nodes
    if recording.failure is not None:  # the model may have raised because it met a NaN
        index = _first_bad_value(recording, range(len(nodes)), Condition.NAN)
        if index is None or nodes[index].role is Role.UNINITIALISED:
            return None
        return _forward_origin(recording, index, Condition.NAN)
    results = [i for each in nodes_of_kind(recording, Kind.OUTPUT) for i in sources_of(nodes[each])]
    # Logits and scores may hold -inf by design, so only a loss must be finite.
    for condition in (Condition.NAN, Condition.INFINITE) if recording.losses else (Condition.NAN,):
        if (index := _first_bad_value(recording, results, condition)) is not None:
            return _forward_origin(recording, index, condition)
        if recording.losses and (affected := _with_bad_gradient(recording, condition)):
            return _backward_origin(recording, affected, condition)
    return None


def _with_bad_gradient(recording: Recording, condition: Condition) -> list[int]:
    parameters = nodes_of_kind(recording, Kind.PARAMETER)
    return [index for index in parameters if (recording.nodes[index].gradient or 0) >= condition]


def _first_bad_value(recording: Recording, ends: Iterable[int], condition: Condition) -> int | None:
    """Follow bad values upstream from `ends`, to a node whose own inputs were not bad."""
    nodes = recording.nodes

    def is_bad(index: int) -> bool:
        return (nodes[index].values or 0) >= condition

    # Fresh memory may hold anything and a mask holds -inf, so blame those last.
    def order(index: int) -> tuple[bool, int]:
        return nodes[index].role is Role.UNINITIALISED or nodes[index].op in _FILLS, index

    bad = upstream_of(nodes, filter(is_bad, ends), is_bad)
    return min((i for i in bad if bad.isdisjoint(sources_of(nodes[i]))), key=order, default=None)


def _forward_origin(recording: Recording, index: int, condition: Condition) -> _Origin:
    """Describe how the node `index` came to hold a bad value."""
    node, what, place = recording.nodes[index], _WORDS[condition], culprit(recording, index)
    infinity = _first_bad_value(recording, sources_of(node), Condition.INFINITE)
    may_be_overflow = False
    if node.kind is not Kind.OP:
        place = culprit(recording, next(iter(recording.readers[index]), index))
        name = node.parameter or "/".join(node.path) or node.name
        message = f"the {node.op} {name} already held {what} when {place.text} read it"
        message += ". Check where it was loaded or last updated"
    elif node.role is Role.UNINITIALISED:
        message = f"{place.text} left {what} in memory that was never written. Initialise all of it"
    elif condition is Condition.NAN and infinity is not None:
        may_be_overflow = recording.nodes[infinity].op not in _FILLS
        advice = (
            _CLAMP
            if may_be_overflow
            else "Look for a fully masked row, or mask with a finite value"
        )
        message = (
            f"{place.text} made a NaN in the forward pass, from the infinity of"
            f" {culprit(recording, infinity).text}{_input_size(recording, infinity)}. {advice}"
        )
    else:
        # An op with weights, such as attention, can overflow inside and return only the NaN.
        is_half_layer = "float16" in node.dtypes and bool(parameters_of(recording.nodes, index))
        may_be_overflow = condition is Condition.INFINITE or is_half_layer
        message = f"{place.text} made {what} from clean inputs in the forward pass"
        message += f"{_input_size(recording, index)}. {_advice(recording, index, condition)}"
    return _Origin(index, place, message, condition=condition, may_be_overflow=may_be_overflow)


def _input_size(recording: Recording, index: int) -> str:
    """Say, in brackets, the range or else the magnitude of an op's inputs, if that was measured."""
    node, bounds = recording.nodes[index], recording.observations.input_ranges.get(index)
    limit = "; float16 ends at 65504" if "float16" in node.dtypes else ""
    if bounds and all(map(math.isfinite, bounds)):
        edges = DOMAINS[node.op]  # more digits, where four would round a value onto the edge
        low, high = (f"{x:.{9 if float(f'{x:.4g}') in edges else 4}g}" for x in bounds)
        return f" (its input is between {low} and {high}{limit})"
    sizes = (recording.nodes[i].metrics.get(OUTPUT_MAX.name, math.nan) for i in sources_of(node))
    size = max(filter(math.isfinite, sizes), default=None)
    return "" if size is None else f" (its inputs reach a magnitude of {size:.3g}{limit})"


def _advice(recording: Recording, index: int, condition: Condition) -> str:
    """Say what to do about an op that made a bad value from finite inputs."""
    node = recording.nodes[index]
    if condition is not Condition.NAN or node.op not in DOMAINS:
        return _CLAMP
    start, end = DOMAINS[node.op]
    rule = f"of at least {start}" if end == math.inf else f"from {start} to {end}"
    advice = "Find what puts it outside, or clamp it if only rounding does"
    if bounds := recording.observations.input_ranges.get(index):
        is_rounding = max(start - bounds[0], bounds[1] - end) < _ROUNDING
        advice = "Clamp it" if is_rounding else "Find what puts it so far outside"
    return f"It needs an input {rule}. {advice}"


def _backward_origin(recording: Recording, affected: list[int], condition: Condition) -> _Origin:
    """Find and describe the op whose backward pass gave these parameters a bad gradient."""
    nodes = recording.nodes
    index = _first_bad_gradient(recording, affected, condition)
    if index is None:
        index = next((op.node for op in recording.backward_ops if op.produced >= condition), None)
    if index is None:  # it arose inside a checkpoint, whose backward ops are not seen
        bad = (i for i, node in enumerate(nodes) if (node.gradient or 0) >= condition)
        readers = (reader for each in bad for reader in recording.readers[each])
        index = max(readers, default=recording.losses[0][0])
    place = culprit(recording, index, in_backward=True)
    if condition is Condition.NAN:
        # A NaN that is masked on its way to the loss still comes back in the gradient.
        masked = _first_bad_value(recording, [index, *sources_of(nodes[index])], condition)
        if masked is not None:
            return _forward_origin(recording, masked, condition)
        if (steep := _first_bad_gradient(recording, [index], Condition.INFINITE)) is not None:
            return _infinite_gradient_origin(recording, steep, place)
    message = f"{place.text} made {_WORDS[condition]} from clean gradients in the backward pass"
    message += f"{_input_size(recording, index)}. {_CLAMP}"
    return _Origin(index, place, message, condition=condition, in_backward=True)


def _infinite_gradient_origin(recording: Recording, steep: int, nan_place: Culprit) -> _Origin:
    """Blame the op that made the loss infinite, or else `steep`, whose derivative was infinite."""
    index = _first_bad_value(recording, (loss for loss, _ in recording.losses), Condition.INFINITE)
    what = "made an infinity in the forward pass"
    if index is None or recording.nodes[index].kind is not Kind.OP:
        index, what = steep, "has an infinite derivative"
    place = culprit(recording, index, in_backward=index == steep)
    message = (
        f"{place.text} {what}{_input_size(recording, index)}, which becomes a NaN"
        f" in the backward pass of {nan_place.text}. {_CLAMP}"
    )
    return _Origin(index, place, message, condition=Condition.INFINITE, in_backward=True)


def _first_bad_gradient(recording: Recording, ends: list[int], condition: Condition) -> int | None:
    """Follow bad gradients from `ends` towards the loss, to the first op that produced one."""
    bad_ops = [op.node for op in recording.backward_ops if op.produced >= condition]
    clean_ops = {op.node for op in recording.backward_ops}.difference(bad_ops)

    def may_pass(index: int) -> bool:
        node = recording.nodes[index]
        return passes_gradient(node) and (index not in clean_ops or node.op in _FORWARDING)

    readers = (reader for end in ends for reader in recording.readers[end])
    reached = downstream_of(recording.readers, filter(may_pass, readers), may_pass)
    return next((index for index in bad_ops if index in reached), None)


def _find_divergence(recording: Recording, before: int | None = None) -> _Growth | None:
    """Say where values became huge: before the op `before` ran, or else in the whole step."""
    gradients = _huge_gradients(recording) if before is None else None
    parts = _huge_weights(recording), _huge_outputs(recording, before), gradients
    found = [each for each in parts if each]
    return _Growth(found[-1].node, ", and ".join(each.text for each in found)) if found else None


def _huge_weights(recording: Recording) -> _Growth | None:
    matrices = [
        (node.metrics[WEIGHT_RMS.name], readers[0], node.parameter)
        for node, readers in zip(recording.nodes, recording.readers)
        if node.kind is Kind.PARAMETER and readers and rank_of(node) > 1
        if math.isfinite(node.metrics.get(WEIGHT_RMS.name, math.nan))
    ]
    if 2 * sum(size > _HUGE_WEIGHTS for size, _, _ in matrices) <= len(matrices):
        return None
    size, reader, name = max(matrices)
    return _Growth(reader, f"the weights have grown to an RMS of up to {size:.3g} ({name})")


def _huge_outputs(recording: Recording, before: int | None) -> _Growth | None:
    sizes = [
        (size, index)
        for index, node in enumerate(recording.nodes[:before])
        if _HUGE_OUTPUT < (size := node.metrics.get(OUTPUT_RMS.name, 0)) < math.inf
        if parameters_of(recording.nodes, index)  # other ops may hold a mask, huge by design
    ]
    return _describe_growth(recording, "outputs", sizes)


def _huge_gradients(recording: Recording) -> _Growth | None:
    sizes = []
    for op in recording.backward_ops:
        if op.produced > Condition.FINITE:
            break
        if _HUGE_GRADIENT < op.rms < math.inf:
            sizes.append((op.rms, op.node))
    return _describe_growth(recording, "gradients", sizes)


def _describe_growth(
    recording: Recording, what: str, sizes: list[tuple[float, int]]
) -> _Growth | None:
    """Word how far these values grew. `sizes` has the RMS and node of each huge one, in order."""
    if not sizes:
        return None
    first, peak = sizes[0], max(sizes)
    start, end = (f"{n:.1e} in {recording.nodes[i].module or 'the step'}" for n, i in (first, peak))
    text = f"{what} reach {start}" if first == peak else f"{what} grow from {start} to {end}"
    return _Growth(first[1], text)
