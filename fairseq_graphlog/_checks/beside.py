"""Runs the checks of what was seen beside the training step, and says what they have covered."""

from __future__ import annotations

from typing import Iterator

from .._data.beside import Beside
from .._data.findings import Coverage, Diagnosis, checked, not_checked
from .._data.messages import with_count
from . import checkpoints, labels, ranks, validation

VALIDATION_MODE, SAVED_WEIGHTS = "validation's mode", "saved weights"
_CHECKS = (
    labels.never_stops,
    validation.in_train_mode,
    validation.on_training_data,
    checkpoints.unmatched_loads,
    checkpoints.lacking_saves,
    checkpoints.repeated_warm_ups,
    ranks.never_exchanged,
)


def diagnose(seen: Beside) -> list[Diagnosis]:
    return [each for check in _CHECKS for each in check(seen)]


def is_undecided(seen: Beside) -> bool:
    """Tell whether a few more updates would settle a suspicion."""
    is_suspect = bool(seen.silent_updates) or labels.is_suspect(seen)
    return (
        is_suspect or labels.needs_examples(seen) or any(map(checkpoints.is_suspect, seen.resumes))
    )


def coverage(seen: Beside) -> Iterator[Coverage]:
    """Cover what the run has got to. Of what it has not, such as saving, nothing is said here."""
    if seen.endings:
        count = with_count(len(seen.endings), "example")
        if labels.has_stop(seen) or any(labels.never_stops(seen)):
            yield checked("stop tokens", f"the labels of {count}")
        else:
            why = f"none in {count}, which may be packed text or classes"
            yield not_checked("stop tokens", why, by_design=True)
    if passes := [each for each in seen.evaluations if each.site not in seen.step_sites]:
        yield checked(VALIDATION_MODE, with_count(sum(each.calls for each in passes), "call"))
        if seen.has_compared_examples or any(validation.on_training_data(seen)):
            yield checked("validation's examples", "against those of training")
        else:
            why = "they can be told from the training set only after a whole epoch"
            why = "the model's inputs could not be compared" if seen.has_held_out else why
            yield not_checked("validation's examples", why, by_design=True)
    if seen.loads:
        yield checked("loaded keys", with_count(len(seen.loads), "call") + " of `load_state_dict`")
    for resume in seen.resumes:
        yield checked("the resumed learning rate", with_count(resume.updates, "update"))
    if seen.saves.line is not None and not seen.saves.is_unclear:
        yield checked(SAVED_WEIGHTS, with_count(seen.saves.count, "file"))
