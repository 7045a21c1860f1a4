"""`NaN`: the op that made the first NaN, or failing that an infinity, that did harm."""

from __future__ import annotations

from typing import Iterable, Iterator, NamedTuple

from .._data.findings import Diagnosis
from .._data.graph import Kind
from .._data.recording import Condition, Recording, Role
from .._data.usage import passes_gradient
from .._data.walk import parameters_of
from . import ops
from .divergence import divergence, input_size
from .wording import Culprit, culprit, diagnosis

_WORDS = {Condition.NAN: "a NaN", Condition.INFINITE: "an infinity"}
_ADVICE = "Try a lower learning rate, a warm-up or gradient clipping"
# They write a constant, such as a mask's -inf.
_FILLS = frozenset(
    {"masked_fill", "masked_fill_", "fill", "fill_", "index_fill", "index_fill_", "fill_diagonal_"}
    | {"full", "full_like", "new_full"}
)
_HAND_ON = ops.SUMS | ops.names("cat concat stack hstack vstack")


class _Origin(NamedTuple):
    """Where the trouble starts."""

    node: int
    place: Culprit
    message: str
    condition: Condition
    may_be_overflow: bool = True
    in_backward: bool = False


def check(recording: Recording) -> Iterator[Diagnosis]:
    origin = _origin(recording)
    if origin is None:
        # Gradients can all be finite, and their norm not.
        if recording.overflow_is_fatal and (growth := divergence(recording)):
            place = culprit(recording, growth.node)
            message = f"the run diverged: {growth.text}. {_ADVICE}"
            yield diagnosis(recording, "NaN", place, message, causes=[growth.node])
        return
    nodes, message = recording.nodes, origin.message
    growth = divergence(recording, None if origin.in_backward else origin.node)
    if recording.overflow_is_absorbed and (origin.may_be_overflow or growth):
        return
    if growth and nodes[origin.node].kind is Kind.OP:
        message = (
            f"the run diverged: {growth.text}, until {origin.place.text} makes "
            f"{_WORDS[origin.condition]} in the {'backward' if origin.in_backward else 'forward'} "
            f"pass. {_ADVICE}"
        )
    victims = [
        index
        for index, node in enumerate(nodes)
        if node.kind is Kind.PARAMETER and (node.gradient or 0) >= Condition.INFINITE
    ]
    yield diagnosis(recording, "NaN", origin.place, message, causes=[origin.node], victims=victims)


def _origin(recording: Recording) -> _Origin | None:
    """Follow what reached the loss or a gradient; a NaN that was masked away does no harm."""
    nodes = recording.nodes
    if recording.failure is not None:  # a check in the model may have met the NaN first
        index = _first_spoiled(recording, range(len(nodes)), Condition.NAN)
        if index is None or nodes[index].role is Role.UNINITIALISED:
            return None
        return _in_forward(recording, index, Condition.NAN)
    worst = max((node.gradient or 0 for node in nodes if node.kind is Kind.PARAMETER), default=0)
    results = [index for index, node in enumerate(nodes) if node.kind is Kind.OUTPUT]
    ends = [source for index in results for source, _ in nodes[index].inputs]
    # Logits and scores hold -inf by design, so only a loss must be finite.
    for condition in (Condition.NAN, Condition.INFINITE)[: 1 + bool(recording.losses)]:
        index = _first_spoiled(recording, ends, condition)
        if index is not None:
            return _in_forward(recording, index, condition)
        if worst >= condition and recording.losses:
            return _in_backward(recording, condition)
    return None


def _first_spoiled(recording: Recording, seeds: Iterable[int], condition: Condition) -> int | None:
    """Follow spoiled values upstream, to a node whose own inputs were not."""
    nodes = recording.nodes

    def is_spoiled(index: int) -> bool:
        return (nodes[index].values or Condition.ZERO) >= condition

    spoiled = set(filter(is_spoiled, seeds))
    pending = list(spoiled)
    origins = []
    while pending:
        index = pending.pop()
        sources = {source for source, _ in nodes[index].inputs if is_spoiled(source)}
        if not sources:
            origins.append(index)
        pending += sources - spoiled
        spoiled |= sources

    # Fresh memory may hold anything and a mask holds -inf, so blame those last.
    def order(index: int) -> tuple[bool, int]:
        return nodes[index].role is Role.UNINITIALISED or nodes[index].op in _FILLS, index

    return min(origins, key=order, default=None)


def _in_forward(recording: Recording, index: int, condition: Condition) -> _Origin:
    node, what = recording.nodes[index], _WORDS[condition]
    if node.kind is not Kind.OP:
        reader = next(iter(recording.readers[index]), index)
        place = culprit(recording, reader, in_backward=False)
        name = node.parameter or "/".join(node.path) or node.name
        message = f"the {node.op} {name} already held {what} when {place.text} read it"
        return _Origin(index, place, message, condition, may_be_overflow=False)
    place = culprit(recording, index, in_backward=False)
    if node.role is Role.UNINITIALISED:
        message = f"{place.text} left {what} in memory that was never written"
        return _Origin(index, place, message, condition, may_be_overflow=False)
    operands = (source for source, _ in node.inputs)
    infinity = _first_spoiled(recording, operands, Condition.INFINITE)
    if condition is Condition.NAN and infinity is not None:
        maker = culprit(recording, infinity, in_backward=False).text
        message = f"{place.text} made a NaN in the forward pass, from the infinity of {maker}"
        is_mask = recording.nodes[infinity].op in _FILLS
        return _Origin(index, place, message + _sizes(recording, infinity), condition, not is_mask)
    message = f"{place.text} made {what} from clean inputs in the forward pass"
    # An op with weights, such as attention, can overflow inside and hand out only the NaN.
    is_half = "float16" in node.dtypes and bool(parameters_of(recording.nodes, index))
    may_be_overflow = condition is Condition.INFINITE or is_half
    return _Origin(index, place, message + _sizes(recording, index), condition, may_be_overflow)


def _sizes(recording: Recording, index: int) -> str:
    node, size = recording.nodes[index], input_size(recording, index)
    limit = "; float16 ends at 65504" if "float16" in node.dtypes else ""
    return "" if size is None else f" (its inputs reach {size:.3g}{limit})"


def _in_backward(recording: Recording, condition: Condition) -> _Origin:
    nodes = recording.nodes
    weights = (i for i, node in enumerate(nodes) if node.kind is Kind.PARAMETER)
    victims = [index for index in weights if (nodes[index].gradient or 0) >= condition]
    index = _spoiler_of_gradient(recording, victims, condition)
    if index is None:
        index = next((op.node for op in recording.backward_ops if op.produced >= condition), None)
    if index is None:  # it arose inside a checkpoint, whose weights get their gradients unseen
        spoiled = {i for i, node in enumerate(nodes) if (node.gradient or 0) >= condition}
        readers = (i for i, node in enumerate(nodes) if any(s in spoiled for s, _ in node.inputs))
        index = max(readers, default=recording.losses[0][0])
    operands = [source for source, _ in nodes[index].inputs]
    masked = _first_spoiled(recording, [index, *operands], Condition.NAN)
    if masked is not None and condition is Condition.NAN:  # on its way to the loss, but not back
        return _in_forward(recording, masked, condition)
    place = culprit(recording, index)
    message = f"{place.text} made {_WORDS[condition]} from clean gradients in the backward pass"
    if condition is Condition.NAN:
        steep = _spoiler_of_gradient(recording, [index], Condition.INFINITE)
        if steep is not None:
            return _from_infinity(recording, steep, place)
    return _Origin(index, place, message + _sizes(recording, index), condition, in_backward=True)


def _from_infinity(recording: Recording, steep: int, bystander: Culprit) -> _Origin:
    """Blame the op whose derivative was infinite, or the one that made the loss so before that."""
    losses = (loss for loss, _ in recording.losses)
    maker = _first_spoiled(recording, losses, Condition.INFINITE)
    if maker is None or recording.nodes[maker].kind is not Kind.OP:
        index, what = steep, "has an infinite derivative"
    else:
        index, what = maker, "made an infinity in the forward pass"
    place = culprit(recording, index, in_backward=index == steep)
    message = (
        f"{place.text} {what}{_sizes(recording, index)}, which becomes a NaN"
        f" in the backward pass of {bystander.text}"
    )
    return _Origin(index, place, message, Condition.INFINITE, in_backward=True)


def _spoiler_of_gradient(
    recording: Recording, victims: Iterable[int], condition: Condition
) -> int | None:
    """Follow spoiled gradients from these nodes towards the loss, to the first op that gave one."""
    worst: dict[int, Condition] = {}
    for op in recording.backward_ops:
        worst[op.node] = max(op.produced, worst.get(op.node, Condition.ZERO))
    reached: set[int] = set()
    pending = list(victims)
    while pending:
        for reader in recording.readers[pending.pop()]:
            node = recording.nodes[reader]
            # Views and sums hand on the gradient that they get, or parts of it, unmeasured.
            may_pass = node.op in _HAND_ON or worst.get(reader, condition) >= condition
            if may_pass and reader not in reached and passes_gradient(node):
                reached.add(reader)
                pending.append(reader)
    spoilers = (op.node for op in recording.backward_ops if op.produced >= condition)
    return next((index for index in spoilers if index in reached), None)
