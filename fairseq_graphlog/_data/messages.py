"""The wording that messages share, and the error for bad input."""

from __future__ import annotations

import itertools
from typing import Iterable, Sequence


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


def first_line(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0]


def one_line(error: BaseException, text: str | None = None, limit: int = 300) -> str:
    """Write an error as `ValueError: its first line`, or with `text` in place of that line."""
    text = first_line(error) if text is None else text
    text = text if len(text) <= limit else f"{text[:limit]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


class InputError(ValueError):
    """What was asked for cannot be done. The message says why, in one line."""
