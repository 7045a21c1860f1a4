"""What goes wrong between a gradient and the weights' update.

A *ratio* is the RMS of the weights' change over that of the weights.
"""

from __future__ import annotations

import collections
from typing import Iterable, Iterator, NamedTuple, Sequence, Tuple

from .._data.families import SUMS
from .._data.findings import (
    INFO,
    OPTIMIZER,
    WARNING,
    Doubt,
    accepted_at,
)
from .._data.graph import Kind, lineage
from .._data.history import NO_RATE, TINY_RATE
from .._data.observations import Unoptimized
from .._data.recording import Condition, Recording
from .._data.updates import Line, OptimizerStep, Updates
from .dataflow import out_of_reach, rank_of
from .problems import (
    Culprit,
    Problem,
    StepProblem,
    check,
    culprit,
    home_of,
    merge_step_problems,
    name_owners,
    owners_text,
    shortened,
)

# No update: healthy runs have ratios of 0.001 to 0.01, at a rate of 0.001.
_TINY_RATIO = 1e-6
# A healthy schedule passes through tiny rates. The tests' slowest warm-up gains 2e-11 in an update.
_SLOWEST_WARM_UP = 1e-11  # it takes 100,000 updates to reach 1e-6
_WARM_UP_SHARE = 0.5  # a rate below this share of the scheduler's own may still be rising
USEFUL_RATE = 1e-6  # from here on, master weights show in the model's own within two updates
FLOAT32_EPSILON = 1.2e-7
# Fine-tuning distilgpt2 in pure bfloat16 at 1e-5 changes 3% of a layer's elements. Rounding to the
# nearest value lets only small weights change, while healthy stochastic rounding lets all.
_FEW_CHANGED, _ONLY_SMALL_CHANGED = 0.1, 1e-3  # shares of the elements, and of their squares
MOMENTS = 2  # as in Adam. A further tensor in the state may hold what rounding loses
_DECAY_MARGIN = 2  # a ratio is an estimate, so it may exceed what weight decay alone takes

_Reason = Tuple[str, str]  # why there was no update, with its advice, and the level

# The advice for each way in which a weight can miss its optimizer.
_REGISTERED = (
    "Build the optimizer after the last change to the model, from all its parameters, "
    "or freeze those that should not train"
)
_UNREGISTERED = (
    "`parameters()` cannot find weights that are kept in a plain attribute, list or dict: "
    "use nn.Parameter, nn.ModuleList or nn.ModuleDict"
)
_DERIVED = (
    "A cast or any other op turns a parameter into a plain tensor: "
    "apply it inside nn.Parameter(...)"
)
_TEMPORARY = "A layer created in `forward` gets new weights in each step: create it in `__init__`"
_OUTSIDE_MODEL = "Add them to the optimizer, or freeze them if they should not train"


@check("not optimized", subject=OPTIMIZER)
def not_optimized(recording: Recording) -> Iterable[Problem]:
    """Find the weights that get a gradient, but that no optimizer holds."""
    groups = collections.defaultdict(list)
    for weight in recording.observations.unoptimized:
        if _gets_gradient(recording, weight.node):
            reader = culprit(recording, recording.readers[weight.node][0])
            is_accepted = not_optimized.kind in accepted_at(reader.location)
            groups[_advice(recording, weight), is_accepted].append(weight)
    return [_describe_unheld(recording, weights, advice) for (advice, _), weights in groups.items()]


def _gets_gradient(recording: Recording, index: int) -> bool:
    nodes, readers = recording.nodes, recording.readers[index]
    if nodes[index].op == "parameter":
        return bool(readers) and nodes[index].gradient is not None
    return any(nodes[each].requires_grad and nodes[each].gradient is not None for each in readers)


def _advice(recording: Recording, weight: Unoptimized) -> str:
    if recording.observations.in_helper_models.get(weight.node):  # and in eval mode
        return _OUTSIDE_MODEL
    if recording.nodes[weight.node].parameter:
        return _REGISTERED
    if _starts_a_sum(recording, weight.node):
        return _OUTSIDE_MODEL
    if weight.name:
        return _DERIVED if weight.is_derived else _UNREGISTERED
    in_model = any(recording.nodes[i].module is not None for i in recording.readers[weight.node])
    return _TEMPORARY if in_model else _OUTSIDE_MODEL


def _starts_a_sum(recording: Recording, index: int) -> bool:
    """Tell a single number that only terms of a loss are added to, as a zero that begins it."""
    nodes = recording.nodes
    readers = [nodes[each] for each in recording.readers[index]]
    return not rank_of(nodes[index]) and all(x.op in SUMS and not rank_of(x) for x in readers)


def _describe_unheld(recording: Recording, weights: Sequence[Unoptimized], advice: str) -> Problem:
    affected = [weight.node for weight in weights]
    readers = list(dict.fromkeys(recording.readers[index][0] for index in affected))
    place = culprit(recording, readers[0])
    names = [weight.name for weight in weights if weight.name]
    if owners := name_owners(recording, affected) if advice is _REGISTERED else names:
        subject = shortened([name or "the model" for name in owners])
        message = f"no optimizer holds {subject}, though a gradient comes back from {place.text}"
    else:
        message = f"no optimizer holds the weights of {place.text}, though they get a gradient"
    # Weights that only the loss uses, as in a perceptual loss, are often left unfrozen.
    is_unsure = advice is _OUTSIDE_MODEL or recording.observations.may_miss_optimizers
    return Problem(
        place,
        f"{message}. {advice}",
        causes=readers,
        level=INFO if is_unsure else WARNING,
        affected=affected,
        names=names,
        modules=[recording.nodes[index].module or "" for index in readers],
    )


@check("no update", subject=OPTIMIZER)
def no_update(recording: Recording) -> Iterable[Problem]:
    """Find the optimizers that stepped, and left the weights as they were."""
    updates, problems = recording.observations.updates, []
    for step in updates.steps:
        is_judged = not (step.ratio is None or step.overflowed or out_of_reach(recording, step))
        if is_judged and (reason := _reason(step, updates)):
            message = "{step} does not train {weights}: " + reason[0]
            is_rate = not step.was_undone and step.rate is not None and step.rate < TINY_RATE
            doubt = Doubt.RATE if is_rate else None
            problems.append(StepProblem(step, message, step.weights, reason[1], doubt=doubt))
    return merge_step_problems(recording, problems)


def _reason(step: OptimizerStep, updates: Updates) -> _Reason | None:
    if step.was_undone:  # once, as by a line search or a loop that drops a bad batch
        reason = "its change is undone before the next pass. Look for a load or a copy"
        return reason, WARNING if step.previous and step.previous.was_undone else INFO
    if step.rate is not None and step.rate < TINY_RATE:
        return _tiny_rate(step, step.rate, updates)
    if step.gradient_ratio:
        return _rounded_away(step) or _stalled(step)
    if not _only_decayed(step) or step.has_master_weights:
        return None
    if step.got_gradient:
        # A loop may drop one bad batch in this way.
        is_lasting = step.previous is None or _only_decayed(step.previous)
        reason = "the gradients were cleared after the backward pass and before the step"
        return f"{reason}. Call `zero_grad()` after the step", WARNING if is_lasting else INFO
    if updates.ran_a_copy:
        reason = "the loss ran another copy of the model, and that got the gradients"
        return f"{reason}. Look for a reference to a model that was replaced or copied", WARNING
    return None


def _tiny_rate(step: OptimizerStep, rate: float, updates: Updates) -> _Reason | None:
    if (step.ratio or 0) >= _TINY_RATIO:  # the rate is not all that sets its steps' size
        return None
    reason = f"the learning rate is {rate:.2g}"
    before = None if step.previous is None else step.previous.rate
    if before is None:
        is_start = updates.earlier == 0
        return None if is_start else (f"{reason}. That is fine if a warm-up begins here", INFO)
    if rate - before >= _SLOWEST_WARM_UP or before > max(rate, NO_RATE):
        return None
    if any((other.ratio or 0) >= _TINY_RATIO for other in updates.steps):
        return f"{reason}. Freeze these weights if that is meant", INFO
    reason += f", and was {before:.2g} in the update before"
    return f"{reason}. Check the schedule, and what a checkpoint restored of it", WARNING


def _rounded_away(step: OptimizerStep) -> _Reason | None:
    if step.rounding is None or _is_warming_up(step):
        return None
    dtype, changed, changed_squares = step.rounding
    if changed >= _FEW_CHANGED or changed_squares >= _ONLY_SMALL_CHANGED:
        return None
    reason = (
        f"the update rounds away in {dtype}, and only {changed:.1%} of the elements with a "
        "gradient changed. Keep the weights in float32 and use autocast, or use master weights"
    )
    # One update alone cannot be told from the start of a warm-up.
    is_sure = step.previous is not None and step.state_tensors <= MOMENTS
    return reason, WARNING if is_sure else INFO


def _stalled(step: OptimizerStep) -> _Reason | None:
    has_moved = step.ratio or (step.previous is not None and step.previous.ratio != 0)
    if has_moved or step.rate is None or step.searches:
        return None
    if step.has_master_weights:
        if step.previous is None or step.rate < USEFUL_RATE or _is_warming_up(step):
            return None
        reason = "the optimizer holds master weights, and they never reach the model"
        return f"{reason}. Copy them back after each step", WARNING
    if step.rounding is not None or step.rate * step.gradient_ratio < FLOAT32_EPSILON:
        return None  # a gradient this small is for `scale` to judge
    reason = f"{step.optimizer} has gradients and a rate of {step.rate:.2g}, yet changes nothing"
    # Some optimizers only gather statistics in their first steps.
    is_sure = step.previous is not None and not step.state_has_moved
    return f"{reason}. Look at what its `step` skips", WARNING if is_sure else INFO


def _only_decayed(step: OptimizerStep) -> bool:
    allowed = _DECAY_MARGIN * step.decay + FLOAT32_EPSILON if step.decay else 0
    return step.ratio is not None and step.ratio <= allowed


def _is_warming_up(step: OptimizerStep) -> bool:
    """Tell whether the rate is rising, or far below the one that its schedule starts from."""
    rate, before = step.rate or 0, None if step.previous is None else step.previous.rate
    is_rising = before is not None and rate > before
    return is_rising or rate < _WARM_UP_SHARE * (step.scheduled_rate or 0)


@check("stale gradient", subject=OPTIMIZER)
def stale_gradient(recording: Recording) -> Iterable[Problem]:
    """Find the optimizers that apply a gradient which they have applied before."""
    problems = []
    for step in recording.observations.updates.steps:
        # An optimizer that accumulates by itself applies nothing until it has enough.
        if step.stale and step.previous is not None and step.previous.ratio:
            advice = "Call `zero_grad()` for these weights after each step"
            if step.has_master_weights:
                advice = "The optimizer holds master weights, so call the model's `zero_grad()` too"
            message = (
                "the gradient of {weights} is not cleared between updates, so {step} applies the "
                f"previous one again. {advice}"
            )
            problems.append(StepProblem(step, message, step.stale))
    return merge_step_problems(recording, problems)


@check("discarded", subject=OPTIMIZER)
def discarded_gradients(recording: Recording) -> Iterable[Problem]:
    """Find the backward passes and the clipping whose result no step applies."""
    updates = recording.observations.updates
    lost: dict[tuple[Line, bool], list[int]] = collections.defaultdict(list)
    for step in updates.steps:
        if step.got_gradient and not (step.overflowed or step.searches):
            for key, weights in step.lost.items():
                lost[key] += weights
    for (line, is_sure), weights in lost.items():
        place = _place_of(line)
        message = (
            f"the gradient that {place.text} gives to {owners_text(recording, weights)} is cleared"
            " before the next backward pass, and no step has applied it. To accumulate"
            " gradients, call `zero_grad()` only once in each update"
        )
        yield Problem(place, message, level=WARNING if is_sure else INFO, affected=weights)
    for place in map(_place_of, updates.idle_clips):
        message = (
            f"{place.text} does not clip the gradient that is applied."
            " Call it after the last `backward` and before `step`"
        )
        yield Problem(place, message)


class Still(NamedTuple):
    """Tensors that got a gradient in one update, and that nothing moved."""

    problem: Problem  # `{count}` in its message stands for the backward passes that this lasts
    identities: Sequence[int]
    is_apart: bool  # nothing else of their model has had a step
    needs_no_step: bool = False  # it is dropped if anything else trains, as after a measurement


def standing_still(recording: Recording) -> Iterator[Still]:
    """Find what is a finding only if it lasts."""
    seen, nodes = recording.observations, recording.nodes
    stepped = {index for step in seen.updates.steps for index in step.weights}
    still = {i for i in seen.updates.unmoved - stepped if nodes[i].gradient is Condition.FINITE}
    still.difference_update(each.node for each in seen.unoptimized)
    moving = {module for index in stepped for module in lineage(nodes[index].module or "")}
    training = moving.intersection(seen.models)
    beside = {i for i in still if not training.isdisjoint(lineage(nodes[i].module or ""))}

    def found(place: Culprit, weights: list[int], why: str, others: Sequence[int] = ()) -> Still:
        subject = owners_text(recording, weights) if weights else "a tensor"
        message = f"{subject} got gradients, but did not change in {{count}} backward passes: {why}"
        identities = others or [seen.updates.identities[index] for index in weights]
        is_apart = bool(stepped and weights) and beside.isdisjoint(weights)
        return Still(Problem(place, message, affected=weights), identities, is_apart)

    for built, held, others in seen.updates.idle_optimizers:
        if (affected := sorted(still.intersection(held))) or others:
            where = f" from {built.location}" if built.location else ""
            why = f"its optimizer, the {built.function}{where}, never stepped. Call its `step`"
            yield found(_place_of(built), affected, why, others)
            still.difference_update(affected)
    is_for_input = any(node.kind is Kind.INPUT and node.requires_grad for node in nodes)
    has_no_step = not (seen.updates.steps or seen.updates.idle_optimizers or seen.unoptimized)
    if still and has_no_step and seen.updates.earlier == 0 and not is_for_input:
        why = "nothing updates it. Call an optimizer's `step`, or write to the weights in place"
        yield found(Culprit(""), sorted(still), why)._replace(needs_no_step=True)
    # Only whole layers count, since a lone or a 16-bit weight's change may round away.
    layers = {home_of(recording, index) for index in stepped}
    left_out = [
        index
        for index in sorted(still & beside)
        if recording.readers[index] and nodes[index].dtypes[0] in ("float32", "float64")
        if home_of(recording, index) not in layers
    ]
    if left_out and any(step.is_by_hand for step in seen.updates.steps):
        place = culprit(recording, recording.readers[left_out[0]][0])
        yield found(place, left_out, "the update leaves it out. Add it to the update")


def _place_of(line: Line) -> Culprit:
    return Culprit("", line.function, line.source, location=line.location)
