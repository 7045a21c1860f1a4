"""`discarded`: the model throws a result away, and goes on with what it was computed from."""

from __future__ import annotations

from typing import Iterator

from .._data.findings import Diagnosis
from .._data.observations import Dropped
from .._data.recording import Recording
from . import ops
from .cuts import starved_by_cut
from .wording import Remark, culprit, once_per_line


def check(recording: Recording) -> Iterator[Diagnosis]:
    is_whole = recording.failure is None and recording.cut_short_at is None
    remarks = _remarks(recording) if is_whole and recording.observations.dropped else ()
    return once_per_line(recording, "discarded", remarks)


def _remarks(recording: Recording) -> Iterator[Remark]:
    nodes, useful = recording.nodes, ops.useful(recording)
    starving = {cut.node for cut in starved_by_cut(recording)}  # those are `no gradient`
    # For each node, the nearest one among it and its sources that does lead somewhere.
    goes_on: list[int | None] = []
    for index, node in enumerate(nodes):
        found = (
            goes_on[i] for n, (i, _) in enumerate(node.inputs) if not (n and nodes[i].parameter)
        )
        goes_on.append(
            index if index in useful else next((i for i in found if i is not None), None)
        )
    for dropped in recording.observations.dropped:
        kept = goes_on[dropped.node]
        # A call may be made for what its hooks or attributes catch on the way.
        if kept is None or dropped.node in starving or not useful.isdisjoint(dropped.call):
            continue
        # Anything but a bare op is a slip only if its result could have taken its input's place.
        is_bare = not (dropped.variable or dropped.was_returned)
        # A function that returns a detached value, as a meter does, is called for what it notes.
        if dropped.was_returned and nodes[kept].tracked and not nodes[dropped.node].tracked:
            continue
        if is_bare or _could_replace(recording, dropped.node, kept):
            yield _remark(recording, dropped)


def _could_replace(recording: Recording, result: int, kept: int) -> bool:
    new, old = recording.nodes[result], recording.nodes[kept]
    is_alike = new.shapes[:1] == old.shapes[:1] and new.dtypes[:1] == old.dtypes[:1]
    return is_alike and new.op not in ops.MOVES and recording.readers[kept][-1] > result


def _remark(recording: Recording, dropped: Dropped) -> Remark:
    place = culprit(recording, dropped.node, in_backward=False)
    place = place._replace(source=dropped.source, location=dropped.location)
    if dropped.variable:
        fate = f"goes into `{dropped.variable}`, which is never read,"
        mend = f"Did you mean to use `{dropped.variable}`?"
    else:
        fate, mend = "is thrown away,", "Assign the result"
    message = f"the result of {place.text} {fate} while its input goes on unchanged. {mend}"
    return Remark(place, message, (dropped.node,))
