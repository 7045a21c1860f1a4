"""What goes wrong slowly, and whether a finding that depends on the batch has lasted.

These checks read what has been seen of a run, and not a recording.
"""

from __future__ import annotations

import dataclasses
from typing import Collection, Iterator, Mapping

from .._data.findings import INFO, WARNING, Diagnosis, Doubt, Finding, Lead
from .._data.graph import lineage
from .._data.history import History, Stretch, Trends, WeightNumbers, WeightTrend
from . import forward, gradients, optimizer, spike
from .problems import shortened

# In updates.
_LASTING = 16  # as many as a generator may wait for its critic
_LONGEST_STAIR = 10_000  # a warm-up that is set once in an epoch may begin with one at a rate of 0
_IN_EVAL = 3
# A scaler halves its scale at each overflow. From 2**16 it has found its level long before this.
_MANY_SKIPPED, _SOME_SKIPPED, _TINY_SCALE = 50, 8, 2**-8
# In samples. A layer that has paused before must also stay silent for twice its longest pause.
_LASTING_SAMPLES, _SAMPLES_AT_END = 6, 3

_ROUNDING_MARGIN = 4  # an optimizer may take smaller steps than plain SGD
_LOSS_RISE, _GAIN_LOST = 1 / 2, 1 / 4  # of the best level, and of the fall that led to it


def after_update(trends: Trends, history: History) -> Iterator[Lead]:
    """Judge the few numbers that every update gives."""
    if trends.no_rate is not None and _rate_has_lasted(trends, trends.no_rate.first, False):
        yield from _no_rate(trends, trends.no_rate)
    if trends.skipped is not None:
        yield from _all_skipped(trends, trends.skipped)
    if trends.in_eval:
        yield from _in_eval_mode(trends)
    if history.has_new_level:
        yield from _high_loss(history)


def after_sample(trends: Trends) -> Iterator[Lead]:
    """Judge the numbers of the weights."""
    if trends.loss != 0 and (dead := _dead_weights(trends)):
        since = min(_first(trends.weights[each].silent) for each in dead)
        kind, finding = gradients.zero_gradient.kind, None
        if zero := [each for each in dead if trends.weights[each].last.gradient == 0]:
            module, owners = _owners(trends, zero)
            message = (
                f"the gradient of {owners} has been exactly zero in each sample since update "
                f"{since}. To see at which op, record a later update"
            )
            finding = Finding(kind, module, "", "", message, INFO, tuple(zero), update=since)
        yield Lead(kind, since, otherwise=finding, delay=not zero, about=tuple(dead))
    if still := [name for name, each in trends.weights.items() if _has_lasted(each.still, 0)]:
        yield _standing_still(trends, still)
    if trends.no_rate is None and (unmoved := _left_behind(trends)):
        since = min(_first(trends.weights[each].unmoved) for each in unmoved)
        yield Lead("unmoved", since, delay=1, about=tuple(unmoved))


def at_end(trends: Trends) -> Iterator[Lead]:
    """A rate that has been 0 from the start is a warm-up no longer."""
    if trends.no_rate is not None and not trends.has_had_rate and trends.no_rate.count > 1:
        yield from _no_rate(trends, trends.no_rate)


def is_suspicious(trends: Trends) -> bool:
    """Tell whether a few more samples would settle something."""
    return any(
        (
            each.silent
            and not _has_lasted(each.silent, each.longest_pause)
            and each.last_gradient >= 0
        )
        or (each.still and not _has_lasted(each.still, 0))
        or (each.unmoved and not each.last.is_16_bit and not _has_lasted(each.unmoved, 0))
        for each in trends.weights.values()
    )


def settle(trends: Trends, diagnosis: Diagnosis, is_final: bool) -> Finding | bool:
    """Return a doubtful finding once it has lasted, or else whether it still may."""
    finding = diagnosis.finding
    found = since = finding.update or 0
    if diagnosis.doubt is Doubt.RATE:
        if trends.last_rise > found:
            return False
        since = trends.no_rate.first if trends.no_rate else found
        if not _rate_has_lasted(trends, since, is_final):
            return True
    elif diagnosis.doubt is Doubt.ZERO_FACTOR:  # a penalty may give the weights a gradient by now
        if (zeros := trends.zero_factors.get(finding.source)) is None or zeros.first > found:
            return False
        if zeros.count < _LASTING_SAMPLES and not is_final:
            return True
    elif diagnosis.doubt is Doubt.MODE:
        since = min(map(_first, trends.in_eval.values()), default=found)
    else:
        weights = [trends.weights[each] for each in finding.affected if each in trends.weights]
        last = max((each.last_gradient for each in weights), default=-1)
        has_learnt = last >= 0 or trends.first_update > 0
        if last > found or (has_learnt and diagnosis.doubt is not Doubt.GRADIENT):
            return False
        if not (is_final and last < 0):
            if diagnosis.doubt is Doubt.LEFT_OUT:
                return True
            if not (weights and all(_is_dead(each, is_final) for each in weights)):
                return True
            since = min(max(_first(each.silent) for each in weights), found)
    message = finding.message
    if trends.first_update < since < found:
        message += f". It has been so since update {since}"
    return dataclasses.replace(finding, message=message, update=since)


def stays_still(trend: WeightTrend | None, now: WeightNumbers) -> bool:
    """Tell whether a weight has not changed since its last sample, though it should have."""
    if trend is None or now.change != 0 or now.norm != trend.last.norm:
        return False
    if now.is_at_limit or now.rate < optimizer.USEFUL_RATE or not now.applied > 0:
        return False
    if now.is_16_bit:  # it may also stop as the rate decays, or start as it rises
        is_rising = 0 < trend.last.rate < now.rate
        return not (trend.has_moved or is_rising) and now.state_tensors <= optimizer.MOMENTS
    return now.rate * now.applied > _ROUNDING_MARGIN * optimizer.FLOAT32_EPSILON * now.norm


def _first(stretch: Stretch | None) -> int:
    return 0 if stretch is None else stretch.first


def _has_lasted(stretch: Stretch | None, longest_pause: int) -> bool:
    if stretch is None or stretch.last - stretch.first < _LASTING:
        return False
    return stretch.count >= _LASTING_SAMPLES + 2 * longest_pause


def _is_dead(weight: WeightTrend, is_final: bool = False) -> bool:
    if is_final and weight.silent is not None and not weight.longest_pause:
        return weight.silent.count >= _SAMPLES_AT_END
    return _has_lasted(weight.silent, 0 if is_final else weight.longest_pause)


def _dead_weights(trends: Trends) -> list[str]:
    """Return the weights of the modules that used to get a gradient, and get none any more."""
    dead = {x: each for x, each in trends.weights.items() if each.silent and _is_dead(each)}
    return [x for x in _of_whole_modules(trends, dead) if dead[x].last_gradient >= 0]


def _left_behind(trends: Trends) -> list[str]:
    """Return the weights of the modules that have stopped moving, as a head that was replaced.

    What never moved is seen in the first recordings. 16-bit copies of master weights move rarely.
    """
    late = {
        name: each
        for name, each in trends.weights.items()
        if _has_lasted(each.unmoved, 0) and _first(each.unmoved) > trends.first_update + 1
        if not (each.still or each.last.is_16_bit)
    }
    return _of_whole_modules(trends, late)


def _of_whole_modules(trends: Trends, chosen: Mapping[str, WeightTrend]) -> list[str]:
    others = (each for name, each in trends.weights.items() if name not in chosen)
    mixed = {each.last.module for each in others} if chosen else set()
    return [name for name, each in chosen.items() if each.last.module not in mixed]


def _owners(trends: Trends, chosen: Collection[str]) -> tuple[str, str]:
    """Name weights by the largest modules that hold no others. Return the first, and the text."""
    modules = {name: each.last.module for name, each in trends.weights.items()}
    mixed = {x for name in modules.keys() - set(chosen) for x in lineage(modules[name])}
    wholes = ([x for x in lineage(modules[name]) if x not in mixed] or [name] for name in chosen)
    owners = list(dict.fromkeys(each[-1] for each in wholes))
    return modules.get(owners[0], owners[0]), shortened([x or "the model" for x in owners])


def _standing_still(trends: Trends, names: list[str]) -> Lead:
    weights = [trends.weights[each] for each in names]
    since, (module, owners) = max(_first(each.still) for each in weights), _owners(trends, names)
    advice = "Look at the optimizer's state for it, and for code that puts the old values back"
    if all(each.last.is_16_bit for each in weights):
        advice = "Its updates round away in 16 bits. Keep it in float32, or use master weights"
    message = (
        f"{owners} has not changed in any sample since update {since}, though it has a gradient "
        f"and a learning rate of {max(each.last.rate for each in weights):.2g}. {advice}"
    )
    kind = optimizer.no_update.kind
    finding = Finding(kind, module, "", "", message, WARNING, tuple(names), update=since)
    return Lead("still", since, finding, is_recorded=False, about=tuple(names))


def _rate_has_lasted(trends: Trends, since: int, is_final: bool) -> bool:
    if trends.has_had_rate or trends.first_update > 0:
        is_whole_run = is_final and since <= trends.first_update + 1
        return is_whole_run or trends.last_update - since >= _LASTING
    return is_final or trends.last_update - since >= _LONGEST_STAIR


def _no_rate(trends: Trends, stretch: Stretch) -> Iterator[Lead]:
    if trends.last_move < stretch.first:  # or the rate is not all that sets the steps' size
        message = (
            f"the learning rate has been 0 since update {stretch.first}, so nothing trains. Check "
            "the length of the schedule, and what a checkpoint restored of it"
        )
        finding = _of_the_run(optimizer.no_update.kind, stretch.first, message)
        yield Lead(Doubt.RATE.name, stretch.first, finding, is_recorded=False)


def _all_skipped(trends: Trends, stretch: Stretch) -> Iterator[Lead]:
    scale = trends.loss_scale
    is_tiny = scale is not None and scale < _TINY_SCALE
    if stretch.count >= (_SOME_SKIPPED if is_tiny else _MANY_SKIPPED):
        message = f"the loss scaler has skipped every step since update {stretch.first}"
        message += "" if scale is None else f", and its scale has fallen to {scale:.2g}"
        message += ". The gradient is not finite at any scale that it tried, so nothing trains"
        finding = _of_the_run(optimizer.no_update.kind, stretch.first, message)
        yield Lead("overflow", stretch.first, finding, overflow_is_fatal=True)


def _in_eval_mode(trends: Trends) -> Iterator[Lead]:
    lasting = {name: x.first for name, x in trends.in_eval.items() if x.count >= _IN_EVAL}
    if lasting:
        kind, since, finding = forward.wrong_mode.kind, min(lasting.values()), None
        if models := [name for name in lasting if name in trends.depend_on_mode]:
            message = (
                f"{shortened([name or 'the model' for name in models])} has trained in eval mode "
                f"since update {since}, which switches off its dropout or batch norm. Call "
                "`train()` on it after each validation"
            )
            finding = dataclasses.replace(_of_the_run(kind, since, message), module=models[0])
        yield Lead(kind, since, otherwise=finding, about=tuple(lasting))


def _high_loss(history: History) -> Iterator[Lead]:
    first, best, latest = history.first_level, history.best_level, history.levels
    if first is None or best is None or len(latest) < (latest.maxlen or 0):
        return
    rise = max(_LOSS_RISE * abs(best.median), _GAIN_LOST * (first.median - best.median))
    if all(x.low > best.high + rise and x.size <= 2 * best.size for x in latest):
        since = latest[0].update
        message = (
            f"the loss has stayed far above its best since update {since}: it is about "
            f"{latest[-1].median:.3g}, and was {best.median:.3g} at update {best.update}. In RL "
            "and GANs that is normal. Otherwise, see in the layers' curves which went first"
        )
        finding = _of_the_run(spike.KIND, since, message, INFO)
        yield Lead("high loss", since, finding, is_recorded=not history.is_in_spike)


def steps_have_stopped(update: int, passes: int, usual: int, is_final: bool) -> Finding | None:
    """Judge the backward passes since the last step. An update has had at most `usual` ones."""
    if passes < passes_without_step(usual) // (4 if is_final else 1):
        return None
    message = (
        f"no optimizer has stepped in the {passes:,} backward passes since update {update} began, "
        f"and until then one did after at most {usual:,}. Look at the condition around `step`"
    )
    return _of_the_run(optimizer.no_update.kind, update, message)


def passes_without_step(usual: int) -> int:
    """Allow for a schedule that accumulates ever more gradients."""
    return max(4 * _LASTING, 2 * _LASTING * usual)


def _of_the_run(kind: str, update: int, message: str, level: str = WARNING) -> Finding:
    return Finding(kind, module="", op="", source="", message=message, level=level, update=update)
