"""`bad target`: the loss has nothing to teach, or asks for what the model cannot give.

The checks of NaNs and of zero gradients ask `find_uncounted` which of theirs this already explains.
"""

from __future__ import annotations

import collections
from typing import Iterable, Iterator, NamedTuple

from .._data.families import (
    CLASS_LOSSES,
    CONCATS,
    LAYOUT,
    MOVES,
    REGRESSION_LOSSES,
    SCALINGS,
    names,
)
from .._data.findings import INFO, LOSS, WARNING
from .._data.graph import Kind
from .._data.observations import TokenTargets
from .._data.recording import Condition, RecordedNode, Recording
from .._data.walk import downstream_of
from .dataflow import elements_of, leading_to_outputs, rank_of, shape_of, sources_of
from .labels import KIND, label_problems
from .problems import Problem, check, culprit, merge_op_problems

# Shares of the targets. The healthy losses that they let pass are in the tests.
_MIN_OUTSIDE = 0.1  # fewer out of range are outliers, as the 3% of a noisy regression
_MAX_REPELLED = 0.1  # a policy gradient pushes away from half of its samples, which are no targets
_NEARLY_ALL = 0.8  # a small dictionary may leave half of the words unknown
_MIN_COUNT = 4  # fewer targets may be chance, as one outlier in a batch of three

_MASKS = names("masked_fill where")
_DISTANCES = names("square pow abs absolute cosh norm linalg_norm linalg_vector_norm")
# No negation or exponential: a likelihood or a kernel may well be centred away from its samples.
_TO_THE_LOSS = MOVES.union(
    SCALINGS,
    CONCATS,
    _MASKS,
    _DISTANCES,
    names("add sum mean nansum nanmean sqrt log log1p clamp clamp_max clip"),
)
_READ_TARGETS = CLASS_LOSSES | names("gather take_along_dim ctc_loss")
_KEEP_POSITIONS = LAYOUT | _MASKS | names("setitem updated")
_ON_EMBEDDINGS = MOVES | SCALINGS | names("add dropout")
_SHIFTS = names("roll pad cat concat")


class Uncounted(NamedTuple):
    """A loss, a mask on a loss, or a batch's padded targets, that leaves nothing to learn."""

    node: int
    total: int  # the targets, none of which counts
    makes_nan: bool
    is_harmful: bool  # otherwise other losses still train the model
    effects: set[int]  # the ops whose NaN or zero gradient it explains


@check(KIND, subject=LOSS)
def bad_target(recording: Recording) -> Iterable[Problem]:
    if not recording.losses:
        return []
    problems = [*_uncounted(recording), *_out_of_range(recording), *label_problems(recording)]
    for tokens in _text_targets(recording):
        problems += _unknown(recording, tokens) or _not_shifted(recording, tokens)
    return merge_op_problems(problems)


def find_uncounted(recording: Recording) -> list[Uncounted]:
    nodes, seen = recording.nodes, recording.observations
    empty = {each.node: each.total for each in seen.counted_targets if not each.counted}
    padded = [each.node for each in _text_targets(recording) if not each.real]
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
        total = empty.get(index, elements_of(nodes[index]))
        if makes_nan or not learns or index in padded:
            found.append(Uncounted(index, total, makes_nan, is_harmful=True, effects=effects))
            explained |= effects
        elif total and nodes[index].site not in busy:
            found.append(
                Uncounted(index, total, makes_nan=False, is_harmful=False, effects={index})
            )
            explained |= effects
    return found


def _text_targets(recording: Recording) -> list[TokenTargets]:
    """Return the targets that are words of the dictionary, and not labels with the same numbers."""
    batches = recording.observations.token_targets
    if all(each.decoder_inputs for each in batches):
        return batches
    results = (
        x.shapes[0] for x in recording.nodes if x.requires_grad and x.kind is Kind.OP and x.shapes
    )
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


def _uncounted(recording: Recording) -> Iterator[Problem]:
    for index, total, makes_nan, is_harmful, _ in find_uncounted(recording):
        node = recording.nodes[index]
        if node.kind is not Kind.OP:
            index, why = _loss_of(recording, index), "all are padding"
        else:
            why = "all equal its `ignore_index`" if node.op in CLASS_LOSSES else "its mask is zero"
        place = culprit(recording, index)
        message = f"none of the {total:,} targets of {place.text} counts: {why}"
        message = message if total else f"{place.text} gets no targets"
        if is_harmful:
            message += ", so the loss is NaN" if makes_nan else ", so it teaches nothing"
            message += ". Check how the labels are masked, padded and truncated"
        else:
            message += ". Other losses do train the model, so the next batch may differ"
        yield Problem(place, message, (index,), level=WARNING if is_harmful else INFO)


def _out_of_range(recording: Recording) -> Iterator[Problem]:
    nodes, by_site = recording.nodes, collections.defaultdict(list)
    for each in recording.observations.target_ranges:
        by_site[nodes[each.node].site, nodes[each.origin].site].append(each)
    for group in by_site.values():  # a loop may compare a few targets at a time
        outside, counted = sum(x.outside for x in group), sum(x.counted for x in group)
        index, origin, is_scaled = max(group, key=lambda each: each.outside)[:3]
        if outside < max(_MIN_COUNT, _MIN_OUTSIDE * counted):
            continue
        if sum(each.repelled for each in group) > _MAX_REPELLED * counted:
            continue
        if nodes[index].op not in REGRESSION_LOSSES and not _is_an_error(recording, index):
            continue
        place, loss = culprit(recording, origin), culprit(recording, index)
        message = f"{outside / counted:.0%} of the targets of {loss.text} lie far outside "
        if origin == index:
            message += (
                "0 to 1, the range of its sigmoid. Rescale them, or mask those that are missing"
            )
        else:
            # A scale may come from the batch, so the range that it gives is not shown.
            ends = "-1 to 1" if "tanh" in place.op else "0 to 1"
            message += f"what {place.text} can give ({'even as scaled' if is_scaled else ends})"
            message += f". Remove the `{place.op}`, or rescale the targets"
        yield Problem(place, message, (origin, index))


def _is_an_error(recording: Recording, difference: int) -> bool:
    """Tell whether the loss is, at least in part, the size of this difference."""
    nodes, readers = recording.nodes, recording.readers
    linear = MOVES | SCALINGS | CONCATS | _MASKS

    def is_distance(node: RecordedNode) -> bool:  # `d * d` too, which has no scalar argument
        of_differences = all(nodes[each].op == nodes[difference].op for each in sources_of(node))
        return node.op in _DISTANCES or (node.op == "mul" and of_differences and not node.arguments)

    errors = downstream_of(readers, [difference], lambda i: nodes[i].op in linear)
    distances = (i for each in errors for i in readers[each] if is_distance(nodes[i]))
    reached = downstream_of(readers, distances, lambda i: nodes[i].op in _TO_THE_LOSS)
    return any(index in reached for index, _ in recording.losses)


def _unknown(recording: Recording, tokens: TokenTargets) -> list[Problem]:
    if tokens.unknown < max(_MIN_COUNT, _NEARLY_ALL * tokens.words):
        return []
    if tokens.node not in leading_to_outputs(recording):
        return []
    place = culprit(recording, loss := _loss_of(recording, tokens.node))
    message = (
        f"{tokens.unknown / tokens.words:.0%} of the target words of {place.text} are <unk>. Check"
        " that the text is tokenised as its dictionary is, and was binarised with that dictionary"
    )
    return [Problem(place, message, (loss,))]


def _not_shifted(recording: Recording, tokens: TokenTargets) -> list[Problem]:
    for index, (is_incremental, compared, equal) in tokens.decoder_inputs.items():
        if equal < max(_MIN_COUNT, _NEARLY_ALL * compared):
            continue
        loss = _loss_at_each_position(recording, tokens.node)
        if loss is None or loss not in (fed := downstream_of(recording.readers, [index])):
            continue
        if _is_autoregressive(recording, fed, is_incremental) and not _is_shifted(recording, index):
            place = culprit(recording, index)
            message = (
                f"{equal / compared:.0%} of the targets equal the token that {place.text} gives"
                " an autoregressive decoder at the same position, so it only learns to copy. "
            )
            if tokens.is_one_example:
                message += "All the examples are the same, so this may be a benchmark"
                return [Problem(place, message, (index, loss), level=INFO)]
            return [Problem(place, f"{message}Shift its input right by one", (index, loss))]
    return []


def _is_autoregressive(recording: Recording, fed: set[int], is_incremental: bool) -> bool:
    """Judge a decoder by its first self-attention, or else by whether it decodes step by step."""
    attention = recording.observations.attention.items()
    over_itself = (is_causal for index, (keys, is_causal) in attention if {index, keys} <= fed)
    return next(over_itself, is_incremental)


def _is_shifted(recording: Recording, embedding: int) -> bool:
    """Tell whether the decoder may shift its input after it has embedded it."""
    nodes, readers = recording.nodes, recording.readers
    shape = shape_of(nodes[embedding])
    embedded = downstream_of(readers, [embedding], lambda i: nodes[i].op in _ON_EMBEDDINGS)
    joined = (nodes[i] for each in embedded for i in readers[each] if nodes[i].op in _SHIFTS)
    return any(rank_of(node) == len(shape) and shape_of(node)[-1] == shape[-1] for node in joined)


def _loss_at_each_position(recording: Recording, target: int) -> int | None:
    """Return a loss that reads all these targets where they are, and does not shift them itself."""
    nodes, readers = recording.nodes, recording.readers
    size, used = elements_of(nodes[target]), leading_to_outputs(recording)
    same = downstream_of(readers, [target], lambda i: nodes[i].op in _KEEP_POSITIONS)
    whole = (each for each in same if elements_of(nodes[each]) == size)
    losses = (i for each in whole for i in readers[each] if nodes[i].op in _READ_TARGETS)
    return min((index for index in losses if index in used), default=None)


def _loss_of(recording: Recording, target: int) -> int:
    """Return the op that compares these targets with the scores, or else the first that may."""
    reached = downstream_of(recording.readers, [target]) & leading_to_outputs(recording)
    ops = [index for index in sorted(reached) if recording.nodes[index].requires_grad]
    losses = (index for index in ops if recording.nodes[index].op in _READ_TARGETS)
    return next(losses, ops[0] if ops else target)
