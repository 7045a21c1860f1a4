"""The wording that messages share, and the error for bad input."""

from __future__ import annotations

import functools
import itertools
import re
from typing import Iterable, Sequence

_NUMBER = re.compile("([0-9]+)")
_MOST_NUMBERS = 4  # that one name lists; more would not fit into a box's title


def listed(words: Sequence[str], limit: int) -> str:
    """Join the first `limit` words and count the rest, as in `a, b and 3 more`."""
    rest = len(words) - limit
    return ", ".join(words[:limit]) + (f" and {rest:,} more" if rest > 0 else "")


def ranges(numbers: Iterable[int], dash: str = "-") -> list[str]:
    """Write 0, 1, 2, 5 as `0-2` and `5`. The order is kept."""
    found = []
    for _, run in itertools.groupby(enumerate(numbers), lambda each: each[1] - each[0]):
        first, *rest = (number for _, number in run)
        found.append(f"{first}{dash}{rest[-1]}" if rest else str(first))
    return found


def name_range(names: Sequence[str]) -> str:
    """Write `layers.0.fc` to `layers.5.fc` as `layers.0–5.fc`. The order is kept.

    Every other one is `layers.0, 2, 4.fc`. Names that differ in more than numbers are `a … z`.
    """
    if len(set(map(without_numbers, names))) > 1:
        return f"{names[0]} … {names[-1]}"
    pieces = []
    for column in zip(*map(_NUMBER.split, names)):
        first, *later = dict.fromkeys(column)
        if later and len(ranges(map(int, [first, *later]))) == 1:
            pieces.append(f"{first}–{later[-1]}")
        elif len(later) < _MOST_NUMBERS:
            pieces.append(", ".join([first, *later]))
        else:
            pieces.append(f"{first}, {later[0]}, …, {later[-1]}")
    return "".join(pieces)


@functools.lru_cache(maxsize=4096)
def without_numbers(name: str) -> tuple[str, ...]:
    """Return the text between a name's numbers, which is the same in each of several layers."""
    return tuple(_NUMBER.split(name)[::2])


def numbers_in(name: str) -> list[int]:
    """Return a name's numbers. As a key for sorting, they put `layers.9` before `layers.10`."""
    return [int(number) for number in _NUMBER.findall(name)]


def first_line(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0]


def one_line(error: BaseException, text: str | None = None, limit: int = 300) -> str:
    """Write an error as `ValueError: its first line`, or with `text` in place of that line."""
    text = first_line(error) if text is None else text
    text = text if len(text) <= limit else f"{text[:limit]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    # The messages of CUDA, which fairseq looks for too, and of the CPU allocator.
    words = ("out of memory", "can't allocate memory")
    is_torchs = isinstance(error, RuntimeError) and any(each in str(error) for each in words)
    return is_torchs or isinstance(error, MemoryError)


class InputError(ValueError):
    """What was asked for cannot be done. The message says why, in one line."""


def with_count(number: int, noun: str) -> str:
    """Return `1 update` or `1,000 updates`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
