"""`discarded`: the model throws an op's result away, and continues with the op's input."""

from __future__ import annotations

from typing import Iterable

from .._data.families import MOVES
from .._data.findings import Diagnosis
from .._data.observations import Dropped
from .._data.recording import Recording
from .cuts import parameters_by_cut
from .dataflow import leading_to_outputs, sources_of
from .wording import OpProblem, culprit, merge_op_problems


def check(recording: Recording) -> Iterable[Diagnosis]:
    is_complete = recording.failure is None and recording.cut_short_at is None
    if not (is_complete and recording.observations.dropped):
        return []
    nodes, used = recording.nodes, leading_to_outputs(recording)
    cuts = {cut.node for cut in parameters_by_cut(recording)}  # `no gradient` reports those
    nearest_used = {index: index for index in used}  # for other nodes, the closest one upstream
    for index, node in enumerate(nodes):
        for position, source in enumerate(sources_of(node)):
            if source in nearest_used and (position == 0 or not nodes[source].parameter):
                nearest_used.setdefault(index, nearest_used[source])
    problems = [
        _describe(recording, dropped)
        for dropped in recording.observations.dropped
        if dropped.node in nearest_used and dropped.node not in cuts
        if used.isdisjoint(dropped.call)  # or the call was for what its hooks catch on the way
        if _is_mistake(recording, dropped, nearest_used[dropped.node])
    ]
    return merge_op_problems(recording, "discarded", problems)


def _is_mistake(recording: Recording, dropped: Dropped, kept: int) -> bool:
    """A bare op always is. Any other result must be fit to replace `kept`, which is read later."""
    if not (dropped.variable or dropped.was_returned):
        return True
    new, old = recording.nodes[dropped.node], recording.nodes[kept]
    if dropped.was_returned and old.tracked and not new.tracked:
        return False  # a function that returns a detached value, as a meter does, has side effects
    is_alike = new.shapes[:1] == old.shapes[:1] and new.dtypes[:1] == old.dtypes[:1]
    return is_alike and new.op not in MOVES and recording.readers[kept][-1] > dropped.node


def _describe(recording: Recording, dropped: Dropped) -> OpProblem:
    place = culprit(recording, dropped.node)
    place = place._replace(source=dropped.source, location=dropped.location)
    fate, advice = "is thrown away", "Assign the result to a variable, and use it"
    if dropped.variable:
        fate = f"goes into `{dropped.variable}`, which is never read"
        advice = f"Did you mean to use `{dropped.variable}`?"
    message = f"the result of {place.text} {fate}, and its input is used unchanged. {advice}"
    return OpProblem(place, message, (dropped.node,))
