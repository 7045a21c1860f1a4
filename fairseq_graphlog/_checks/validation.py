"""`wrong mode` and `repeated data` in validation: checks of a run, and not of a recording."""

from __future__ import annotations

import collections
from typing import Iterator

from .._data.beside import BATCH_NORM, DROPOUT, Beside, Evaluation
from .._data.findings import INFO, WARNING, Diagnosis, register_kind
from .forward import wrong_mode
from .problems import at_line, shortened, where

REPEATED = register_kind("repeated data")
WAIT = 3  # updates, within which a call that is part of every step has come again
_NEARLY_ALL = 0.98  # a loader may drop its last batch
_MIN_EXAMPLES = 16
_MIN_SHARE = 0.1  # of the training set: one call on fewer draws pictures of a fixed batch
_MANY_PASSES = 20  # the real validation may be much rarer than the scoring of a training subset


def in_train_mode(seen: Beside) -> Iterator[Diagnosis]:
    """Find validation or inference with dropout on, or that changes batch norm's statistics."""
    found: dict[tuple[int, str], list[Evaluation]] = {}
    for each in seen.evaluations:
        has_waited = seen.has_ended or seen.clock >= each.clock + WAIT
        if not (each.active and has_waited) or each.site in seen.step_sites:
            continue
        if each.clock < 2 and seen.clock < each.clock + 2:
            continue  # no other update was heard, so each may have it
        if not _is_on_purpose(each):
            found.setdefault((each.clock, each.model), []).append(each)
    for passes in found.values():  # a method such as `generate` calls from several places
        diagnoses = [_describe_mode(seen, each) for each in passes]
        yield min(diagnoses, key=lambda each: each.finding.level != WARNING)


def _is_on_purpose(evaluation: Evaluation) -> bool:
    """Recognise Monte Carlo dropout, and a pass that renews batch norm's statistics."""
    if not evaluation.is_result_used or evaluation.distinct <= 1 / 2:
        return True
    on_training_data = evaluation.has_training_loader or (evaluation.trained or 0) > 1 / 2
    renews = evaluation.averages_statistics or on_training_data
    return renews and any(each.what == BATCH_NORM for each in evaluation.active)


def _describe_mode(seen: Beside, evaluation: Evaluation) -> Diagnosis:
    active = [each for each in evaluation.active if not each.is_singled_out] or evaluation.active
    effects = []
    for what, text in ((DROPOUT, "dropout is on in {}"), (BATCH_NORM, "{} learns from its data")):
        if names := [each.name or "the model's own code" for each in active if each.what == what]:
            effects.append(text.format(f"{what} in " * (what == BATCH_NORM) + shortened(names)))
    parts = list(dict.fromkeys(each.part for each in active))
    advice = "Call `eval()` on it first, and `train()` only afterwards"
    is_sure = evaluation.calls > 1 or evaluation.examples > 1
    if active[0].is_unlisted:
        advice = "It is no submodule, so `eval()` misses it. Keep it in an attribute or ModuleList"
    elif active[0].is_singled_out:
        advice, is_sure = "Only such layers are in train mode, so this may be intended", False
    elif evaluation.precedes_eval_mode and any(each.what == BATCH_NORM for each in active):
        advice, is_sure = "Eval mode follows, so this may be meant to renew the statistics", False
    elif seen.has_rival_models:
        advice, is_sure = "With a GAN this may be intended. Otherwise call `eval()` first", False
    message = (
        f"validation or inference{where(evaluation.line)} runs with "
        f"{shortened([x or 'the model' for x in parts])} in train mode: "
        f"{', and '.join(effects)}. {advice}"
    )
    module = parts[0] if evaluation.is_trained_model and not active[0].is_unlisted else ""
    level = WARNING if is_sure else INFO
    return at_line(
        wrong_mode.kind, evaluation.line, message, evaluation.update, level=level, module=module
    )


def is_held_out(evaluation: Evaluation) -> bool:
    """Tell whether a pass may have had examples that training had not."""
    is_known = (evaluation.trained or 0) >= _NEARLY_ALL or evaluation.has_training_loader
    return evaluation.has_examples and not is_known


def on_training_data(seen: Beside) -> Iterator[Diagnosis]:
    """Find a run all of whose validation is on examples that it has trained on."""
    if seen.has_held_out or not seen.trained_examples:
        return
    passes = [x for x in seen.evaluations if x.has_examples and not (x.active and x.is_last)]
    # In the first epoch, training has had only a part of its own set.
    known = {each.digest for each in passes if not is_held_out(each)}
    held_out = [x for x in passes if is_held_out(x) and not (x.trained and x.digest in known)]
    repeated = [x for x in passes if x not in held_out and _is_validation(seen, x)]
    # A validation set stays the same, unlike the rollout that a policy has just trained on.
    sets = collections.Counter(digest for digest, _ in {(x.digest, x.clock) for x in repeated})
    repeated = [
        x for x in repeated if sets[x.digest] > 1 or x.has_training_loader or len(sets) == 1
    ]
    times = len({each.clock for each in repeated})
    if not times or not (seen.has_ended or times >= _MANY_PASSES):
        return
    # A test at the very end comes too late to choose a checkpoint, or to stop early.
    earlier = {each.clock for each in repeated if not each.is_last}
    if any(not (each.is_last and len(earlier) > 1) for each in held_out):
        return
    first = repeated[0]
    # Scoring the whole training set may be for its own sake, unless a checkpoint is chosen by it.
    is_whole = first.has_training_loader or first.examples >= _NEARLY_ALL * seen.trained_examples
    is_idle = is_whole and not (seen.saves.count or any(x.clock >= first.clock for x in seen.loads))
    if is_idle and not seen.has_ended:
        return
    what = "got the training loader" if first.has_training_loader else "was given only such inputs"
    its = "Its" if first.has_training_loader else "Unless their labels are held out, its"
    advice = f"{its} scores cannot show overfitting. "
    advice += "Check which split it reads, and how that was made"
    is_sure = times > 1 and (times >= _MANY_PASSES or not seen.is_cut_short)
    is_sure &= not (is_idle and held_out) and _follows_epochs(seen, repeated)
    if first.may_be_users and not first.has_training_loader:
        advice, is_sure = "That is fine if their labels are held out, as in a recommender", False
    message = (
        f"validation scores only examples that were trained on: the model{where(first.line)} "
        f"{what}, {first.examples:,} examples, "
        + (f"each of {times} times" if times > 1 else "the one time that it ran")
        + f". {advice}"
    )
    yield at_line(REPEATED, first.line, message, first.update, level=WARNING if is_sure else INFO)


def _follows_epochs(seen: Beside, passes: list[Evaluation]) -> bool:
    """A validation follows its epoch. A pass that precedes each one may be making its labels."""
    *_, previous, latest = 0, *sorted({each.clock for each in passes})
    return seen.clock - latest < latest - previous


def _is_validation(seen: Beside, evaluation: Evaluation) -> bool:
    """Leave out a part of the step, and inputs from a small set, such as a board's states."""
    is_large = evaluation.calls > 1 or evaluation.examples >= _MIN_SHARE * seen.trained_examples
    is_varied = evaluation.examples >= _MIN_EXAMPLES and evaluation.distinct > 1 / 2
    is_scored = evaluation.is_result_used and not evaluation.active
    return is_large and is_varied and is_scored and evaluation.site not in seen.step_sites
