"""`bad checkpoint`: what was saved or loaded lacks the weights, or a resume starts over."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from .._data.beside import Beside, Lack, Load, Resume
from .._data.findings import INFO, WARNING, Diagnosis, register_kind
from .problems import at_line, layers_of, where

KIND = register_kind("bad checkpoint")
_ADVICE = {
    Lack.EMPTY: "Check how the state is filtered or gathered before it is saved",
    Lack.UNTRAINED: "Save the model that the optimizer trains, with its adapters and new layers",
    Lack.OPTIMIZER: "Save the model's `state_dict()` too",
    Lack.OTHER_MODEL: "Save the instance that the optimizer trains",
}
_RISES = 2  # one may be a warm restart
_LONGEST_WAIT = 1000  # updates, for the warm-up of an optimizer that counts no steps


def unmatched_loads(seen: Beside) -> Iterator[Diagnosis]:
    """Find a load that changed nothing, once it is too late for a second try."""
    for number, load in enumerate(seen.loads):
        if load.matched or not (seen.has_ended or seen.clock > load.clock):
            continue
        if any(_makes_up_for(load, x, is_later=n > number) for n, x in enumerate(seen.loads)):
            continue
        why = f"it has `{load.given}`, where the model has `{load.wanted}`"
        message = (
            f"`load_state_dict`{where(load.line)} matched none of the keys of {load.name}, so no "
            f"weight was loaded: {why if load.given else 'the state is empty'}. "
            "`strict=False` hides this. Rename the keys, and look at what the call returns"
        )
        yield at_line(KIND, load.line, message, seen.update if load.clock else seen.first_update)


def _makes_up_for(load: Load, other: Load, is_later: bool) -> bool:
    """The same tensors may be offered to several modules, or again under other names."""
    is_retry = is_later and other.model == load.model and other.matched > 1 / 2
    is_copy = other.model != load.model and other.structure == load.structure
    has_taken_them = bool(load.given and other.matched) and other.shapes == load.shapes
    return other.clock == load.clock and (is_retry or (has_taken_them and not is_copy))


def lacking_saves(seen: Beside) -> Iterator[Diagnosis]:
    """Find a run that saves, and not what it has trained."""
    saves, is_whole_run = seen.saves, seen.has_ended and not seen.is_cut_short
    if saves.is_unclear or saves.line is None:
        return
    if saves.has_weights and saves.missing and seen.has_ended:
        message = (
            f"no saved file holds {layers_of(saves.missing)}, which trained: `save`"
            f"{where(saves.line)} wrote only other weights of the model. Save it too, unless only "
            "training needs it"
        )
        # Pretraining may keep just its backbone. But an adapter is of no use without its head.
        level = WARNING if saves.is_adapter and is_whole_run else INFO
        yield at_line(KIND, saves.line, message, saves.update, level=level, names=saves.missing)
    elif not saves.has_weights and saves.lack is not None:
        # A checkpoint may be several files, and a frozen reference may be saved once at the start.
        is_sure = is_whole_run or sum(each < seen.clock for each in saves.clocks) > 1
        if is_sure or seen.has_ended:
            message = (
                f"no saved file holds the weights that were trained: `save`{where(saves.line)} "
                f"wrote {saves.lack.value}. {_ADVICE[saves.lack]}"
            )
            yield at_line(
                KIND, saves.line, message, saves.update, level=WARNING if is_sure else INFO
            )


class _Rise(NamedTuple):
    """The rates since a resume, from their lowest on."""

    before: float | None
    rates: list[float]

    @property
    def continues(self) -> bool:
        """Tell a warm-up that was under way, or a cycle that turns just here."""
        if self.before is None:
            return False
        first, step = self.rates[0], self.rates[:2][-1] - self.rates[0]
        gap = min(abs(self.before - (first + each * step)) for each in (-1, 0, 1))
        return gap <= step / 10 + self.before / 100


def _rise_of(resume: Resume) -> _Rise | None:
    """Return None once the rate has fallen. A new schedule may take over only after one step."""
    rates, before = resume.rates, resume.saved_rate
    if len(rates) > 1 and rates[1] < rates[0]:
        before, rates = rates[0], rates[1:]
    return _Rise(before, rates) if rates and rates == sorted(rates) else None


def is_open(resume: Resume) -> bool:
    """Tell whether more rates could show a new warm-up. One under way would not double so soon."""
    if resume.updates >= (_LONGEST_WAIT if resume.steps is None else resume.steps / 2):
        return False
    if len(resume.rates) < 2:
        return True
    rise = _rise_of(resume)
    return not (rise is None or _is_warm_up(resume) or (len(rise.rates) > 1 and rise.continues))


def is_suspect(resume: Resume) -> bool:
    """Tell whether the rate has not just gone on as it was saved."""
    rise = _rise_of(resume)
    return is_open(resume) and rise is not None and not rise.continues


def _is_warm_up(resume: Resume) -> bool:
    rise = _rise_of(resume)
    if rise is None or len(rise.rates) <= _RISES or rise.rates[-1] < 2 * rise.rates[0]:
        return False
    has_dropped = rise.rates[0] < (rise.before or 0) / 2
    return not rise.continues and (has_dropped or resume.steps is not None)


def repeated_warm_ups(seen: Beside) -> Iterator[Diagnosis]:
    for resume in filter(_is_warm_up, seen.resumes):
        steps = "" if resume.steps is None else f" after {resume.steps:,} steps"
        saved = "" if resume.saved_rate is None else f" with a rate of {resume.saved_rate:.2g}"
        rates = (_rise_of(resume) or _Rise(None, resume.rates)).rates[:3]
        advice = "Restore the scheduler and the count of updates too, or else load only the weights"
        if resume.has_restored_schedule:
            advice = "Its scheduler was restored too, so this may be a planned restart"
        message = (
            f"the optimizer was restored{where(resume.line)}{steps}{saved}, and then the learning "
            f"rate warms up again: {', '.join(f'{each:.3g}' for each in rates)}. {advice}"
        )
        level = INFO if resume.has_restored_schedule else WARNING
        yield at_line(KIND, resume.line, message, resume.update, level=level)
