"""The arguments of an op that are not tensors, as data and as text."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Tuple


class Slice(NamedTuple):
    """A slice in an index. A bound is "" if it was left out."""

    start: Any
    stop: Any
    step: Any = ""


class Argument(NamedTuple):
    """One argument. An index, as of `x[0, 1:]`, is one unnamed tuple.

    The value is a bool, a number, a string, or a tuple of those and of slices. None stands for a
    number that is withheld, since it may come from the batch.
    """

    name: str  # "" if torch does not tell it
    value: Any

    def __str__(self) -> str:
        text = format_argument(self.value)
        return f"{self.name}={text}" if self.name else text


class Arguments(Tuple[Argument, ...]):
    """An op's arguments. Ops that were called alike share one of these."""

    @functools.cached_property
    def text(self) -> str:
        """As in `p=0.1, dim=-1, size=[?, 4]`."""
        return ", ".join(map(str, self))

    def __str__(self) -> str:
        return self.text


NO_ARGUMENTS = Arguments()


def format_argument(value: Any) -> str:
    if isinstance(value, Slice):
        return ":".join(map(format_argument, value if value.step != "" else value[:2]))
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_argument, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return "?" if value is None else str(value)
