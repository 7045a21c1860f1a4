"""The loss or the gradient norm jumped far above its recent level, or the loss stays NaN.

Unlike the other checks, this one reads a run's `History`, not a recording.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from statistics import median
from typing import Mapping, NamedTuple, Sequence

from .._data.findings import INFO, Finding, register_kind
from .._data.graph import Status, lineage
from .._data.history import History, Series, Trends, UpdateNumbers, WeightNumbers
from .._data.messages import listed
from .problems import MAX_LISTED, layers_of

KIND = register_kind("spike")

# Numbers of updates. The runs in quotes are simulated healthy ones, in the tests.
_FIRST_UPDATES = 10  # only show what is usual; with five, "tasks in blocks" would spike
_RECENT, _LONGER = 20, 100  # the level is the lower of the medians over these
_FEW_UPDATES = 50  # until then, a run has not shown its rarer values
_CALM_UPDATES = 5  # in a row end a spike; with one, a wild divergence would be several
_RATE_UPDATES = 10  # a change of the rate may take a few updates to show

# A spike exceeds the run's highest values by a factor in this range: the noisier, the larger.
_MIN_MARGIN, _MAX_MARGIN = 3, 10
# It also exceeds the level by this many typical steps of the logarithm. Without that, 11 of 300
# simulated runs of 200 updates spike if their loss is a log-normal of sigma 1.
_NOISE_STEPS = 6
_MAX_NOISE = 10  # of the logarithm: a loss that is often next to zero has steps without bound
# A loss is near zero below the first level, as in "tiny from the start". So it is below the second,
# if it has fallen by that factor or the run was resumed, as in "converging".
_TINY_LOSS, _SMALL_LOSS, _FALL = 0.001, 0.1, 20
_USUAL_SIZE = 2  # a batch within this factor of the median size gets no allowance
_STEADY = 4  # times its median; in the zoo's runs the gradient norm stays below 3.7 times

# These only choose the words.
_SUDDEN_CHANGE = 1.5  # of the rate, as a factor in one update
_MIN_SHARE = 0.1  # of the largest module's gradient, for another module to be named
_MAX_IDS = 32


class _Rule(NamedTuple):
    """How far one of the numbers must jump."""

    field: str  # of `History` and of `UpdateNumbers`
    over_level: float
    over_peak: float  # once the loss is near zero, where one hard batch is many times the level


# In 13 healthy runs of the zoo, of 150 updates each, the loss reached 4.4 times its level and the
# gradient norm 3.7 times. With a norm of only twice its peak, "converging" would spike.
_RULES = (
    _Rule("loss", over_level=6, over_peak=2),
    _Rule("gradient_norm", over_level=10, over_peak=10),
)


class Jump(NamedTuple):
    """One number of an update, far above its level."""

    name: str
    value: float
    level: float


def find_jumps(history: History, numbers: UpdateNumbers) -> list[Jump]:
    """Compare an update that is not yet in the history with those that are."""
    jumps = []
    for rule in () if history.is_in_spike else _RULES:
        series, value = getattr(history, rule.field), getattr(numbers, rule.field)
        if value is None or len(series.values) < _FIRST_UPDATES:
            continue
        if value <= rule.over_level * min(series.values):  # the common case, at little cost
            continue
        level = _level(series.values)
        if value > rule.over_level * level and value > _threshold(history, rule, numbers.size):
            jumps.append(Jump(rule.field.replace("_", " "), value, level))
    return jumps


def has_recovered(history: History) -> bool:
    """Tell whether the last few updates were all as they used to be before the spike."""
    last = list(history.recent)[-_CALM_UPDATES:]
    for rule in _RULES:
        if usual := list(getattr(history, rule.field).values):
            level = _level(usual)
            limit = max(level + abs(level), _highs(usual, level)[0])
            if any(value > limit for value in _values(last, rule)):
                return False
    return True


def has_settled(history: History) -> bool:
    """Tell whether the run has long been steady since its spike, at whatever level."""
    series = (_values(history.recent, rule) for rule in _RULES)
    is_old = history.recent[0].update > history.spikes[-1]
    return is_old and all(max(each) <= _STEADY * median(each) for each in series if each)


def _values(updates: Sequence[UpdateNumbers], rule: _Rule) -> list[float]:
    return [value for each in updates if (value := getattr(each, rule.field)) is not None]


def _level(values: Sequence[float]) -> float:
    """Return the recent median. The longer one keeps a slow rise from lifting it."""
    values = list(values)
    return min(median(values[-_RECENT:]), median(values[-_LONGER:]))


def _highs(values: list[float], level: float) -> list[float]:
    """Sort the values downwards, without the fall at the start and a rise that is under way."""
    is_high = [each > level + abs(level) for each in values]
    begin = min(is_high.index(False), max(len(values) - _RECENT, 0))
    end = max(len(values) - is_high[::-1].index(False), _FIRST_UPDATES)
    return sorted(values[begin:end], reverse=True)


def _threshold(history: History, rule: _Rule, size: int) -> float:
    series: Series = getattr(history, rule.field)
    values = list(series.values)
    level = _level(values)
    if min(values) < 0:  # a ratio means nothing around zero
        threshold = level + rule.over_level * max(map(abs, values[-_LONGER:]))
    else:
        # A run that is noisy, or that alternates between tasks, has shown how high it goes.
        highs = _highs(values, level)
        spread = highs[:2][-1] / level if level else math.inf
        if level and len(values) < _FEW_UPDATES:
            spread = min(highs[0] / level, _MAX_MARGIN) ** 2
        margin = min(max(spread, _MIN_MARGIN), _MAX_MARGIN)
        threshold = max(rule.over_level * level, highs[0] * margin, _noise(values) * level)
    threshold = max(threshold, _MAX_MARGIN * series.of_new_task)
    if _is_near_zero(history):
        threshold = max(threshold, rule.over_peak * max(series.peak, 1))
    return threshold * _allowance_for_size(history, size)


def _noise(values: list[float]) -> float:
    """Return the factor that noise does not reach. Steps of two updates hide tasks in turn."""
    logs = [math.log(each) for each in values[-_LONGER:] if each > 0]
    steps = [abs(late - early) for early, late in zip(logs, logs[2:])] or [0]
    reach = median(steps) * _NOISE_STEPS * (1 + _FIRST_UPDATES / len(values))
    return math.exp(min(reach, _MAX_NOISE))


def _is_near_zero(history: History) -> bool:
    if not history.loss.values:
        return False
    level = abs(_level(history.loss.values))
    has_fallen = history.is_resumed or level < history.loss.peak / _FALL
    return level < (_SMALL_LOSS if has_fallen else _TINY_LOSS)


def _allowance_for_size(history: History, size: int) -> float:
    """A small batch, such as an epoch's last, is noisier. A large one may sum more terms."""
    usual = median(each.size for each in history.recent)
    if not (size and usual) or usual / _USUAL_SIZE <= size <= usual * _USUAL_SIZE:
        return 1.0
    return max(size / usual, math.sqrt(usual / size))


def describe(
    history: History,
    numbers: UpdateNumbers,
    jumps: Sequence[Jump],
    weights: Mapping[str, WeightNumbers] | None,
) -> Finding:
    """Word the finding for an update that is not yet in the history, with its sample if any."""
    sizes = ", and ".join(f"the {each.name} {_size(each)}" for each in jumps)
    sentences = [f"spike at update {numbers.update}: {sizes}"]
    if numbers.gradient_norm is None:
        sentences.append("The trainer gave no gradient norm")
    squares: dict[str, float] = collections.defaultdict(float)
    for each in (weights or {}).values():
        squares[each.module] += (each.gradient or 0) * (each.gradient or 0)
    is_sharded = any(each.is_shard for each in (weights or {}).values())
    holders = [] if is_sharded else _holders(squares)  # one rank may hold none of a layer
    if holders:
        shares = ", ".join(f"{name or 'the model itself'} ({x:.0%})" for name, x in holders)
        sentences.append(f"Most of the gradient is in {shares}")
    else:
        why = "it is not finite" if any(squares.values()) else "it was cleared or out of reach"
        if is_sharded:
            why = "it is sharded"
        elif weights is None:
            why = "it was gone when the numbers arrived from the device"
        sentences.append(f"Which modules held the gradient is unknown: {why}")
    sentences.append(describe_rate(history, numbers))
    module = holders[0][0] if holders and holders[0][1] > 0.5 else ""
    # If no one module is to blame, those that are named can still be marked.
    affected = [
        name
        for holder, _ in ([] if module else holders)
        for name, each in (weights or {}).items()
        if holder in (lineage(each.module)[:-1] or [""])
    ]
    message, update = ". ".join(sentences), numbers.update
    return Finding(KIND, module, "", "", message, affected=tuple(affected), update=update)


def describe_skipped(numbers: UpdateNumbers, jumps: Sequence[Jump]) -> Finding | None:
    """Word the info for a jump of the loss in a step that overflowed, and so did no harm."""
    for jump in (each for each in jumps if each.name == "loss"):
        message = (
            f"the loss {_size(jump)} at update {numbers.update}. The gradient overflowed, so the "
            "loss scaler skipped that step"
        )
        return Finding(KIND, "", "", "", message, INFO, update=numbers.update)
    return None


def describe_new_task(
    trends: Trends,
    numbers: UpdateNumbers,
    jumps: Sequence[Jump],
    weights: Mapping[str, WeightNumbers] | None,
) -> Finding | None:
    """Word the info for a jump that comes with a new head, or with a target network's renewal."""
    if not (jumps and weights):
        return None
    trained = {name for name, x in trends.weights.items() if 0 <= x.last_gradient < numbers.update}
    unmoved = {name: x.last.norm for name, x in trends.weights.items() if not x.has_moved}
    others = {name: x for name, x in weights.items() if trained and name not in trained}
    if new := [name for name, x in others.items() if x.gradient]:
        why = "was first seen to get a gradient. So another task or phase may have begun"
    elif new := [name for name, x in others.items() if unmoved.get(name, x.norm) != x.norm]:
        why = "was first seen to change, without a gradient. So the targets may have been renewed"
    else:
        return None
    where = f"at update {numbers.update}, where {layers_of(new)}"
    message = f"the {jumps[0].name} {_size(jumps[0])} {where} {why}"
    return Finding(KIND, "", "", "", message, INFO, update=numbers.update)


def _size(jump: Jump) -> str:
    text = f"jumped from about {_number(jump.level)} to {_number(jump.value)}"
    return f"{text} ({_number(jump.value / jump.level)} times)" if jump.level > 0 else text


def _number(value: float) -> str:
    """Write three digits, with no exponent below a million."""
    text = f"{value:.3g}"
    return f"{float(text):,.0f}" if 999 < abs(value) < 1e6 else text


def _holders(squares: Mapping[str, float]) -> list[tuple[str, float]]:
    """Return a few modules with most of the squared norm, as small as can be, and their shares."""
    whole = sum(squares.values())
    if not 0 < whole < math.inf:
        return []
    own = {name: square / whole for name, square in squares.items()}
    for depth in range(max(name.count(".") for name in own), -1, -1):
        parts: dict[str, float] = collections.defaultdict(float)
        for name, share in own.items():
            parts[".".join(name.split(".")[: depth + 1])] += share
        largest = sorted(parts.items(), key=lambda each: -each[1])[:MAX_LISTED]
        if sum(share for _, share in largest) > 0.5:
            break
    return [each for each in largest if each[1] >= _MIN_SHARE * largest[0][1]]


def with_examples(finding: Finding, ids: Sequence[str], is_one_rank: bool) -> Finding:
    """Add the ids of the batch's examples, if it has any. They are for the log, not for a graph."""
    whose = "this rank's" if is_one_rank else "the batch's"
    message = f"{finding.message}. The ids of {whose} examples are {listed(ids, _MAX_IDS)}"
    return dataclasses.replace(finding, message=message) if ids else finding


def describe_rate(history: History, numbers: UpdateNumbers) -> str:
    """Say whether the learning rate changed in the updates that led to this one."""
    updates = [*history.recent, numbers][-_RATE_UPDATES - 1 :]
    if not updates[-1].rates:
        return "The learning rate is unknown"
    changes = [
        (max(old, new) / min(old, new) if min(old, new) > 0 else math.inf, old, new, after.update)
        for before, after in zip(updates, updates[1:])
        for old, new in zip(before.rates, after.rates)
        if old != new
    ]
    if not changes:
        return "The learning rate has not just changed"
    factor, old, new, update = max(changes)
    if factor < _SUDDEN_CHANGE:
        old, new = (max(each.rates, default=0) for each in (updates[0], updates[-1]))
        return (
            f"The learning rate has moved only gradually, from {old:.3g} at update "
            f"{updates[0].update} to {new:.3g}"
        )
    return f"The learning rate changed from {old:.3g} to {new:.3g} at update {update}"


# In a row. A loss scaler or the script may skip a single such batch, and train on unharmed.
NAN_UPDATES = 3


def describe_nan_loss(history: History, first: UpdateNumbers) -> Finding | None:
    """Word the finding for the first such update. Return None if a graph has named the cause."""
    # The earlier update may have had a finite loss, and yet have left a NaN in the weights.
    suspects = range(max(first.update - 1, 0), first.update + 1)
    if not history.traced_nans.isdisjoint(suspects):
        return None
    losses = [each.loss for each in history.recent if each.loss is not None]
    before = f" from {losses[-1]:.3g}" if losses else ""
    updates = f"updates {suspects[0]} and {first.update}" if first.update else "update 0"
    sentences = [
        f"the loss went{before} to {first.loss} at update {first.update}, and has not been "
        "finite since",
        describe_rate(history, first),
        f"To find the op that began it, run again and record {updates}",
    ]
    message = ". ".join(sentences)
    return Finding(Status.NAN.value, "", op="", source="", message=message, update=first.update)
