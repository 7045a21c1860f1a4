"""Finds repeated layers, which a drawing and the page's table show once as `layers.0–5`."""

from __future__ import annotations

import string
from typing import Callable, Hashable, Iterator, NamedTuple, Sequence

from ..._data.messages import ranges

_LONGEST_LAYER = 20  # items, if it is spread over several lists: convs.0, norms.0, relu


class Item(NamedTuple):
    """One of several siblings. Two are alike if only the numbers that end their names differ."""

    name: str  # "" if it is not a module
    contents: Hashable

    @property
    def is_numbered(self) -> bool:
        return stem(self.name) != self.name

    @property
    def signature(self) -> Hashable:
        return stem(self.name), self.is_numbered, self.contents


def find_stacks(
    items: Sequence[Item], keep: Callable[[Iterator[range]], list[range]] = list
) -> Iterator[list[range]]:
    """Cut a row of items into stacks of like layers. A layer is a range of positions in the row.

    An item that does not repeat is a stack of one. `keep` may end a stack early.
    """
    signatures = [item.signature for item in items]

    def like_layers(start: int, size: int) -> Iterator[range]:
        for at in range(start, len(items), size):
            if signatures[at : at + size] != signatures[start : start + size]:
                return
            yield range(at, at + size)

    start = 0
    while start < len(items):
        best = [range(start, start + 1)]
        for size in range(1, min(_LONGEST_LAYER, (len(items) - start) // 2) + 1):
            numbered = (item.name for item in items[start : start + size] if item.is_numbered)
            if name := next(numbered, ""):
                # Two members of a list are a stack, but `fc1` and `fc2` may just be two names.
                fewest = 2 if name.rpartition(".")[2].isdecimal() else 3
                layers = keep(like_layers(start, size))
                if len(layers) >= max(fewest, len(best) + 1):
                    best = layers
        yield best
        start = best[-1].stop


def stem(name: str) -> str:
    """Return a layer's name without its number."""
    return name.rstrip(string.digits)


def stack_label(names: Sequence[str]) -> str:
    """Write `convs.0` to `convs.5` as `convs.0–5`, and every other one as `convs.0, 2, 4`."""
    if len(set(names)) == 1:
        return names[0]
    numbers = [int(name[len(stem(name)) :]) for name in names]
    if len(ranges(numbers)) == 1:
        return f"{names[0]}–{numbers[-1]}"
    later = numbers[1:] if len(numbers) < 5 else [numbers[1], "…", numbers[-1]]
    return ", ".join([names[0], *map(str, later)])
