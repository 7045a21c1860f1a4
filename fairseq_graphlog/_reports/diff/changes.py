"""One line of a diff, and how the lines of many layers become one."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Iterable, Sequence

_MAX_LISTED = 10


@dataclass(frozen=True)
class Change:
    """One difference, from the first graph to the second. "" is the model itself."""

    module: str
    message: str


def merge_alike(changes: Iterable[Change]) -> list[Change]:
    """Keep the first of the changes that read the same, and have it name the others' modules."""
    alike: dict[str, dict[str, None]] = {}
    for change in changes:
        alike.setdefault(change.message, {})[change.module] = None
    return [
        Change(first, f"{message}; likewise in {listed(_ranges(others))}" if others else message)
        for message, (first, *others) in alike.items()
    ]


def listed(words: Sequence[str]) -> str:
    rest = len(words) - _MAX_LISTED
    return ", ".join(words[:_MAX_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def is_number(part: str) -> bool:
    return part.isascii() and part.isdigit()


def _ranges(names: Iterable[str]) -> list[str]:
    """Write `layers.1.fc`, `layers.2.fc` and `layers.3.fc` as `layers.1-3.fc`."""
    numbers: dict[tuple[str, str], list[int]] = {}
    for name in names:
        parts = name.split(".")
        at = next((i for i, part in enumerate(parts) if is_number(part)), None)
        if at is None:
            numbers[name or "the model", ""] = []
        else:
            around = ".".join([*parts[:at], ""]), ".".join(["", *parts[at + 1 :]])
            numbers.setdefault(around, []).append(int(parts[at]))
    return [f"{head}{_spans(sorted(each))}{tail}" for (head, tail), each in numbers.items()]


def _spans(numbers: Sequence[int]) -> str:
    spans = []
    for _, group in itertools.groupby(enumerate(numbers), lambda each: each[1] - each[0]):
        first, *rest = (number for _, number in group)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return f"{{{','.join(spans)}}}" if spans[1:] else "".join(spans)
