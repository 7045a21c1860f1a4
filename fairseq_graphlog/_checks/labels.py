"""`bad target` in a model of tokens: what its labels teach it, or never do."""

from __future__ import annotations

import collections
from typing import Iterator

from .._data.beside import Beside
from .._data.findings import Diagnosis
from .._data.observations import Ending
from .._data.recording import Recording
from .problems import Culprit, Problem, at_line, culprit, where

KIND = "bad target"
_MUCH = 0.3  # of the loss's positions. A few may be on padding on purpose, to teach its start
_MIN_EXAMPLES = 4
_MIN_WHOLE = 1 / 4  # of the rows: packed text has a short one only at the end of its data
_MOST = 0.8
_MIN_SPAN = 8  # updates: sorted by length, the first batches may all be truncated


def label_problems(recording: Recording) -> Iterator[Problem]:
    """Find labels that are shifted twice, or that lie on padding."""
    losses = recording.observations.labels
    offsets = {each.offset for each in losses}
    for each in losses:
        place = Culprit("") if each.node is None else culprit(recording, each.node)
        name, causes = ("the loss", ()) if each.node is None else (place.text, (each.node,))
        if each.offset == 2 and offsets <= {2, None}:  # with other heads, it looks ahead on purpose
            message = (
                f"the labels of {name} are shifted twice: each position is taught the token after "
                "the next. Shift them once; a model of transformers does that itself"
            )
            yield Problem(place, message, causes)
        elif each.on_padding >= max(_MUCH * each.counted, 2 * _MIN_EXAMPLES):
            message = (
                f"{each.on_padding / each.counted:.0%} of the labels that {name} counts lie on "
                "padding, which makes the loss look better than it is. Set them to -100, or pass "
                "`ignore_index`"
            )
            yield Problem(place, message, causes)


def whole_examples(seen: Beside) -> list[Ending]:
    """Return those whose end is their own, and not that of a block or of the length limit."""
    widest = max((each.width for each in seen.endings), default=0)
    return [x for x in seen.endings if x.is_padded or (x.is_alone and x.width < widest)]


def has_stop(seen: Beside) -> bool:
    return any(each.has_stop for each in seen.endings)


def needs_examples(seen: Beside) -> bool:
    """Tell whether a few more batches would show that the model is never taught to stop."""
    whole = whole_examples(seen)
    return bool(whole) and len(whole) < _MIN_EXAMPLES and not has_stop(seen)


def is_suspect(seen: Beside) -> bool:
    return bool(whole_examples(seen)) and not has_stop(seen) and _span(seen) < _MIN_SPAN


def _span(seen: Beside) -> int:
    return seen.label_clocks[-1] - seen.label_clocks[0]


def never_stops(seen: Beside) -> Iterator[Diagnosis]:
    whole = whole_examples(seen)
    if has_stop(seen) or len(whole) < max(_MIN_EXAMPLES, _MIN_WHOLE * len(seen.endings)):
        return
    if not (seen.has_ended or _span(seen) >= _MIN_SPAN):
        return
    # Answers of one token are classes. Examples of one length were cut to it, or made up.
    if all(x.counted == 1 for x in whole) or len({x.length for x in whole}) == 1:
        return
    stops = " or ".join(map(str, seen.stop_tokens))
    ((last, count),) = collections.Counter(each.last for each in whole).most_common(1)
    if sum(each.hides_stop for each in whole) >= _MOST * len(whole):
        why = (
            "It is in the inputs, but its label is masked, as when it also serves as padding. "
            "Mask by position, or pad with another token"
        )
    elif count >= _MOST * len(whole):
        why = (
            "They end in {}, which generation does not wait for. Append the stop token, or add "
            "that one to `generation_config.eos_token_id`"
        )
    else:
        why = "It is absent from the examples. Append it to each, and see that truncation keeps it"
    line = seen.loss_line
    message = (
        f"the model is never taught to stop: in {len(seen.endings):,} examples, no label that the "
        f"loss{where(line)} counts is its stop token ({stops}). {why}"
    )
    # Only the log may have a value of the batch.
    logged = message.replace("{}", f"token {last}")
    message = message.replace("{}", "one other token")
    yield at_line(KIND, line, message, seen.first_update, logged=logged)
