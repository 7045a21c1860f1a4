"""`not synchronized` and `repeated data`: a job's ranks drift apart, or all do the same work."""

from __future__ import annotations

from typing import Iterable, Iterator, Sequence

from .._data.beside import Beside, RankHistory, RankUpdate
from .._data.findings import INFO, OPTIMIZER, WARNING, Diagnosis
from .._data.recording import Recording
from .problems import Problem, StepProblem, at_line, check, layers_of, merge_step_problems
from .validation import REPEATED

_IF_LATER = ". If that comes only later, as it may in local SGD, accept this finding"
_IF_UNSEEN = "That is fine if they are averaged later, as in local SGD, or by another library"
# In updates. Local SGD may average only after 500, as DiLoCo does.
LONG_SILENCE, _MIN_SILENT = 1024, 3


@check("not synchronized", subject=OPTIMIZER)
def not_synchronized(recording: Recording) -> Iterable[Problem]:
    """Find the steps that update a distributed model with this rank's gradient alone."""
    problems = []
    for step in recording.observations.updates.steps:
        if step.skipped_reduction and not step.overflowed:
            message = (
                "{step} updated {weights} with gradients that DistributedDataParallel never "
                "averaged, so the ranks drift apart. "
            )
            if step.is_in_no_sync:
                message += "The step ran inside `no_sync()`, as it does in local SGD"
            elif step.has_other_channel:
                message += _IF_UNSEEN
            else:
                message += (
                    "Call the wrapper itself, not its `.module`, with the last backward pass "
                    "outside `no_sync()`, and don't cast, move or replace weights after "
                    "wrapping them"
                )
            level = INFO if step.is_in_no_sync or step.has_other_channel else WARNING
            problems.append(StepProblem(step, message, step.weights, level=level))
    return merge_step_problems(recording, problems)


def never_exchanged(seen: Beside) -> Iterator[Diagnosis]:
    """Find ranks that each train a model of their own."""
    updates = seen.silent_updates or 0
    if updates >= (_MIN_SILENT if seen.has_ended else LONG_SILENCE):
        why = "nothing but barriers and a few numbers has gone between them"
        message = (
            f"the job has {seen.ranks} ranks, and in {updates + 1:,} updates "
            f"{why if seen.has_process_group else 'this one has joined no process group'}, so "
            "each trains a model of its own. "
        )
        advice = "Wrap it in DistributedDataParallel, or average the gradients or the weights"
        level = INFO if seen.may_average_unseen else WARNING
        message += advice + _IF_LATER * seen.is_cut_short if level == WARNING else _IF_UNSEEN
        yield at_line(not_synchronized.kind, None, message, seen.first_update, level=level)


def drifted(ranks: Sequence[RankHistory]) -> list[str]:
    """Return the weights that began equal on all ranks, and have differed since they moved."""
    if len(ranks) < 2 or any(x.splits_model for x in ranks):  # shards may come from one seed
        return []
    found, updates = [], _updates(ranks)
    for name in _equal_at_first(ranks):
        first = ranks[0].first_weights[name]
        later = ({x.weights.get(name) for x in update} for update in updates)
        moved = [each for each in later if each != {first}]
        if moved and all(len(each) > 1 for each in moved):
            found.append(name)
    return found


def compare_ranks(
    ranks: Sequence[RankHistory], size: int, may_average_unseen: bool
) -> Iterator[Diagnosis]:
    """Judge the histories of some of a job's ranks, of which it has `size`."""
    updates, equal = _updates(ranks), _equal_at_first(ranks)
    if names := drifted(ranks):
        what = "the model" if len(names) == len(ranks[0].first_weights) else layers_of(names)
        message = (
            f"{what} began with the same weights on all ranks, and in {len(updates)} updates they "
            "have drifted apart. Have DistributedDataParallel wrap all that trains, or average "
            "these gradients too"
        )
        level = INFO if may_average_unseen and len(names) == len(equal) else WARNING
        yield at_line(not_synchronized.kind, None, message, None, level=level, names=names)
    apart = [x for x in ranks[0].first_weights if x not in equal and _is_apart(x, updates)]
    if equal and apart:
        message = (
            f"{layers_of(apart)} began with other weights on each rank, and still has, unlike the "
            "rest of the model. Unless each is to have its own, have the wrapper hold it too"
        )
        yield at_line(not_synchronized.kind, None, message, None, level=INFO, names=apart)
    batches = [{each.batch for each in update} for update in updates]
    is_same = all(len(each) == 1 and None not in each for each in batches)
    is_replicated = 0 < len(ranks[0].first_weights) == len(equal)
    is_split = any(each.splits_model for each in ranks) or len(ranks) < size
    is_data_parallel = (is_replicated or ranks[0].is_data_parallel) and not is_split
    # A graph is the same in every batch, and each rank may score other nodes of it.
    if is_same and len(set().union(*batches)) > 1 and is_data_parallel:
        message = (
            f"all {size} ranks got the same batch in each of {len(updates)} updates, so they do "
            "the work of one. Use a DistributedSampler, or give each rank its own shard or seed"
        )
        yield at_line(REPEATED, None, message, None)


def _is_apart(name: str, updates: Sequence[Sequence[RankUpdate]]) -> bool:
    return all(len({each.weights.get(name) for each in update}) > 1 for update in updates)


def _updates(ranks: Sequence[RankHistory]) -> list[tuple[RankUpdate, ...]]:
    return list(zip(*(each.updates for each in ranks)))


def _equal_at_first(ranks: Sequence[RankHistory]) -> list[str]:
    first = ranks[0].first_weights
    return [x for x in first if all(each.first_weights.get(x) == first[x] for each in ranks)]
