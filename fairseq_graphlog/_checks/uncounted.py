"""Finds the losses for which no target counts, and what a NaN or zero gradient owes to them."""

from __future__ import annotations

import math
from typing import NamedTuple

from .._data.graph import Kind
from .._data.observations import TokenTargets
from .._data.recording import Condition, Recording
from .._data.walk import downstream_of
from .dataflow import leading_to_outputs


class Uncounted(NamedTuple):
    """A loss, a mask on a loss, or a batch's padded targets, that leaves nothing to learn."""

    node: int
    total: int  # the targets, none of which counts
    makes_nan: bool
    is_harmful: bool  # otherwise other losses still train the model
    effects: set[int]  # the ops whose NaN or zero gradient it explains


def find_uncounted(recording: Recording) -> list[Uncounted]:
    nodes, seen = recording.nodes, recording.observations
    empty = {each.node: each.total for each in seen.counted_targets if not each.counted}
    padded = [each.node for each in text_targets(recording) if not each.real]
    if not (recording.is_whole_step and (empty or padded)):
        return []
    used, found = leading_to_outputs(recording), []
    # A line may compute its loss in chunks, or for several heads.
    busy = {nodes[each.node].site for each in seen.counted_targets if each.counted}
    learns = any(node.gradient for node in nodes if not node.inputs)
    is_nan = any(nodes[index].values is Condition.NAN for index, _ in recording.losses)
    explained: set[int] = set()
    for index in (*padded, *empty):
        if index not in used or index in explained:
            continue
        effects = downstream_of(recording.readers, [index])
        makes_nan = is_nan and _makes_nan(recording, effects)
        total = empty.get(index, math.prod(nodes[index].shapes[0] or ()))
        if makes_nan or not learns or index in padded:
            found.append(Uncounted(index, total, makes_nan, True, effects))
            explained |= effects
        elif total and nodes[index].site not in busy:
            found.append(Uncounted(index, total, False, False, {index}))
            explained |= effects
    return found


def text_targets(recording: Recording) -> list[TokenTargets]:
    """Return the targets that are words of the dictionary, and not labels with the same numbers."""
    batches = recording.observations.token_targets
    if all(each.decoder_inputs for each in batches):
        return batches
    results = (x.shapes[0] for x in recording.nodes if x.tracked and x.kind is Kind.OP and x.shapes)
    widths = {shape[-1] for shape in results if shape}
    return [each for each in batches if each.decoder_inputs or each.vocabulary in widths]


def _makes_nan(recording: Recording, ops: set[int]) -> bool:
    """Tell whether one of these ops made a NaN out of zeros or of nothing, as a mean does."""
    nodes, losses = recording.nodes, {x.node for x in recording.observations.counted_targets}
    for index in ops:
        operands = [nodes[source].values for source, _ in nodes[index].inputs]
        is_first = nodes[index].values is Condition.NAN and Condition.NAN not in operands
        if is_first and (index in losses or Condition.ZERO in operands):
            return True
    return False
